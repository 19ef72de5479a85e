"""When the store fails under a run, the error is clear and no acknowledged turn is lost."""

import contextlib
import re
import sqlite3

import anyio
import pytest

from enfold import Agent, AssistantMessage, ToolCall
from enfold.errors import StoreError, StoreFormatError
from enfold.stores import PostgresStore, SQLiteStore
from enfold.testing import ScriptedModel
from support.durable import child, fill_the_disk, make_agent, report
from support.postgres import PASSWORD
from support.stores import run_sql

pytestmark = pytest.mark.anyio


async def replies(agent, thread_id="t"):
    return [m.text for m in await agent.history(thread_id) if m.role == "assistant"]


async def test_a_full_disk(tmp_path, anyio_backend_name):
    """The kernel's limit on file size stands in for the disk's, which needs root to set up."""
    path = tmp_path / "threads.db"
    with child(fill_the_disk, path, anyio_backend_name) as process:
        acknowledged, message = report(process)
    assert acknowledged
    assert re.search(r"threads\.db.*full", message)
    assert await replies(make_agent(SQLiteStore(path))) == [
        *(f"re: {number} {'x' * 2000}" for number in acknowledged),
        "re: with room again",
    ]
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_a_foreign_file(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Buy milk.\n" * 100)
    with pytest.raises(StoreFormatError, match=r"notes\.txt is not a SQLite database"):
        await make_agent(SQLiteStore(path)).run("hello", thread_id="t")
    assert path.read_text() == "Buy milk.\n" * 100


@pytest.fixture(params=["locked file", "server down"])
def outage(request, tmp_path):
    """A store, a context manager during which it fails, and what its errors then say."""
    if request.param == "locked file":
        store = SQLiteStore(tmp_path / "threads.db", timeout=0.05)

        @contextlib.contextmanager
        def locked():
            with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                yield

        return store, locked, r"threads\.db stayed locked"
    server = request.getfixturevalue("postgres")

    @contextlib.contextmanager
    def down():
        server.crash()
        try:
            yield
        finally:
            server.start()

    return PostgresStore(server.fresh_dsn()), down, rf"PostgreSQL .*{server.port}.* server is up"


async def test_an_outage_in_mid_run_repeats_no_tool(outage):
    store, failing, message = outage
    store.lease_wait, charges = 0, []

    async def charge():
        """Take money, just as the store goes away."""
        charges.append(during.enter_context(failing()))
        return "charged"

    model = ScriptedModel(["first", AssistantMessage(tool_calls=[ToolCall("1", "charge")]), "last"])
    async with Agent(model, tools=[charge], store=store) as agent:
        await agent.run("one", thread_id="t")
        with contextlib.ExitStack() as during:
            for thread_id in "t", "other":
                with pytest.raises(StoreError, match=message) as caught:
                    await agent.run("two", thread_id=thread_id)
                assert PASSWORD not in str(caught.value)
        result = await agent.resume("t")
        assert [m.text for m in result.messages[:3]] == ["one", "first", "two"]
        assert "outcome unknown" in result.messages[4].text
        assert (result.output, len(charges)) == ("last", 1)
        assert await agent.history("other") == []


async def test_postgres_crashes_under_load(postgres):
    acknowledged = {str(number): [] for number in range(10)}
    under_way, failures = anyio.Event(), []

    async def talk(thread_id):
        try:
            for number in range(10_000):
                result = await agent.run(str(number), thread_id=thread_id)
                acknowledged[thread_id].append(result.output)
                if all(acknowledged.values()):
                    under_way.set()
        except StoreError as error:
            failures.append(str(error))

    async with make_agent(PostgresStore(postgres.fresh_dsn(), lease_wait=0)) as agent:
        try:
            async with anyio.create_task_group() as group:
                for thread_id in acknowledged:
                    group.start_soon(talk, thread_id)
                await under_way.wait()
                await anyio.to_thread.run_sync(postgres.crash)
        finally:
            postgres.crash()
            postgres.start()
        assert len(failures) == 10
        assert all(re.match(r"PostgreSQL \(.*\) failed: ", failure) for failure in failures)
        for thread_id, outputs in acknowledged.items():
            assert (await replies(agent, thread_id))[: len(outputs)] == outputs
            assert (await agent.run("again", thread_id=thread_id)).output == "re: again"
