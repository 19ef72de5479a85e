import re

import anyio
import pytest

from enfold import Agent, TextDelta
from enfold.testing import FunctionModel
from enfold_middleware import BlockedError, ContentFilter
from support.agents import call, echo, scripted, texts

pytestmark = pytest.mark.anyio


async def filtered(text, *args, **options):
    guard = ContentFilter(*args, strategy="redact", replacement="#", **options)
    return (await scripted("ok", middleware=[guard]).run(text)).messages[0].text


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (["ass"], "Ass, a class assists; ASS!", "#, a class assists; #!"),
        (["bad word", "bad"], "BAD \n word, bad words", "#, # words"),
        (["straße"], "STRASSE Straße", "# #"),
        (["дурак"], "ДУРАК дураки", "# дураки"),
        (["坏话", "spam"], "别说坏话和spam了", "别说#和#了"),
        (["spam"], "ｓｐａｍ sp\u200bam \\nspam", "# # \\n#"),
        (["café"], "cafe\u0301 CAFÉ cafe", "# # cafe"),
        (["cafe"], "cafe\u0301 cafe", "cafe\u0301 #"),
        (["राम", "मी"], "राम। रामायण कामी मी", "#। रामायण कामी #"),
        (["c++", "a.b"], "c++x axb a.b", "#x axb #"),
        (["", " ", "x"], "x y", "# y"),
        ("word", "word w", "# w"),
    ],
)
async def test_words(words, text, expected):
    assert await filtered(text, words) == expected


def test_a_pattern_among_the_words_is_refused():
    with pytest.raises(TypeError, match="patterns="):
        ContentFilter(["a", re.compile("b")])


async def test_ten_thousand_words():
    words = [f"word{n}" for n in range(5000)] + [chr(0x4E00 + n) + "坏" for n in range(5000)]
    assert await filtered("WORD4999 word5000 说一坏", words) == "# word5000 说#"


async def test_a_string_pattern_ignores_case_and_a_compiled_one_keeps_its_flags():
    assert await filtered("Secret-1 X x", patterns=[r"secret-\d", re.compile("X")]) == "# # x"


async def test_it_blocks_input_and_output_by_default():
    agent = scripted("oh darn", "fine", middleware=[ContentFilter(["darn"])])
    for said, source in (("darn", "input"), ("hello", "output")):
        with pytest.raises(BlockedError, match=source) as caught:
            await agent.run(said, thread_id="t")
        assert "darn" not in str(caught.value)
    assert texts((await agent.run("again", thread_id="t")).messages) == ["hello", "again", "fine"]


async def test_masking_tool_results():
    guard = ContentFilter(
        "darn", strategy="mask", apply_to_output=False, apply_to_tool_results=True
    )
    agent = scripted(call("echo", text="darn it"), "darn", tools=[echo], middleware=[guard])
    assert texts((await agent.run("hi")).messages)[2:] == ["**** it", "darn"]


async def test_a_stream_holds_back_only_what_may_begin_an_entry():
    heard = anyio.Event()

    async def model(request):
        yield "This is a very bad "
        await heard.wait()
        yield "word."

    guard = ContentFilter(["bad word", "a long phrase that never comes"], strategy="redact")
    deltas = []
    async with Agent(FunctionModel(model), middleware=[guard]).stream("hi") as events:
        async for event in events:
            deltas += [event.text] if isinstance(event, TextDelta) else []
            heard.set()
    assert deltas == ["This is a very ", "[FILTERED]."]


@pytest.mark.parametrize("options", [{}, {"words": [" "]}, {"words": "x", "strategy": "hash"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"nothing to look for|strategy is"):
        ContentFilter(**options)
