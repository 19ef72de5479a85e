"""What a cache keeps, for how long, and what it makes of an older file."""

import shutil
import tracemalloc
from pathlib import Path

import pytest

from enfold import AssistantMessage, Run, with_middleware
from enfold_middleware import Cache
from enfold_middleware.caching import _cache
from support.agents import call, results, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(_cache, "time", lambda: now[0])
    return now


async def answer(cache, prompt, *script):
    return (await scripted(*script, middleware=[cache]).run(prompt)).output


@pytest.mark.parametrize("reason", ["length", "limit", "moderation"])
async def test_an_incomplete_reply_is_not_kept(reason, tmp_path):
    cache = Cache(tmp_path / "cache.db")
    assert await answer(cache, "go", AssistantMessage("half", finish_reason=reason)) == "half"
    assert await answer(cache, "go", "whole") == "whole"
    assert b"half" not in (tmp_path / "cache.db").read_bytes()


async def test_memory_is_bound_in_bytes_and_the_least_used_go_first():
    made = []

    @with_middleware(Cache(max_bytes=2500))
    async def page(name: str) -> str:
        made.append(name)
        return name * (3000 if name == "X" else 1000)

    for name in "abacabXXab":
        await page(name)
    assert "".join(made) == "abcbXX"


async def test_expired_entries_leave_memory(clock):
    @with_middleware(Cache(ttl=10))
    async def page(number: int) -> str:
        return "x" * 500_000 * bool(number)

    tracemalloc.start()
    try:
        for number in range(10):
            await page(number)
        full = tracemalloc.get_traced_memory()[0]
        clock[0] = 11
        await page(0)
        assert full - tracemalloc.get_traced_memory()[0] > 4_000_000
    finally:
        tracemalloc.stop()


async def test_expired_entries_leave_the_file_but_those_of_a_longer_ttl_stay(clock, tmp_path):
    path = tmp_path / "cache.db"
    brief, lasting = Cache(path, ttl=10), Cache(path)
    await answer(brief, "a", "short-lived")
    await answer(lasting, "b", "kept")
    assert b"short-lived" in path.read_bytes()
    clock[0] = 11
    await answer(brief, "c", "new")
    assert b"short-lived" not in path.read_bytes()
    assert await answer(lasting, "b") == "kept"


async def whose(run: Run) -> str:
    return str(run.context)


async def test_an_older_file_gives_its_whole_replies_and_nothing_else(tmp_path, caplog):
    path = shutil.copy(Path(__file__).parent / "fixtures" / "cache_1.db", tmp_path)
    assert await answer(Cache(path), "Capital?") == "Oslo."
    assert await answer(Cache(path), "Dose?", "The dose is 20 mg.") == "The dose is 20 mg."
    assert await answer(Cache(path), "Dose?") == "The dose is 20 mg."
    for context in "bob", None:
        cache = Cache(path, tools="*", model_calls=False)
        agent = scripted(call("whose"), "Done.", tools=[whose], middleware=[cache])
        assert results((await agent.run("Whose?", context=context)).messages)[0].text == str(
            context
        )
    assert not caplog.records
