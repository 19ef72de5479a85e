"""A frozen server or a locked file ends every run within twice the store's timeout."""

import asyncio
import contextlib
import sqlite3
import time

import anyio
import pytest

from enfold import Agent, StoreTimeoutError
from enfold.stores import PostgresStore, SQLiteStore, _postgres, _tables
from enfold.testing import FunctionModel
from support.agents import call, on_asyncio
from support.stores import add, entries, take, write
from support.timing import until

pytestmark = pytest.mark.anyio

TIMEOUT = 0.6


class Stall(contextlib.ExitStack):
    """Once started, the database stalls until the block ends."""

    def __init__(self, store, stalled):
        super().__init__()
        self.store, self._stalled = store, stalled

    def start(self):
        self.enter_context(self._stalled())
        self._started = time.monotonic()

    def check_bound(self):
        assert time.monotonic() - self._started < 2 * TIMEOUT


@pytest.fixture(params=["sqlite", "postgres"])
async def stall(request, tmp_path):
    @contextlib.contextmanager
    def locked():
        with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield

    options = {"lease_ttl": TIMEOUT, "lease_wait": 5}  # so leases are renewed during the stall
    if request.param == "sqlite":
        store, stalled = SQLiteStore(tmp_path / "threads.db", **options), locked
    else:
        server = request.getfixturevalue("postgres")
        store = PostgresStore(server.fresh_dsn(), max_connections=2, **options)
        stalled = server.frozen
    await store.threads()
    store.timeout = TIMEOUT
    return Stall(store, stalled)


async def times_out(agent, text, thread_id):
    with pytest.raises(StoreTimeoutError, match="timeout"):
        await agent.run(text, thread_id=thread_id)


async def texts(agent, thread_id="t"):
    return [message.text for message in await agent.history(thread_id)]


@pytest.mark.parametrize("is_open", [True, False])
async def test_queued_runs_fail_together_and_leave_no_trace(stall, is_open):
    agent = Agent(FunctionModel(lambda request: "ok"), store=stall.store)
    async with agent if is_open else contextlib.nullcontext():
        await agent.run("one", thread_id="t")
        with stall:
            stall.start()
            async with anyio.create_task_group() as group:
                for number in range(20):
                    group.start_soon(times_out, agent, "lost", "t")
                    group.start_soon(times_out, agent, "lost", str(number))
            stall.check_bound()
        await agent.run("two", thread_id="t")
        assert await texts(agent) == ["one", "ok", "two", "ok"]
        assert [info.id for info in await agent.threads.list()] == ["t"]


async def test_a_stall_in_mid_run_holds_up_neither_the_run_nor_closing(stall):
    def model(request):
        return "ok" if request.messages[-1].role == "tool" else call("charge")

    async def charge():
        """Take money."""
        charges.append(stall.start())

    charges, agent = [], Agent(FunctionModel(model), tools=[charge], store=stall.store)
    with stall:
        async with agent:
            await times_out(agent, "pay", "t")
        stall.check_bound()
    assert ((await agent.resume("t")).output, len(charges)) == ("ok", 1)


async def test_a_late_arrival_does_not_hold_up_an_earlier_run(stall):
    async with stall.store as store:
        lease, late = await take(store), [await take(store, str(number)) for number in range(3)]

        async def arrive_late(lease):
            await anyio.sleep(TIMEOUT * 0.9)
            with contextlib.suppress(StoreTimeoutError):
                await add(store, lease, b"x")

        async with anyio.create_task_group() as group:
            with stall:
                stall.start()
                for other in late:
                    group.start_soon(arrive_late, other)
                for step in lambda: add(store, lease, b"x"), lambda: store.release(lease):
                    with pytest.raises(StoreTimeoutError):
                        await step()
                stall.check_bound()
        await write(store, "t", b"after")
        assert await entries(store) == [b"after"]


@on_asyncio
async def test_a_cancelled_task_ends(stall):
    async def model(request):
        asked.append(stall.start())
        await anyio.sleep_forever()

    asked, agent = [], Agent(FunctionModel(model), store=stall.store)
    with stall:
        task = asyncio.create_task(agent.run("Hi", thread_id="t"))
        await until(lambda: asked)
        task.cancel()
        await asyncio.wait([task])
        stall.check_bound()
    assert task.cancelled()


async def test_a_queue_that_moves_may_take_longer_than_the_timeout(stall, monkeypatch):
    def slow(*args):
        time.sleep(TIMEOUT / 10)
        return acquire(*args)

    acquire = _tables.acquire
    monkeypatch.setattr(_tables, "acquire", slow)
    async with stall.store as store, anyio.create_task_group() as group:
        for number in range(24 if isinstance(store, PostgresStore) else 12):
            group.start_soon(write, store, str(number), b"x")


async def test_a_commit_that_lands_after_the_thaw_is_reported_and_kept_once(postgres, monkeypatch):
    def freeze_first(db):
        monkeypatch.undo()
        db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")  # or it may be rolled back
        db.flush()
        frozen.enter_context(postgres.frozen())
        db.commit()

    def model(request):
        if request.messages[-1].text == "two":
            monkeypatch.setattr(_postgres._Postgres, "commit", freeze_first)
        return "ok"

    store = PostgresStore(postgres.fresh_dsn(), timeout=TIMEOUT)
    async with Agent(FunctionModel(model), store=store) as agent:
        await agent.run("one", thread_id="t")
        with (
            contextlib.ExitStack() as frozen,
            pytest.raises(StoreTimeoutError, match="may or may not have been kept"),
        ):
            await agent.run("two", thread_id="t")
        await agent.run("three", thread_id="t")
        assert await texts(agent) == ["one", "ok", "two", "ok", "three", "ok"]
