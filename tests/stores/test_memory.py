"""MemoryStore's bounds."""

import pytest

from enfold.stores import MemoryStore
from support.stores import add, take, write

pytestmark = pytest.mark.anyio


async def kept(store):
    return [info.id for info in await store.threads()]


async def test_the_least_recently_run_thread_goes_first():
    store = MemoryStore(max_threads=2)
    for thread_id in "a", "b", "a", "c":
        await write(store, thread_id, b"x")
    assert await kept(store) == ["a", "c"]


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


async def test_running_threads_are_never_evicted():
    store = MemoryStore(max_bytes=10)
    await add(store, await take(store, "running"), b"x" * 8)
    await write(store, "large", b"x" * 20)
    assert await kept(store) == ["large", "running"]
    await write(store, "next", b"x")
    assert await kept(store) == ["next", "running"]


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
