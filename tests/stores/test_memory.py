"""MemoryStore's bounds."""

import tracemalloc

import anyio
import anyio.lowlevel
import pytest

from enfold import Agent, ServerError, ThreadEvictedError, ThreadFullError
from enfold.stores import MemoryStore
from enfold.stores._evicted import EvictedIds
from enfold.testing import FunctionModel
from support.stores import add, entries, take, write

pytestmark = pytest.mark.anyio


async def kept(store):
    return [info.id for info in await store.threads(limit=1000)]


def counting(**options):
    """An agent that says how many messages it sees, and fails on "fail"."""

    async def model(request):
        await anyio.lowlevel.checkpoint()
        if request.messages[-1].text == "fail":
            raise ServerError
        return str(len(request.messages))

    return Agent(FunctionModel(model), **options)


async def test_the_least_recently_run_thread_goes_first():
    store = MemoryStore(max_threads=2)
    for thread_id in "a", "b", "a", "c":
        await write(store, thread_id, b"x")
    assert await kept(store) == ["a", "c"]


async def test_an_evicted_thread_is_an_error_until_it_is_deleted():
    agent = counting(store=MemoryStore(max_threads=1))
    for thread_id in "old", "new":
        await agent.run("Hi", thread_id=thread_id)
    for use in (
        lambda: agent.run("Hi", thread_id="old"),
        lambda: agent.resume("old"),
        lambda: agent.history("old"),
        lambda: agent.threads.originals("old"),
        lambda: agent.threads.prune("old"),
        lambda: agent.threads.fork("old", "copy"),
        lambda: agent.threads.fork("new", "old"),
    ):
        with pytest.raises(ThreadEvictedError, match=r"'old' was evicted.*threads\.delete"):
            await use()
    assert [await agent.threads.delete("old") for _ in range(2)] == [True, False]
    assert (await agent.run("Hi", thread_id="old")).output == "1"


def test_evicted_ids_are_all_remembered_in_little_room():
    ids, evicted = [f"{number:0200}" for number in range(40_000)], EvictedIds()
    evicted.add("\ud800")
    tracemalloc.start()
    for thread_id in ids[::2]:
        evicted.add(thread_id)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 150_000 + 10 * 20_000
    evicted.discard(ids[0])
    evicted.discard(ids[1])
    assert [thread_id for thread_id in ids if thread_id in evicted] == ids[2::2]


async def test_a_paused_thread_goes_last_and_with_a_warning(caplog):
    store = MemoryStore(max_threads=2)
    await write(store, "paused", b"x", status="paused")
    await write(store, "done", b"x")
    await write(store, "second", b"x", status="paused")
    assert await kept(store) == ["paused", "second"]
    assert not caplog.records
    await write(store, "third", b"x")
    assert await kept(store) == ["second", "third"]
    assert "evicted 'paused'" in caplog.text


async def test_failed_threads_do_not_push_out_live_ones():
    async def fail(thread_id):
        with pytest.raises(ServerError):
            await agent.run("fail", thread_id=thread_id)

    agent = counting(store=MemoryStore(max_threads=3))
    await write(agent.store, "paused", b"x", status="paused")
    for thread_id in "ada", "bob":
        await agent.run("Hi", thread_id=thread_id)
    await fail("bob")  # One failed turn does not end a conversation.
    async with anyio.create_task_group() as group:
        for number in range(20):
            group.start_soon(fail, str(number))
        assert (await agent.run("Hi", thread_id="ada")).output == "3"
    assert await kept(agent.store) == ["ada", "bob", "paused"]


async def test_a_large_failed_thread_does_not_push_out_live_ones():
    store = MemoryStore(max_bytes=100)
    await write(store, "live", b"x" * 50)
    await write(store, "failed", b"x" * 90, status="unfinished")
    assert await kept(store) == ["live"]


async def test_a_full_store_keeps_a_failed_thread_for_its_retry():
    store = MemoryStore(max_threads=100)
    for number in range(100):
        await write(store, str(number), b"x")
    await write(store, "failed", b"first", status="unfinished")
    await write(store, "next", b"x")
    assert await entries(store, "failed") == [b"first"]


@pytest.mark.parametrize("status", ["paused", "unfinished"])
async def test_abandoned_threads_leave_room_for_conversations(status):
    store = MemoryStore(max_threads=8)
    for number in range(20):
        await write(store, str(number), b"x", status=status)
    for thread_id in ["ada", "bob"] * 3:
        await write(store, thread_id, b"x")
    assert await entries(store, "ada") == await entries(store, "bob") == [b"x"] * 3
    assert len(await kept(store)) == 8


async def test_running_threads_are_never_evicted():
    store = MemoryStore(max_bytes=10)
    await add(store, await take(store, "running"), b"x" * 8)
    await write(store, "large", b"x" * 10)
    await write(store, "next", b"x")
    assert await kept(store) == ["next", "running"]


async def test_one_thread_stops_at_max_bytes_and_loses_nothing():
    agent = counting(store=MemoryStore(max_bytes=10_000))
    for _ in range(3):
        await agent.run("x" * 2500, thread_id="t")
    before = await agent.history("t")
    for thread_id, size in ("t", 2500), ("new", 10_001):
        with pytest.raises(ThreadFullError, match=f"'{thread_id}' would grow past the max_bytes"):
            await agent.run("x" * size, thread_id=thread_id)
    assert await agent.history("t") == before
    assert await agent.history("new") == []
    assert (await agent.run("Hi", thread_id="t")).output == "7"


async def test_a_full_thread_can_be_pruned():
    agent = counting(store=MemoryStore(max_bytes=5000))
    with pytest.raises(ThreadFullError):
        for number in range(10):
            await agent.run("Hi", thread_id="t", state={"draft": str(number) * 1000})
    await agent.threads.prune("t")
    await agent.run("Hi", thread_id="t", state={"draft": "x" * 1000})
    assert sum(map(len, await entries(agent.store, everything=True))) <= 5000


async def test_a_later_base_does_not_take_a_thread_past_max_bytes():
    with pytest.raises(ThreadFullError):
        await write(MemoryStore(max_bytes=10), "t", b"x" * 8, b"Base")


async def test_pruning_and_deleting_give_bytes_back():
    store = MemoryStore(max_bytes=10)
    await write(store, "a", b"x" * 4, b"B")
    await write(store, "b", b"x" * 5)
    lease = await take(store, "a")
    await store.prune(lease)
    await store.release(lease)
    await store.delete(await take(store, "b"))
    await write(store, "c", b"x" * 9)
    assert await kept(store) == ["a", "c"]


@pytest.mark.parametrize("bound", ["max_threads", "max_bytes"])
def test_bounds_are_positive(bound):
    with pytest.raises(ValueError, match=bound):
        MemoryStore(**{bound: 0})
