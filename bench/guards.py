"""Guard time against the size of awkward input, and what a step scans against the thread's length.

python bench/guards.py [--megabytes 10] [--turns 400] [--only WORD]
"""

import argparse
import json
import random
import re
import sys
import time

import anyio

from _common import report
from enfold import Agent, ToolCall, UserMessage, tool
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import (
    PII,
    ContentFilter,
    ContextEditing,
    Summarization,
    TrimMessages,
    estimate_tokens,
)

WORST_GROWTH = 1.5  # of the time per character, when the text is ten times as long
LONGEST_HOLD = 0.05  # seconds without a turn for other tasks
PROSE = (
    "The parcel left Bergen on 2024-01-15 and should reach you by Friday. 包裹已经发出，请查收。"
)

# Near misses, which a backtracking pattern would try again and again, and nothing but hits.
AWKWARD = {
    "email": ["a", "a" * 500 + "@", "a@" + "b." * 20, "a@b.co "],
    "credit_card": ["4", "4111 ", "4111111111111111 "],
    "phone_number": ["1", "1 ", "(1", "415 555 ", "+1 ", "415-555-2671, ", "13800138000，"],
    "ip": ["1.", ":", "abc1:", "10.0.0.1 "],
    "mac_address": ["0a:" * 5 + "g", "0a:"],
    "url": ["a.", "a-" * 40 + ".", "http://", "www.a)))"],
    "api_key": ["sk-", "eyJ-", "eyJaaaaaaaa."],
    "ssn": ["1", "536-22-", "536-22-8726 "],
    "iban": ["DE89", "DE89 3704 0044 0532 0130 00 "],
    "cn_resident_id": ["1", "11010519491231002X "],
    "words": ["a ", "bad bad wor", "坏"],
}


def guard_for(kind):
    if kind != "words":
        return PII(kind, apply_to_output=True)
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(5000)]
    words += ["坏" + chr(0x4E00 + n) for n in range(4999)]
    return ContentFilter([*words, "bad bad word"], strategy="redact")


def repeated(unit, size):
    """About `size` bytes of UTF-8."""
    return unit * (size // len(unit.encode()))


async def as_input(guard, text):
    await Agent(FunctionModel(lambda request: "ok"), middleware=[guard]).run(text)


async def as_stream(guard, text):
    async def model(request):
        for at in range(0, len(text), 16):
            yield text[at : at + 16]

    async with Agent(FunctionModel(model), middleware=[guard]).stream("hi") as events:
        async for _ in events:
            pass


async def seconds(route, guard, text):
    start = time.process_time()
    await route(guard, text)
    return time.process_time() - start


async def linearity(kind, route, size):
    """The awkward inputs share `size` equally, and each is one unbroken stretch."""
    guard, units = guard_for(kind), AWKWARD[kind]
    await route(guard, PROSE)
    small, large = [
        [await seconds(route, guard, repeated(unit, total // len(units))) for unit in units]
        for total in (size // 10, size)
    ]
    growth = sum(large) / sum(small) / 10
    prose = await seconds(route, guard, repeated(PROSE, size // 10)) / (size / 1e7)
    return report(
        f"{kind:12} {route.__name__[3:]:6} {size / 1e6:g} MB in {sum(large):5.2f} s, "
        f"{growth:.2f}x the time per byte of a tenth (target <= {WORST_GROWTH}); "
        f"prose {prose:.2f} s/MB",
        growth <= WORST_GROWTH,
    )


async def longest_hold(agent, said):
    """In CPU time, with that of the whole run."""
    longest = 0

    async def watch():
        nonlocal longest
        while True:
            before = time.process_time()
            await anyio.lowlevel.checkpoint()
            longest = max(longest, time.process_time() - before)

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        start = time.process_time()
        await agent.run(said, thread_id="t")
        await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()
    return longest, time.process_time() - start


async def holding(kind, size):
    """The longest wait of another task, over inputs of each shape."""
    if kind == "reversible":
        guard = PII("email", strategy="reversible", apply_to_output=True)
    else:
        guard = guard_for(kind)
    rows = [f"{n},{3125550000 + n},user{n}@example.com,é\n" for n in range(size // 42)]
    each = len(rows) // 1000 or 1
    messages = [UserMessage("".join(rows[n : n + each])) for n in range(0, len(rows), each)]
    shapes = {"1,000 messages": (messages, []), "JSON": (json.dumps(rows), [])}
    shapes["arguments"] = "hi", [ToolCall("1", "save", {"rows": rows})]
    shapes |= {repr(unit[:12]): (repeated(unit, size), []) for unit in AWKWARD.get(kind, ())}
    found = {}
    for shape, (said, script) in shapes.items():
        agent = Agent(ScriptedModel([*script, "ok"]), middleware=[guard])
        found[shape] = await longest_hold(agent, said)
    worst = max(found, key=found.get)
    return report(
        f"{kind:12} holds the loop {found[worst][0] * 1000:.0f} ms at most, on {worst} (target <= "
        f"{LONGEST_HOLD * 1000:.0f}); {size / 1e6:g} MB in 1,000 messages takes "
        f"{found['1,000 messages'][1]:.2f} s",
        found[worst][0] <= LONGEST_HOLD,
    )


async def scanning(turns):
    """Characters that reach a detector or a token counter, in each turn of one thread."""
    scanned = []

    def detector(text):
        scanned[-1] += len(text)
        return re.finditer("secret", text)

    def counter(messages):
        scanned[-1] += sum(len(message.text) for message in messages)
        return estimate_tokens(messages)

    @tool
    async def page() -> str:
        return PROSE * 10

    def model(request):
        return ToolCall("1", "page") if request.messages[-1].role == "user" else PROSE

    cases = {
        "PII": PII("x", detector=detector, apply_to_output=True, apply_to_tool_results=True),
        "Summarization": Summarization(trigger=("tokens", 10**9), token_counter=counter),
        "TrimMessages": TrimMessages(("tokens", 2000), token_counter=counter),
        "ContextEditing": ContextEditing(trigger=2000, token_counter=counter),
    }
    verdicts, window = [], turns // 10
    for name, middleware in cases.items():
        scanned.clear()
        async with Agent(FunctionModel(model), tools=[page], middleware=[middleware]) as agent:
            for _ in range(turns):
                scanned.append(0)
                await agent.run(PROSE, thread_id="t")
        early, late = (
            sum(part) / window for part in (scanned[window:][:window], scanned[-window:])
        )
        claim = (
            f"{name:14} scans {late:.0f} characters a turn at {4 * turns} messages and {early:.0f} "
            f"at {8 * window}; a turn adds {12 * len(PROSE)} (target: no growth)"
        )
        verdicts.append(report(claim, 0 < late <= early * 1.05))
    return verdicts


async def main(options):
    size = int(options.megabytes * 1e6)
    verdicts = await scanning(options.turns) if options.only in "scanning" else []
    for kind in AWKWARD:
        if options.only in kind:
            verdicts.append(await linearity(kind, as_input, size))
            verdicts.append(await linearity(kind, as_stream, size // 20))
    for kind in (*AWKWARD, "reversible"):
        if options.only in f"holding {kind}":
            verdicts.append(await holding(kind, size // 10))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--turns", type=int, default=400)
    parser.add_argument(
        "--only", default="", help='a kind of PII, "words", "holding" or "scanning"'
    )
    sys.exit(not anyio.run(main, parser.parse_args()))
