"""What is particular to SQLiteStore: its file, and what can go wrong with it."""

import contextlib
import random
import re
import sqlite3
import time

import anyio
import pytest

from enfold.errors import StaleWriterError, StoreError, StoreFormatError
from enfold.stores import Lease, SQLiteStore, _sqlite, _sqlite_room, _workers
from support.stores import add, entries, run_sql, take, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "threads.db"


@contextlib.contextmanager
def transaction(path, kind="IMMEDIATE"):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute(f"BEGIN {kind}")
        other.execute("SELECT * FROM enfold_entries").fetchall()
        yield


def on_disk(path):
    """The bytes of the file and its log. Only for a store that no other process has open."""
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


async def test_closing_leaves_one_file_in_wal_mode(tmp_path):
    path = tmp_path / "a b?c#d%20é.db"
    async with SQLiteStore(path) as store:
        await write(store, "t", b"a")
    assert list(tmp_path.iterdir()) == [path]
    assert run_sql(path, "PRAGMA journal_mode") == [("wal",)]


async def test_a_relative_path_is_fixed_when_the_store_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = SQLiteStore("threads.db")
    monkeypatch.chdir("/")
    await write(store, "t", b"a")
    assert (tmp_path / "threads.db").exists()


async def test_waiting_writes_share_a_commit_and_fail_alone(path, monkeypatch):
    monkeypatch.setattr(_workers, "_LONGEST_TRANSACTION", 60)
    commits = []
    commit = _sqlite._SQLite.commit
    monkeypatch.setattr(_sqlite._SQLite, "commit", lambda db: commits.append(commit(db)))

    async def expect(error, lease, entry):
        with pytest.raises(error):
            await add(store, lease, entry)

    async def write_at_once(*odd_one):
        commits.clear()
        async with anyio.create_task_group() as group:
            with transaction(path):  # the loop runs on meanwhile, and the writes pile up
                for lease in leases:
                    group.start_soon(add, store, lease, b"x")
                group.start_soon(expect, *odd_one)
                await anyio.wait_all_tasks_blocked()

    async with SQLiteStore(path, timeout=60, lease_ttl=600) as store:
        leases = [await take(store, f"t{number}") for number in range(40)]
        await write_at_once(StaleWriterError, Lease("not held"), b"x")
        assert len(commits) <= 2
        await write_at_once(StoreError, await take(store, "odd"), object())
        assert {lease.seq for lease in leases} == {2}
        assert [info.entries for info in await store.threads()] == [2] * 40


async def test_a_group_that_is_cut_short_loses_no_write(path, monkeypatch):
    monkeypatch.setattr(_workers, "_LONGEST_TRANSACTION", 0)
    async with SQLiteStore(path) as store:
        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(write, store, str(number), b"a", b"b")
        assert [info.entries for info in await store.threads()] == [2] * 20


async def test_a_locked_file_can_be_read_and_fails_writes_clearly(path):
    async with SQLiteStore(path, timeout=0.05) as store:
        lease = await take(store)
        await add(store, lease, b"a")
        with transaction(path):
            assert await entries(store) == [b"a"]
            with pytest.raises(StoreError, match=r"threads\.db stayed locked .* 0\.05 s"):
                await add(store, lease, b"b")
            assert (lease.seq, lease.held) == (1, True)
            with pytest.raises(StoreError, match="locked"):
                await store.release(lease)
        assert await store.acquire(Lease("t")) == [b"a"]  # though the release never got through


async def test_a_read_can_be_cancelled_behind_a_blocked_write(path):
    async with SQLiteStore(path, timeout=60) as store, anyio.create_task_group() as group:
        with transaction(path):
            group.start_soon(take, store)
            await anyio.wait_all_tasks_blocked()
            await anyio.sleep(0.01)  # the write goes to the worker in the loop's next pass
            with anyio.move_on_after(0.01) as scope:
                await store.threads()
    assert scope.cancelled_caught


async def make_text(path):
    path.write_text("name,age\n" * 100)


async def make_foreign(path):
    run_sql(path, "CREATE TABLE checkpoints (id)")


async def make_newer(path):
    await write(SQLiteStore(path), "t", b"a")
    run_sql(path, "PRAGMA user_version = 99")


async def make_cut_short(path):
    await write(SQLiteStore(path), "t", b"a" * 100_000)
    path.write_bytes(path.read_bytes()[:20_000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (make_text, "not a SQLite database"),
        (make_foreign, "another program's SQLite database"),
        (make_newer, "format 99.*Upgrade enfold"),
        (make_cut_short, "damaged"),
    ],
)
async def test_a_file_that_is_not_ours_is_refused_and_left_alone(path, make, message):
    await make(path)
    before = on_disk(path)
    with pytest.raises(StoreFormatError, match=message):
        await SQLiteStore(path).__aenter__()
    assert on_disk(path) == before


@pytest.mark.parametrize(
    ("name", "create", "message"),
    [
        (".", True, "is a folder"),
        ("nowhere/threads.db", True, "nowhere does not exist"),
        ("threads.db", False, "There is no store"),
    ],
)
async def test_a_wrong_path_is_named(tmp_path, name, create, message):
    with pytest.raises(StoreError, match=message):
        await SQLiteStore(tmp_path / name, create=create).__aenter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_deleting_leaves_no_copy_however_threads_were_interleaved(path):
    """With a plain DELETE, this finds copies of rows that earlier deletions had shifted."""
    rng = random.Random(0)
    async with SQLiteStore(path) as store:
        leases = [await take(store, str(number)) for number in range(60)]
        for _ in range(900):
            number = rng.randrange(60)
            size = rng.choice([2, 5, 20, 60, 150, 400, rng.randrange(1500)])
            await add(store, leases[number], b"<<%03d>>" % number * size)
        await write(store, "spared", b"a", b"b" * 20_000)
        for lease in rng.sample(leases, 60):
            mark = b"<<%03d>>" % int(lease.thread_id)
            assert mark in on_disk(path)
            await store.delete(lease)
            assert mark not in on_disk(path)
        assert await entries(store, "spared") == [b"a", b"b" * 20_000]


async def test_pruning_erases_too(path):
    async with SQLiteStore(path) as store:
        await write(store, "t", b"a secret", b"B summary")
        await store.prune(await take(store))
        assert b"secret" not in on_disk(path)
        assert b"summary" in on_disk(path)


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_the_room_of_deleted_threads_is_used_again(path):
    sizes = []
    for _ in range(4):
        async with SQLiteStore(path) as store:
            await write(store, "t", *[b"x" * 1000] * 120)
            await store.delete(await take(store))
        sizes.append(path.stat().st_size)
    assert sizes[-1] < sizes[0] * 1.5


@pytest.mark.parametrize("table", ["enfold_contents", "enfold_entries"])
def test_a_file_too_large_to_copy_reuses_its_room_and_leaves_no_copies(path, monkeypatch, table):
    monkeypatch.setattr(_sqlite_room, "_COPY_UP_TO", 0)
    monkeypatch.setattr(_sqlite_room, "_STEP_SECONDS", 60)
    db, rng, live, sizes = _sqlite._SQLite(path, True, 10), random.Random(0), [], []
    is_mail = table == "enfold_contents"
    erase = f"{db.erase_contents} WHERE mail = ?" if is_mail else f"{db.erase} WHERE thread = ?"
    with contextlib.closing(db):
        for start in range(0, 40_000, 10_000):
            db.begin(True, time.monotonic() + 10)
            for number in range(start, start + 10_000):
                data = b"<<%05d>>" % number * rng.choice([1, 5, 50])
                db.execute(f"INSERT INTO {table} VALUES (?, 0, ?)", (number, data))
                live.append(number)
            rng.shuffle(live)
            while len(live) > 1000:
                db.execute(erase, (live.pop(),))
            db.commit()
            db.tidy()
            db.scrub()
            sizes.append(path.stat().st_size)
            assert {*map(int, re.findall(rb"<<(\d{5})>>", on_disk(path)))} == {*live}
    kept = [row for row in run_sql(path, f"SELECT * FROM {table}") if row[0] is not None]
    assert sorted((int(key), data[:9]) for key, _, data in kept) == [
        (number, b"<<%05d>>" % number) for number in sorted(live)
    ]
    assert sizes[-1] < sizes[1] * 1.1


async def test_a_deletion_that_a_reader_keeps_in_the_log_says_so(path):
    async with SQLiteStore(path, timeout=0.05) as store:
        await write(store, "t", b"a secret")
        lease = await take(store)
        with transaction(path, "DEFERRED"), pytest.raises(StoreError, match="copies stay in"):
            await store.delete(lease)
        assert not lease.held
        assert await store.read("t") is None
    assert b"secret" not in on_disk(path)
