"""No statement of a replica reads sleeping timers, ended mail, a long line or all threads."""

import time

import anyio
import pytest

from enfold import Agent
from enfold.actors import Actors
from enfold.stores import Lease, PostgresStore, open_store
from enfold.stores._mail import MailRow
from enfold.testing import FunctionModel
from support.agents import on_asyncio
from support.stores import run_sql

pytestmark = pytest.mark.anyio
MAIL = (
    "enfold_mail (id, thread, agent, place, due, timer, on_busy, passes, urgent, keeper, digest, "
    "keep, state, expires)"
)


def fill(location, on_postgres, timers, ended):
    def insert(table, values, count):
        numbers = (
            f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count})"
        )
        run_sql(location, f"{numbers} INSERT INTO {table} SELECT {values} FROM s")

    id = "convert_to('u/' || n, 'UTF8')" if on_postgres else "CAST('u/' || n AS BLOB)"
    tomorrow, rest = round(time.time() + 86_400) * 1000, "'queue', 0, 0, '', '', 0"
    threads = "enfold_threads (id, epoch, seq, status, updated, token, holder, expires)"
    insert(threads, f"{id}, '', 1, 'done', n, '', '', 0", timers)
    insert(MAIL, f"'e' || n, {id}, 'a', n, n, 0, {rest}, 'ended', {tomorrow} + n", ended)
    if on_postgres:  # The worst statistics are those of a moment at which no mail was open.
        run_sql(location, "ALTER TABLE enfold_mail SET (autovacuum_enabled = off)")
        run_sql(location, "VACUUM ANALYZE enfold_mail, enfold_threads")
    insert(MAIL, f"'t' || n, {id}, 'a', n, {tomorrow} + n, 1, {rest}, 'waiting', 0", timers)
    crowded = "convert_to('crowded', 'UTF8')" if on_postgres else "CAST('crowded' AS BLOB)"
    insert(MAIL, f"'w' || n, {crowded}, 'b', n, n, 0, {rest}, 'waiting', 0", timers)


async def use(store):
    async def reply(request):
        await anyio.sleep(0.2)  # long enough for a poll
        return "ok"

    agent = Agent(FunctionModel(reply), name="a", store=store)
    async with Actors(agent, on_error=lambda failure: None) as actors:
        first, _ = [await actors.tell("t", text, key=text) for text in "ab"]
        await actors.result(first.id)
        await actors.cancel("t")
        await actors.tell("t", "later", delay=60)
        await actors.timers("t")
        await agent.threads.mail(agent="a")
        for prefix in "", "u/", "u/1777":  # the last is no folder, and has few threads
            await agent.threads.list(order="recent", prefix=prefix, limit=2)
        await agent.threads.delete("t")
        await store.mailboxes().post(MailRow("m", "crowded", "b"), 10**9)
        await store.mailboxes().claim(Lease("crowded"), "b")


def pages_read(db, statement, values):
    explain = f"EXPLAIN (ANALYZE, BUFFERS) {statement}"
    lines = [line for (line,) in db.execute(explain, values).fetchall() if "Buffers" in line]
    return sum(int(word.partition("=")[2] or 0) for word in lines[0].replace(",", "").split())


def hundreds_of_steps(db, statement, values):
    ticks = []
    db._connection.set_progress_handler(lambda: ticks.append(None), 100)
    db.execute(statement, values).fetchall()
    return len(ticks)


@on_asyncio
@pytest.mark.parametrize(
    ("timers", "ended"), [(8000, 8000), pytest.param(100_000, 1_000_000, marks=pytest.mark.slow)]
)
async def test_statements_stay_on_their_indexes(location, monkeypatch, timers, ended):
    def record(db, statement, values=()):
        if "FROM enfold_" in statement or statement.startswith("UPDATE"):
            statements[statement] = values
        return execute(db, statement, values)

    store, statements = open_store(location), {}
    db, on_postgres = store._database(), isinstance(store, PostgresStore)
    await store.threads()
    fill(location, on_postgres, timers, ended)
    execute = type(db).execute
    with monkeypatch.context() as patch:
        patch.setattr(type(db), "execute", record)
        await use(store)
    run_sql(location, "UPDATE enfold_mail SET due = 1 WHERE id = 't1'")

    costs = {}
    for statement, values in statements.items():
        if not statement.startswith("INSERT"):
            db.begin(True, time.monotonic() + 60)
            cost = pages_read if on_postgres else hundreds_of_steps
            costs[statement] = cost(db, statement, values)
            db.rollback()
    db.close()
    assert len(costs) > 30
    assert {statement: cost for statement, cost in costs.items() if cost > 100} == {}
