"""What is particular to PostgresStore: its server, its tables and its password."""

import sys
import traceback

import anyio
import pytest

from enfold.errors import MissingExtraError, StoreError, StoreFormatError
from enfold.stores import PostgresStore
from support.postgres import PASSWORD
from support.stores import add, entries, take, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def dsn(postgres):
    return postgres.fresh_dsn()


def all_text(error):
    """What a log could show of an error, with the errors that it hides."""
    chain = [error.__cause__, error.__context__]
    own = "".join(traceback.format_exception_only(error))
    return own + "".join(all_text(link) for link in chain if link)


def connections(postgres, name):
    return postgres.execute(f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'")


async def test_connections_are_bounded_and_closed(postgres, dsn):
    async with PostgresStore(f"{dsn}&application_name=bounded", max_connections=3) as store:
        async with anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(write, store, str(number), b"x")
                group.start_soon(store.threads)
        assert 1 < len(connections(postgres, "bounded")) <= 3
    with anyio.fail_after(30):
        while connections(postgres, "bounded"):
            await anyio.sleep(0.01)


async def test_a_connection_that_broke_while_idle_costs_nothing(postgres, dsn):
    async with PostgresStore(f"{dsn}&application_name=idle") as store:
        lease = await take(store)
        for (pid,) in connections(postgres, "idle"):
            assert postgres.execute(f"SELECT pg_terminate_backend({pid}, 30000)") == [(True,)]
        await add(store, lease, b"a")
        assert await entries(store) == [b"a"]


async def test_a_locked_table_times_out_clearly(dsn):
    import psycopg

    await write(PostgresStore(dsn), "t", b"a")
    with psycopg.connect(dsn) as other:
        other.execute("LOCK enfold_threads")
        with pytest.raises(StoreError, match="locks the enfold tables"):
            await take(PostgresStore(dsn, timeout=0.5))


async def test_deleting_removes_the_rows(postgres, dsn):
    async with PostgresStore(dsn) as store:
        await write(store, "t", b"a", b"B")
        await store.delete(await take(store))
    assert postgres.execute("TABLE enfold_entries", dsn) == []
    assert postgres.execute("TABLE enfold_threads", dsn) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE enfold_format SET version = 99", "format 99.*Upgrade enfold"),
        ("DROP TABLE enfold_format", "incomplete, or another program's"),
        ("DROP TABLE enfold_entries", "incomplete, or another program's"),
    ],
)
async def test_tables_that_are_not_ours_are_refused(postgres, dsn, change, message):
    await write(PostgresStore(dsn), "t", b"a")
    postgres.execute(change, dsn)
    with pytest.raises(StoreFormatError, match=message):
        await PostgresStore(dsn).__aenter__()


async def test_nothing_is_made_unless_asked(dsn):
    for _ in range(2):
        with pytest.raises(StoreError, match="There is no store"):
            await PostgresStore(dsn, create=False).__aenter__()


async def test_the_password_is_in_no_repr_or_error(postgres):
    url = postgres.dsn.replace(PASSWORD, "hunter%402")
    pairs = f"host=127.0.0.1 port={postgres.port} user=enfold password='hunter 2'"
    query = f"postgresql://enfold@127.0.0.1:{postgres.port}/postgres?password=hunter@2"
    for dsn in url, pairs, query:
        store = PostgresStore(dsn)
        with pytest.raises(StoreError, match="password authentication failed") as caught:
            await store.__aenter__()
        assert f"port={postgres.port}" in repr(store)
        assert "hunter" not in repr(store) + all_text(caught.value)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://me:a@hunter@127.0.0.1/db",
        "postgresql://me:12/hunter@127.0.0.1/db",
        "postgresql://me:hunter%zz@127.0.0.1/db",
        "postgresql://me:hunter",
        "postgresql+psycopg://me:hunter@127.0.0.1/db",
        "host=127.0.0.1 password=a hunter",
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_a_malformed_dsn_is_refused_without_being_quoted(dsn):
    pytest.importorskip("psycopg")
    with pytest.raises(StoreError, match="percent-encoded") as caught:
        PostgresStore(dsn)
    assert "hunter" not in all_text(caught.value)


def test_a_missing_driver_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(MissingExtraError, match=r"\.\[postgres\]"):
        PostgresStore("postgresql://127.0.0.1/db")
