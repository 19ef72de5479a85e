"""Whatever the shape of the input, other tasks get their turns."""

import itertools
import json

import anyio
import pytest

from enfold import UserMessage
from enfold_middleware import PII, ContentFilter, Moderation
from enfold_middleware.guards import _pacing, _sealing
from support.agents import call, scripted

pytestmark = pytest.mark.anyio


async def passes(text):
    return False


GUARDS = {
    "phone": lambda: PII("phone_number", apply_to_output=True),
    "url": lambda: PII("url", apply_to_output=True),
    "reversible": lambda: PII("email", strategy="reversible", apply_to_output=True),
    "words": lambda: ContentFilter("darn"),
    "moderation": lambda: Moderation(passes),
}
SHAPES = {
    "many messages": ([UserMessage("hi")] * 100, []),
    "one long word": ("a." * 50_000 + "\\", []),
    "one long document": (json.dumps(["é"] * 10_000), []),
    "large arguments": ("hi", [call("save", rows=[{"a": None, "b": "\n" * 500}] * 100)]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("guard", GUARDS)
async def test_other_tasks_run_as_time_passes(guard, shape, monkeypatch):
    """On this clock each piece of work takes a millisecond, and each input has 100 or more."""
    monkeypatch.setattr(_pacing, "perf_counter", itertools.count(step=0.001).__next__)
    monkeypatch.setattr(_pacing, "_clock", _pacing._Clock())
    said, script = SHAPES[shape]
    agent, turns = scripted(*script, "ok", middleware=[GUARDS[guard]()]), 0

    async def count():
        nonlocal turns
        while True:
            await anyio.lowlevel.checkpoint()
            turns += 1

    async with anyio.create_task_group() as group:
        group.start_soon(count)
        await agent.run(said)
        group.cancel_scope.cancel()
    assert turns >= 12


async def test_each_value_is_sealed_once_and_many_together(monkeypatch):
    sizes, seal = [], _sealing.Sealer.seal
    monkeypatch.setattr(
        _sealing.Sealer,
        "seal",
        lambda self, values: sizes.append(len(values)) or seal(self, values),
    )
    agent = scripted("a", "b", middleware=[PII("email", strategy="reversible")])
    for count in (600, 601):
        await agent.run([UserMessage(f"u{n}@example.com") for n in range(count)], thread_id="t")
    assert sizes == [500, 100, 1]


@pytest.mark.parametrize("kind", ["url", "api_key"])
async def test_a_value_longer_than_a_slice_goes_whole(kind):
    text = {"url": "https://example.com/", "api_key": "sk-"}[kind] + "a1" * 5000
    result = await scripted("ok", middleware=[PII(kind)]).run(f"{'. ' * 508}{text} end")
    assert result.messages[0].text == f"{'. ' * 508}[REDACTED_{kind.upper()}] end"
