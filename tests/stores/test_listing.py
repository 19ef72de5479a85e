"""Metadata, and the list of recent threads."""

import random

import anyio
import pytest

from enfold import Agent
from enfold.actors import Actors
from enfold.errors import StoreError, ThreadNotFoundError
from enfold.stores import MemoryStore, SQLiteStore, Store, open_store
from enfold.testing import FunctionModel
from enfold.threads import Threads
from support.stores import run_sql, take, write

pytestmark = pytest.mark.anyio


def agent_on(store):
    return Agent(FunctionModel(lambda request: "Hello."), store=store)


class OwnStore(MemoryStore):
    recent_threads, update_metadata = Store.recent_threads, Store.update_metadata


async def pages(threads, limit, **filters):
    found, after = [], ""
    while page := await threads.list(order="recent", after=after, limit=limit, **filters):
        found, after = found + page, page[-1].cursor
    return [info.id for info in found]


async def test_metadata_is_merged_forked_and_deleted(any_store):
    async with agent_on(any_store) as agent:
        threads = agent.threads
        await agent.run("Hi", thread_id="t")
        before = await threads.get("t")
        await threads.update("t", metadata={"title": "Trip", "pinned": True})
        left = await threads.update("t", metadata={"pinned": None, "tags": ("a",)})
        await threads.prune("t")
        await threads.fork("t", "copy")
        await threads.update("copy", metadata={"title": "Copy"})
        assert before.metadata == {}
        assert (await threads.get("t")).metadata == left == {"title": "Trip", "tags": ["a"]}
        await threads.delete("t")
        with pytest.raises(ThreadNotFoundError):
            await threads.update("t", metadata={"title": "Late"})
        await agent.run("Hi", thread_id="t")
        for order in "id", "recent":
            listed = {info.id: info.metadata for info in await threads.list(order=order)}
            assert listed == {"copy": {"title": "Copy", "tags": ["a"]}, "t": {}}


async def test_metadata_waits_for_no_turn_and_loses_no_update(any_store):
    async with any_store:
        threads = Threads(any_store)
        await write(any_store, "t", b"B")
        [before] = await threads.list()
        await take(any_store)

        async def set_key(key):
            await threads.update("t", metadata={key: 1})

        async with anyio.create_task_group() as tasks:
            for key in "abcdefgh":
                tasks.start_soon(set_key, key)
        [after] = await threads.list()
    assert (after.metadata, after.updated_at) == (dict.fromkeys("abcdefgh", 1), before.updated_at)


async def test_a_title_may_come_before_the_first_turn(any_store):
    agent = agent_on(any_store)
    async with Actors(agent) as actors:
        await actors.tell("t", "Later", delay=3600)
        await agent.threads.update("t", metadata={"title": "Early"})
        await actors.ask("t", "Now")
        assert (await agent.threads.get("t")).metadata == {"title": "Early"}


async def test_bad_metadata_changes_nothing(any_store):
    async with agent_on(any_store) as agent:
        await agent.run("Hi", thread_id="t")
        await agent.threads.update("t", metadata={"a": "x" * 5000})
        with pytest.raises(ValueError, match="at most 8,192 bytes"):
            await agent.threads.update("t", metadata={"b": "x" * 5000})
        for bad in "title", {1: 2}, {"b": object()}:
            with pytest.raises(TypeError, match="Metadata"):
                await agent.threads.update("t", metadata=bad)
        assert [*(await agent.threads.get("t")).metadata] == ["a"]


async def test_a_deleted_title_is_not_in_the_file(tmp_path):
    async with agent_on(SQLiteStore(tmp_path / "t.db")) as agent:
        await agent.run("Hi", thread_id="t")
        for title in "secret one", "secret two":
            await agent.threads.update("t", metadata={"title": title})
        await agent.threads.delete("t")
        assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())


async def check_pages(store):
    rng, threads = random.Random(1), Threads(store)
    ids = [f"{start}{n}" for start in ("a/", "a/b/", "ab", "é/") for n in range(7)]
    for id in rng.sample(ids, len(ids)) + rng.sample(ids, 5):
        await write(store, id, b"B", status=rng.choice(["done", "paused"]))
    every = sorted(await threads.list(), key=lambda one: (one.updated_at, one.id), reverse=True)
    for prefix in "", "a", "a/", "a/b/", "ab3", "é/", "z":
        for status, limit in (None, 1), ("paused", 3):
            wanted = [o.id for o in every if o.id.startswith(prefix) and status in (None, o.status)]
            assert await pages(threads, limit, prefix=prefix, status=status) == wanted

    assert await threads.list(order="recent", after=every[4].id) == every[5:]
    await write(store, every[4].id, b"moved to the top")
    assert await threads.list(order="recent", after=every[4].cursor) == every[5:]
    with pytest.raises(ValueError, match="cursor"):
        await threads.list(order="recent", after="unknown")


async def test_pages_of_recent_threads(any_store):
    async with any_store:
        await check_pages(any_store)


async def test_a_store_of_ones_own_lists_and_forks_without_the_new_methods():
    await check_pages(OwnStore())
    agent = agent_on(OwnStore())
    await agent.run("Hi", thread_id="t")
    await agent.threads.fork("t", "copy")
    with pytest.raises(StoreError, match="OwnStore keeps no metadata"):
        await agent.threads.update("t", metadata={"title": "Trip"})


async def test_threads_of_the_same_moment_are_each_listed_once(location):
    async with open_store(location) as store:
        for id in "abcde":
            await write(store, id, b"B")
        run_sql(location, "UPDATE enfold_threads SET updated = 1767000000123")
        assert await pages(Threads(store), 2) == [*"edcba"]
