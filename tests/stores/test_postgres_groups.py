"""On PostgreSQL, writes share transactions and yet keep their own outcomes."""

import contextlib
import random
import threading

import anyio
import pytest

from enfold import Agent
from enfold.actors import Actors
from enfold.errors import StaleWriterError, StoreError, StoreTimeoutError
from enfold.stores import Lease, PostgresStore, Tally, _postgres, _psycopg
from enfold.testing import FunctionModel
from support.agents import call, echo, on_asyncio
from support.stores import add, entries, take

pytestmark = pytest.mark.anyio


@pytest.fixture
def dsn(postgres):
    return postgres.fresh_dsn()


async def together(store, *works):
    """Queue the works while the store's one connection is busy. Return each one's error."""
    errors, busy = [None] * len(works), threading.Event()

    async def attempt(index):
        try:
            await works[index]()
        except StoreError as error:
            errors[index] = error

    async with anyio.create_task_group() as group:
        group.start_soon(store.query, lambda db: busy.wait(30))
        await anyio.wait_all_tasks_blocked()
        for index in range(len(works)):
            group.start_soon(attempt, index)
        await anyio.wait_all_tasks_blocked()
        busy.set()
    return errors


def appends(store, leases):
    return [lambda lease=lease: add(store, lease, b"x") for lease in leases]


async def test_writes_share_a_commit_and_fail_alone(postgres, dsn):
    async with PostgresStore(dsn, max_connections=1) as store:
        leases = [await take(store, str(number)) for number in range(20)]
        errors = await together(store, *appends(store, [*leases, Lease("not held")]))
        assert [*map(type, errors)] == [type(None)] * 20 + [StaleWriterError]
        transactions = "SELECT count(DISTINCT xmin::text) FROM enfold_entries"
        assert postgres.execute(transactions, dsn) == [(1,)]

        postgres.execute("ALTER TABLE enfold_entries ADD CHECK (entry <> 'bad')", dsn)
        works = appends(store, leases[1:])
        errors = await together(
            store, *works[:9], lambda: add(store, leases[0], b"bad"), *works[9:]
        )
        assert [index for index, error in enumerate(errors) if error] == [9]
        assert [info.entries for info in await store.threads()] == [1] + [2] * 19


@on_asyncio
async def test_a_locked_row_holds_up_neither_its_neighbours_nor_their_leases(dsn):
    import psycopg

    async with PostgresStore(dsn, max_connections=1, timeout=1.5, lease_ttl=1) as store:
        leases = [await take(store, str(number)) for number in range(10)]
        with psycopg.connect(dsn) as other:
            other.execute("SELECT 1 FROM enfold_threads WHERE id = '4' FOR UPDATE")
            errors = await together(store, *appends(store, leases))
            assert [index for index, error in enumerate(errors) if error] == [4]
            assert isinstance(errors[4], StoreTimeoutError)
            assert [info.leased for info in await store.threads()] == [True] * 9
        await add(store, leases[4], b"late")
        assert await entries(store, "4") == [b"late"]


@on_asyncio
async def test_a_group_whose_commit_is_in_doubt_is_not_run_again(dsn, monkeypatch):
    def lose_the_answer(db):
        commit(db)
        if db._writing:
            db.is_in_doubt = True
            raise ConnectionError

    commit = _postgres._Postgres.commit
    async with PostgresStore(dsn, max_connections=1) as store:
        monkeypatch.setattr(_postgres._Postgres, "commit", lose_the_answer)
        assert all(await together(store, *[lambda: Tally(store, "a").add({"n": 1})] * 4))
        assert await Tally(store, "a").totals() == {"n": 4}


@on_asyncio
@pytest.mark.parametrize("size", [1000, 20_000])
async def test_a_client_that_freezes_in_mid_batch_loses_its_locks(dsn, monkeypatch, size):
    class Freezing:
        def __init__(self, pq):
            self.pq, self.sent = pq, 0

        def __getattr__(self, name):
            return getattr(self.pq, name)

        def send_query_prepared(self, name, values, *more):
            self.pq.send_query_prepared(name, values, *more)
            self.sent += b"x" * size in values
            if self.sent == 11:
                frozen.set()
                thawed.wait(30)

    def connect(*args):
        connection = plain_connect(*args)
        connection._pq = Freezing(connection._pq)
        return connection

    frozen, thawed, plain_connect = threading.Event(), threading.Event(), _psycopg.connect
    monkeypatch.setattr(_psycopg, "connect", connect)
    async with (
        PostgresStore(dsn, max_connections=1, timeout=0.6, lease_ttl=600) as store,
        anyio.create_task_group() as group,
    ):
        leases = [await take(store, str(number)) for number in range(12)]
        works = [lambda lease=lease: add(store, lease, b"x" * size) for lease in leases]
        group.start_soon(together, store, *works)
        try:
            assert await anyio.to_thread.run_sync(frozen.wait, 30)
            assert await PostgresStore(dsn, timeout=5).update_metadata("0", {"a": 1}) == {"a": 1}
        finally:
            thawed.set()


@on_asyncio
async def test_a_large_entry_and_an_odd_character_arrive_whole(dsn):
    large = random.Random(0).randbytes(12 * 2**20)
    async with PostgresStore(dsn) as store:
        await add(store, await take(store, "é\0?"), large)
        assert await entries(store, "é\0?") == [large]


@pytest.mark.parametrize("pooled", [False, True])
async def test_replicas_that_write_to_the_same_threads_in_any_order(postgres, dsn, pooled, caplog):
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("echo", text=last.text)

    async def send(actors, thread, text):
        receipt = await actors.tell(thread, text, key=text)
        assert (await actors.result(receipt.id)).output == text
        await Tally(actors_store[actors], "turns").add({"n": 1})

    rng, threads, actors_store = random.Random(0), [str(number) for number in range(20)], {}
    async with contextlib.AsyncExitStack() as stack:
        if pooled:
            dsn = stack.enter_context(postgres.behind_pgbouncer())
        for _ in range(3):
            agent = Agent(FunctionModel(reply), tools=[echo], name="a", store=PostgresStore(dsn))
            actors_store[await stack.enter_async_context(Actors(agent))] = agent.store
        async with anyio.create_task_group() as group:
            for number, actors in enumerate(actors_store):
                for thread in rng.sample(threads, len(threads)):
                    group.start_soon(send, actors, thread, str(number))
        for thread in threads:
            said = [one.text for one in await agent.history(thread) if one.role == "user"]
            assert sorted(said) == ["0", "1", "2"]
        assert await Tally(agent.store, "turns").totals() == {"n": 60}
    assert not caplog.records
