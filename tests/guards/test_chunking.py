"""However a reply is cut into deltas, the guarded stream equals the guarded whole text."""

import random
import re
from itertools import pairwise

import pytest

from enfold import Agent, AssistantMessage, Model, ReasoningDelta, TextDelta, Withdrawn
from enfold_middleware import PII, BlockedError, ContentFilter
from support.agents import streamed

pytestmark = pytest.mark.anyio

KINDS = ("email", "credit_card", "phone_number", "ip", "mac_address", "url", "api_key")
KINDS += ("ssn", "iban", "cn_resident_id")
PIECES = [
    "bob@example.com", "a.b@c.co.uk", "4111 1111 1111 1111", "378282246310005", "13800138000",
    "(415) 555-2671", "+44 20 7946 0958", "4155552671", "order number: ", "10.0.0.1", "2001:db8::1",
    "00:1A:2B:3C:4D:5E", "https://example.com/a_(b)", "www.example.org", "example.com/x",
    "sk-" + "a1" * 12, "AKIA" + "A1" * 8, "darn", "DARN it", "darned", "坏话", "坏", "EMP-12",
    "536-22-8726", "DE89 3704 0044 0532 0130 00", "11010519491231002X", "git@example.com",
    ":a/b.git", '{"id": ', '["', '", ', "]", "\\", "\\ud83d", "\\ude00", " - ", "call",
    "a" * 70, "2024-01-15", "\\n", "\\u4e2d", "中文", "\u200b", "😀", *"  \n..,-:@()1705x",
]  # fmt: skip
WORDS = ["darn", "darn it", "坏话", "话中", "x x x"]


class Chunks(Model):
    def __init__(self, *deltas):
        self.deltas = deltas

    async def generate(self, request, emit):
        for delta in self.deltas if emit else ():
            await emit(delta)
        return AssistantMessage(
            joined(self.deltas, TextDelta), reasoning=joined(self.deltas, ReasoningDelta)
        )


def joined(events, kind):
    return "".join(event.text for event in events if type(event) is kind)


def cut(rng, text, kind=TextDelta):
    density = rng.choice([0.05, 0.3, 1])
    cuts = [0, *(n for n in range(1, len(text)) if rng.random() < density), len(text)]
    return [kind(text[start:end]) for start, end in pairwise(cuts)]


async def guarded_stream(guards, deltas):
    events, result = await streamed(Agent(Chunks(*deltas), middleware=guards).stream("."))
    assert Withdrawn() not in events  # or a replay of the whole could mend a wrong stream
    return events, result.messages[-1]


@pytest.mark.parametrize("seed", range(4))
async def test_random_guards_texts_and_chunkings(seed):
    rng = random.Random(seed)
    output = {"apply_to_input": False, "apply_to_output": True}
    pool = [PII(k, strategy=s, **output) for k in KINDS for s in ("redact", "mask", "hash")]
    pool += [ContentFilter(WORDS, patterns=r"\bemp-\d+", strategy=s) for s in ("redact", "mask")]
    pool.append(PII("f", detector=lambda text: re.finditer("1+", text), **output))
    changed = 0
    for _ in range(60):
        text, thought = ("".join(rng.choices(PIECES, k=k)) for k in (25, 4))
        queues = [cut(rng, text), cut(rng, thought, ReasoningDelta)]
        turns = [queue for queue in queues for _ in queue]
        rng.shuffle(turns)
        guards = rng.sample(pool, rng.randint(1, 4))
        events, whole = await guarded_stream(guards, [queue.pop(0) for queue in turns])
        assert joined(events, TextDelta) == whole.content, text
        assert joined(events, ReasoningDelta) == whole.reasoning, thought
        changed += whole.content != text
    assert changed > 25


def random_pattern(rng, depth=0):
    atoms = ["a", "b", " ", "[ab]", "[^a]", r"\s", r"\W", r"\d", ".", "A", r"\n"]
    anchors = [r"\b", r"\B", "^", "$", r"\Z", "(?<=a)", "(?<!b )", r"(?<=\ba)", "(?=a)", "(?!b)"]
    parts = []
    for _ in range(rng.randint(1, 3)):
        roll = rng.random()
        if roll < 0.2:
            parts.append(rng.choice(anchors))
        elif roll < 0.45 and depth < 2:
            form = rng.choice(["(?:{}|{})", "(?={})", "(?!{})", "({})?", "(?i:{})", "(?>{})"])
            parts.append(form.format(*(random_pattern(rng, depth + 1) for _ in "12")))
        else:
            parts.append(rng.choice(atoms) + rng.choice(["", "", "+", "{1,3}", "?"]))
    return "".join(parts)


@pytest.mark.parametrize("seed", range(3))
async def test_any_pattern_streams_as_re_sub_would_have_it(seed):
    rng = random.Random(seed)
    for _ in range(100):
        source = rng.choice(["", "", "", "", r"(.)\1"]) + random_pattern(rng)
        pattern = re.compile(source, rng.choice([0, 0, re.I, re.M, re.S]))
        text = "".join(rng.choices("aaabbA  \n1", k=30))
        guard = ContentFilter(patterns=pattern, strategy="redact", apply_to_input=False)
        events, whole = await guarded_stream([guard], cut(rng, text))
        expected = pattern.sub(lambda match: match[0] and "[FILTERED]", text)
        assert joined(events, TextDelta) == whole.content == expected, (pattern, text)


async def test_a_text_longer_than_a_slice_is_guarded_alike():
    rng = random.Random(0)
    text = "".join(rng.choices(PIECES, k=2500))
    guards = [PII(kind, apply_to_output=True) for kind in KINDS]
    guards.append(ContentFilter(WORDS, strategy="redact"))
    deltas = [TextDelta(text[at : at + 333]) for at in range(0, len(text), 333)]
    events, whole = await guarded_stream(guards, deltas)
    assert joined(events, TextDelta) == whole.content != text


async def test_no_part_of_a_blocked_value_is_streamed():
    rng = random.Random(0)
    guards = [PII("credit_card", strategy="block", apply_to_output=True)]
    for _ in range(20):
        events, model = [], Chunks(*cut(rng, "Pay with 4111 1111 1111 1111 today"))
        with pytest.raises(BlockedError):
            async with Agent(model, middleware=guards).stream(".") as stream:
                async for event in stream:
                    events.append(event)
        assert "Pay with ".startswith(joined(events, TextDelta))


async def test_placeholders_are_restored_in_any_chunking():
    rng = random.Random(0)
    vault = {"[EMAIL_0a1b2c]": "bob@example.com"}
    guards = [PII("email", strategy="reversible", vault=lambda run: vault)]
    for _ in range(20):
        deltas = cut(rng, "[[EMAIL_0a1b2c][EMAIL_0a1b2c] [EMAIL_ffffff] [EMAIL_0a")
        events, _ = await guarded_stream(guards, deltas)
        expected = "[bob@example.combob@example.com [EMAIL_ffffff] [EMAIL_0a"
        assert joined(events, TextDelta) == expected
