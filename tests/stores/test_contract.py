"""What every store promises."""

import asyncio
import copy
import pickle
import threading
import time

import anyio
import pytest

from enfold.errors import StaleWriterError
from enfold.stores import Lease
from support.stores import add, entries, take, write

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(any_store):
    async with any_store:
        yield any_store


async def test_entries_come_back_in_order_byte_for_byte(store):
    written = [b"", bytes(range(256)), b"x" * 3_000_000, b"last"]
    lease = await take(store)
    assert (lease.held, lease.seq, lease.epoch) == (True, 0, lease.token)
    for entry in written:
        await add(store, lease, entry)
    await add(store, lease, b"end", "paused", release=True)
    assert (lease.held, lease.seq) == (False, 5)

    info, found = await store.read("t")
    assert found == [*written, b"end"]
    assert {type(entry) for entry in found} == {bytes}
    assert (info.id, info.status, info.entries, info.leased) == ("t", "paused", 5, False)
    assert info.updated_at == pytest.approx(time.time(), abs=60)


async def test_a_thread_without_entries_leaves_no_trace(store):
    lease = await take(store)
    assert await store.read("t") is None
    assert await store.threads() == []
    await store.release(lease)
    again = await take(store)
    assert again.epoch == again.token


async def test_one_holder_at_a_time(store):
    first, second = await take(store), Lease("t")
    await add(store, first, b"a")
    assert await store.acquire(second) is None
    assert not second.held
    assert (await store.read("t"))[0].leased
    await store.release(second)  # not its lease, so this frees nothing
    assert await store.acquire(second) is None
    await store.release(first)
    assert await store.acquire(second) == [b"a"]


@pytest.mark.parametrize("exists", [False, True])
async def test_one_of_many_contenders_wins(store, exists):
    if exists:
        await write(store, "t", b"a")
    leases = [Lease("t") for _ in range(20)]
    async with anyio.create_task_group() as group:
        for lease in leases:
            group.start_soon(store.acquire, lease)
    assert sum(lease.held for lease in leases) == 1


async def test_writes_without_the_lease_are_refused(store):
    old = await write(store, "t", b"a", b"B")
    for held_by_another in False, True:
        if held_by_another:
            await take(store)
        with pytest.raises(StaleWriterError, match="'t'"):
            await add(store, old, b"late")
        with pytest.raises(StaleWriterError):
            await store.prune(old)
        with pytest.raises(StaleWriterError):
            await store.delete(old)
    assert old.seq == 2
    assert await entries(store, everything=True) == [b"a", b"B"]


@pytest.mark.parametrize("seq", [1, 3])
async def test_an_append_must_follow_the_last_entry(store, seq):
    await write(store, "t", b"a", b"b")
    lease = await take(store)
    lease.seq = seq
    with pytest.raises(StaleWriterError):
        await add(store, lease, b"c", "paused", release=True)
    info, found = await store.read("t")
    assert (info.status, info.leased, found) == ("done", True, [b"a", b"b"])


async def test_a_returning_holder_gets_only_what_it_lacks(store):
    mine = await write(store, "t", b"a", b"b")
    assert await store.acquire(mine) == []
    await store.release(mine)
    await write(store, "t", b"c")
    assert await store.acquire(mine) == [b"c"]
    await store.release(mine)
    await write(store, "t", b"d", b"B", b"e")
    assert await store.acquire(mine) == [b"B", b"e"]
    assert mine.seq == 6


async def test_a_deleted_thread_is_not_taken_for_its_successor(store):
    mine = await write(store, "t", b"a")
    await store.delete(await take(store))
    await write(store, "t", b"x", b"y")
    assert await store.acquire(Lease("t", mine.epoch, mine.seq)) == [b"x", b"y"]


async def test_originals_stay_until_pruned(store):
    await write(store, "other", b"a", b"B")
    await write(store, "t", b"a", b"B1", b"b", b"B2", b"c")
    assert await entries(store) == [b"B2", b"c"]
    assert await entries(store, everything=True) == [b"a", b"B1", b"b", b"B2", b"c"]

    lease = await take(store)
    await store.prune(lease)
    await add(store, lease, b"d", release=True)
    info, found = await store.read("t", everything=True)
    assert (info.entries, lease.seq, found) == (3, 6, [b"B2", b"c", b"d"])
    assert await store.acquire(Lease("t", lease.epoch, 5)) == [b"d"]
    assert await entries(store, "other", everything=True) == [b"a", b"B"]


async def test_delete_ends_the_lease_and_spares_other_threads(store):
    await write(store, "other", b"kept")
    await write(store, "t", b"a", b"B")
    lease = await take(store)
    await store.delete(lease)
    assert (lease.held, lease.seq) == (False, 0)
    assert await store.read("t", everything=True) is None
    assert [info.id for info in await store.threads()] == ["other"]
    await write(store, "t", b"new")
    assert await entries(store, everything=True) == [b"new"]
    assert await entries(store, "other") == [b"kept"]


async def test_listing_orders_filters_and_pages(store):
    ids = ["a", "a\0b", "a%", "a_", "ab", "A", "é", "\ud800", "\uffff", "😀", "'; DROP TABLE x --"]
    for thread_id in ids:
        await write(store, thread_id, b"x", status="paused" if thread_id == "ab" else "done")

    async def listed(**filters):
        return [info.id for info in await store.threads(**filters)]

    assert await listed() == sorted(ids)
    assert await listed(prefix="a") == ["a", "a\0b", "a%", "a_", "ab"]
    assert await listed(prefix="a%") == ["a%"]
    assert await listed(prefix="a", after="a", limit=2) == ["a\0b", "a%"]
    assert await listed(after="\uffff") == ["😀"]
    assert await listed(status="paused") == ["ab"]
    assert await listed(status="unfinished") == await listed(limit=0) == []


async def test_append_and_release_work_in_a_cancelled_scope(store):
    lease = await take(store)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await add(store, lease, b"a")
        await store.release(lease)
        await anyio.lowlevel.checkpoint()
    assert scope.cancelled_caught
    info, found = await store.read("t")
    assert (found, info.leased, lease.held) == ([b"a"], False, False)


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_after_a_native_cancellation_the_lease_tells_the_truth(store):
    lease = await take(store)

    async def keep_writing():
        while True:
            await add(store, lease, b"x")
            await asyncio.sleep(0)

    for _ in range(10):
        task = asyncio.create_task(keep_writing())
        await asyncio.sleep(0)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled()
        assert lease.seq == len(await entries(store))


async def test_overlapping_users_may_leave_in_any_order(any_store):
    before = set(threading.enumerate())

    async def user(number):
        for turn in range(3):
            async with any_store:
                await write(any_store, f"t{number}", b"%d" % turn)

    for _ in range(2):
        async with anyio.create_task_group() as group:
            for number in range(5):
                group.start_soon(user, number)
        assert set(threading.enumerate()) <= before
    async with any_store:
        assert await entries(any_store, "t4") == [b"0", b"1", b"2"] * 2


async def test_two_loops_share_a_store(store):
    async def elsewhere(name):
        async with store:
            await write(store, name, *[b"x"] * 20)

    async with anyio.create_task_group() as group:
        for name in "asyncio", "trio":
            run = lambda name=name: anyio.run(elsewhere, name, backend=name)  # noqa: E731
            group.start_soon(anyio.to_thread.run_sync, run)
    assert [info.entries for info in await store.threads()] == [20, 20]


async def test_tools_that_fill_the_thread_limiter_do_not_hold_up_the_store(store):
    limiter = anyio.to_thread.current_default_thread_limiter()
    total, limiter.total_tokens = limiter.total_tokens, 1
    try:
        async with limiter:
            await write(store, "t", b"a")
    finally:
        limiter.total_tokens = total
    assert await entries(store) == [b"a"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda store: pickle.loads(pickle.dumps(store))])
async def test_a_copy_has_the_settings_alone(store, clone):
    store.lease_wait = 7
    await write(store, "t", b"a")
    async with clone(store) as twin:
        assert (repr(twin), twin.lease_wait) == (repr(store), 7)
        assert await entries(twin) == ([b"a"] if store.durable else None)
