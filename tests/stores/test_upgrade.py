"""What earlier formats stored goes on, and the way there is safe among real processes."""

import contextlib
import io
import os
import runpy
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from enfold import Agent, File, ToolMessage, UserMessage
from enfold.errors import StoreError, ThreadError
from enfold.stores import _migrations, open_store
from enfold.testing import ScriptedModel
from enfold.threads import Threads
from enfold_middleware import Cache
from support.docs import RELEASE, ROOT
from support.stores import run_sql, take, write

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parent / "fixtures"
pauses = runpy.run_path(str(FIXTURES / "make_pauses.py"))
make_agent, PICTURE, ASK = pauses["make_agent"], pauses["PICTURE"], pauses["ASK"]
FORMAT_1_IDS = {
    "approval": "05b6065565f99a39",
    "subagent": "ecfc1a32efd58fef",
    "input": "36dc3661fc032d06",
}


def is_postgres(location):
    return location.startswith("postgresql://")


def restore(name, location):
    """Put a fixture's rows at `location`, in the fixture's own format."""
    if not is_postgres(location):
        shutil.copy(FIXTURES / name, location)
        return
    uri = f"{(FIXTURES / name).as_uri()}?immutable=1"
    store = open_store(location)
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as source, store_format(source):
        db = store._database()
        db.begin(True, time.monotonic() + 60)
        for table in "enfold_threads", "enfold_entries":
            for row in source.execute(f"SELECT * FROM {table}"):
                marks = ", ".join("?" * len(row))
                db.execute(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", row)
        db.execute("ALTER TABLE enfold_threads ALTER key RESTART WITH 100")
        db.commit()
        db.close()


@contextlib.contextmanager
def store_format(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_migrations, "FORMAT", source.execute("PRAGMA user_version").fetchone()[0])
        yield


def format_of(location):
    query = "TABLE enfold_format" if is_postgres(location) else "PRAGMA user_version"
    [(number,)] = run_sql(location, query)
    return number


def ids(messages):
    return [message.id for message in messages]


async def check_that_all_goes_on(location, pause_ids):
    ran = []
    async with make_agent(location, ran) as agent:
        for thread_id, pause_id in pause_ids.items():
            assert ids((await agent.threads.get(thread_id)).interrupts) == [pause_id]

        result = await agent.resume("approval", {pause_ids["approval"]: {"type": "approve"}})
        photo = ToolMessage(["A photo.", PICTURE], "photo", name="photo")
        assert result.messages[2:5] == [photo, ToolMessage("Paid.", "pay", name="pay"), ASK]
        assert (result.output, result.state["album"], ran) == ("Done.", {"first": [ASK]}, ["pay"])

        result = await agent.resume("subagent", {pause_ids["subagent"]: {"type": "approve"}})
        assert (result.messages[2].text, result.status, ran) == ("Done.", "done", ["pay"] * 2)

        result = await agent.resume("input", {pause_ids["input"]: True})
        assert result.messages[0] == UserMessage(["Wait.", PICTURE])

        state = await agent.state("counted")
        assert (state["album"], state["link"]) == (
            {"first": [ASK]},
            [{"url": "https://example.com"}],
        )
        result = await agent.run("Use photo", thread_id="counted")
        assert (result.messages[-2].is_error, ran) == (True, ["pay"] * 2)
        results = [await agent.run("More", thread_id="counted") for _ in range(3)]
        assert [result.stop_reason for result in results] == [None, None, "limit"]
    assert format_of(location) == _migrations.FORMAT


async def test_format_1_goes_on(location):
    restore("format_1_pauses.db", location)
    await check_that_all_goes_on(location, FORMAT_1_IDS)


async def test_the_current_format_goes_on(location, capsys):
    await pauses["main"](location)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    report = File.from_bytes(b"%PDF" * 4000, "application/pdf", name="report.pdf")
    first = UserMessage(["Read it.", report], id="first", created_at=1.5, metadata={"tags": ["a"]})
    async with make_agent(location, []) as agent:
        await agent.run(first, thread_id="files")
        await agent.run(UserMessage(["Again.", report], id="second"), thread_id="files")
        await agent.threads.fork("files", "fork")

    await check_that_all_goes_on(location, dict(line for line in lines if len(line) == 2))
    threads = Threads(open_store(location))
    thread = await threads.get("files")
    first, _, second, _ = thread.messages
    assert (first.content[1], second.content[1], thread.agent) == (report, report, "shop")
    assert (first.id, first.created_at, first.metadata) == ("first", 1.5, {"tags": ["a"]})
    await threads.fork("fork", "from the fork", before="second")
    await threads.fork("files", "from the first", turn=1)
    one, other = await threads.get("from the fork"), await threads.get("from the first")
    assert (one.messages, one.state) == (other.messages, other.state)


async def test_a_cache_file_of_format_1_hits_with_an_image_and_an_id(tmp_path):
    cache = Cache(shutil.copy(FIXTURES / "format_1_cache.db", tmp_path))
    model = pauses["FunctionModel"](lambda request: "Not cached.")
    asked = ASK.replace(id="a", metadata={"page": 1})
    result = await Agent(model, middleware=[cache]).run([asked], thread_id="t")
    assert result.output == "Cached."


@pytest.mark.parametrize("thread_id", ["done", "unfinished", "replaced"])
async def test_messages_of_format_1_get_ids_that_last(location, thread_id):
    restore("format_1.db", location)
    agent = Agent(ScriptedModel(["Next."]), store=open_store(location))
    history, originals = await agent.history(thread_id), await agent.threads.originals(thread_id)
    assert all(ids(history))
    assert len(set(ids(originals))) == len(originals)
    assert set(ids(history[:2])) <= set(ids(originals))
    assert history[0].created_at is None

    result = await agent.run("More.", thread_id=thread_id)
    assert ids(result.messages[:-2]) == ids(history)
    later = Threads(open_store(location))
    assert ids((await later.originals(thread_id))[: len(originals)]) == ids(originals)
    await later.fork(thread_id, "fork", before=history[-1].id)
    assert history[-1].id not in ids((await later.get("fork")).messages)
    await later.prune(thread_id)
    assert ids((await later.get(thread_id)).messages) == ids(result.messages)


async def test_a_fork_of_format_1_has_the_state_of_its_point(location):
    restore("format_1.db", location)
    threads = Threads(open_store(location))
    messages = (await threads.get("done")).messages
    await threads.fork("done", "fork", before=messages[4].id)
    fork = await threads.get("fork")
    assert (ids(fork.messages), fork.state["cities"]) == (ids(messages[:4]), ["Oslo"])
    with pytest.raises(ThreadError, match="no message"):
        await threads.fork("fork", "other", before=messages[4].id)


async def test_a_look_into_a_store_does_not_upgrade_it(location):
    restore("format_1.db", location)
    async with open_store(location, create=False) as store:
        assert len((await Threads(store).get("done")).messages) == 8
        assert format_of(location) == 1
        await Threads(store).delete("done")
        assert format_of(location) == _migrations.FORMAT


async def test_a_later_migration_shuts_this_release_out(location, monkeypatch):
    async with open_store(location) as store:
        await write(store, "t", b"a")
        with monkeypatch.context() as patch:
            number = _migrations.FORMAT + 1
            patch.setitem(_migrations.MIGRATIONS, number, ["CREATE TABLE enfold_new (n INTEGER)"])
            patch.setattr(_migrations, "FORMAT", number)
            async with open_store(location) as newer:
                await write(newer, "t", b"b")
        assert run_sql(location, "SELECT * FROM enfold_new") == []
        with pytest.raises(StoreError, match=f"format {number}.*Upgrade enfold"):
            await take(store)


OPEN = """
import sys, anyio
from enfold.stores import _migrations, open_store
from enfold.threads import Threads

def stop_before_the_commit(db, number, migrate=_migrations.migrate):
    migrate(db, number)
    print("migrating", flush=True)
    input()

_migrations.migrate = stop_before_the_commit
store = open_store(sys.argv[1])
print("opening", flush=True)
print(*(message.id for message in anyio.run(Threads(store).get, "done").messages))
"""


@contextlib.contextmanager
def running(*args, env=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *args], env=env, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_for_the_lock(location, child):
    """Wait until a child, which has read the old format, stands behind the one that migrates."""
    assert child.stdout.readline() == "opening\n"
    waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(0.3)
    while is_postgres(location) and child.poll() is None and not run_sql(location, waiting):
        pass


def test_of_two_processes_that_open_at_once_one_migrates(location):
    restore("format_1.db", location)
    with running("-c", OPEN, location) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["opening\n", "migrating\n"]
        with running("-c", OPEN, location) as second:
            wait_for_the_lock(location, second)
            seen = first.communicate("\n")[0]
            assert (second.communicate()[0], len(seen.split())) == (seen, 8)
    assert format_of(location) == 2


async def test_a_process_killed_in_a_migration_leaves_the_old_format_whole(location):
    restore("format_1_pauses.db", location)
    with running("-c", OPEN, location) as child:
        assert [child.stdout.readline() for _ in range(2)] == ["opening\n", "migrating\n"]
    assert (child.returncode, format_of(location)) == (-signal.SIGKILL, 1)
    await check_that_all_goes_on(location, FORMAT_1_IDS)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment of a process that runs the release. It needs a clone with its history."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "runtime", "middleware"], cwd=ROOT
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return os.environ | {"PYTHONPATH": f"{folder}/runtime{os.pathsep}{folder}/middleware"}


@pytest.mark.slow
async def test_what_the_release_itself_writes_goes_on(location, released):
    with running(FIXTURES / "make_pauses.py", location, env=released) as child:
        lines = [line.split() for line in child.stdout]
    assert format_of(location) == 1
    await check_that_all_goes_on(location, dict(line for line in lines if len(line) == 2))


REPLICA = """
import sys, anyio
from enfold import Agent
from enfold.errors import StoreError
from enfold.stores import open_store
from enfold.testing import FunctionModel

def reply(request):
    if request.messages[-1].text == "Wait":
        print("running", flush=True)
        input()
    return "Old."

async def attempt(work):
    try:
        await work
        print("written")
    except StoreError as error:
        print(error)

async def main():
    async with Agent(FunctionModel(reply), store=open_store(sys.argv[1])) as agent:
        await agent.run("Hi", thread_id="idle")
        await attempt(agent.run("Wait", thread_id="busy"))
        for thread_id in "idle", "upgraded", "unknown":
            await attempt(agent.run("Hi", thread_id=thread_id))
        await attempt(agent.threads.prune("idle"))
        await attempt(agent.threads.delete("idle"))
    await attempt(agent.run("Hi", thread_id="idle"))

anyio.run(main)
"""


@pytest.mark.slow
async def test_a_running_replica_of_the_release_fails_and_writes_nothing(location, released):
    agent = Agent(ScriptedModel(["New.", "Resumed."]), store=open_store(location))
    agent.store.lease_wait = 0
    with running("-c", REPLICA, location, env=released) as child:
        assert child.stdout.readline() == "running\n"
        await agent.run("Hi", thread_id="upgraded")
        queries = "SELECT * FROM enfold_entries", "SELECT id, seq, first FROM enfold_threads"
        before = [sorted(run_sql(location, query)) for query in queries]
        errors = child.communicate("\n")[0].splitlines()
    assert len(errors) == 7
    assert all("format 2" in error and "Upgrade enfold" in error for error in errors), errors
    assert [sorted(run_sql(location, query)) for query in queries] == before
    assert (await agent.resume("busy")).output == "Resumed."
