"""A budget that runs share."""

import subprocess
import sys
import time
from datetime import UTC, datetime

import anyio
import pytest

from enfold import Agent, AssistantMessage, MiddlewareError, Usage, middleware_scope, tool
from enfold.stores import MemoryStore, SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import Budget, LimitError
from support.agents import call, scripted

pytestmark = pytest.mark.anyio
ANSWER = AssistantMessage("ok", usage=Usage(900, 100))
LONG = "word " * 800  # about 1,000 tokens


def by_context(**options):
    return Budget(key=lambda request: request.run.context, **options)


async def answer(request):
    await anyio.sleep(0.002)
    return ANSWER


async def outputs(agent, *tenants):
    return [(await agent.run("go", context=tenant)).output == "ok" for tenant in tenants]


async def test_each_tenant_has_its_own_until_the_period_ends(monkeypatch):
    now = datetime(2030, 12, 31, 23, tzinfo=UTC).timestamp()
    monkeypatch.setattr(time, "time", lambda: now)
    budget = by_context(tokens=2000, period="month", exit_behavior="error")
    agent = Agent(FunctionModel(answer), middleware=[budget])
    await agent.run("go", thread_id="t", context="a")
    assert await outputs(agent, "a", "b") == [True, True]
    with pytest.raises(LimitError, match="resets at 2031-01-01 00:00:00 UTC") as caught:
        await agent.run("go", thread_id="u", context="a")
    assert (caught.value.retry_after, caught.value.resets_at.year) == (3600, 2031)
    now += 3600
    assert await outputs(agent, "a") == [True]


@pytest.mark.parametrize("limit", [{"tokens": 7000}, {"output_tokens": 700}])
async def test_concurrent_runs_spend_the_budget_once_and_all_of_it(tmp_path, limit):
    model = FunctionModel(answer)
    one, other = (
        Agent(model, middleware=[Budget(period=1e9, **limit)], store=SQLiteStore(tmp_path / "db"))
        for _ in range(2)
    )
    answered = []

    async def run(agent):
        answered.extend(await outputs(agent, None))

    async with one, other, anyio.create_task_group() as tasks:
        for agent in [one, other] * 10:
            tasks.start_soon(run, agent)
    assert sum(answered) == 7


async def test_a_subagent_spends_for_its_parents_tenant():
    child = Agent(FunctionModel(answer))

    @tool
    async def delegate() -> str:
        return (await child.run("go", context="someone else")).output

    parent = scripted(
        [call("delegate")], "ok", tools=[delegate], middleware=[by_context(tokens=990)]
    )
    assert await outputs(parent, "a", "someone else") == [False, True]


async def test_a_cancelled_request_counts_and_a_refused_one_does_not():
    async def respond(request):
        if request.run.context == "refused":
            raise OSError("down")
        scope.cancel()
        await anyio.sleep_forever()

    agent = Agent(FunctionModel(respond), middleware=[by_context(tokens=1500)])
    for _ in range(3):
        with pytest.raises(OSError, match="down"):
            await agent.run(LONG, context="refused")
    with anyio.CancelScope() as scope:
        await agent.run(LONG, context="a")
    assert (await agent.run(LONG, context="a")).stop_reason == "limit"


KILLED = """
import os, sys, anyio
from enfold import Agent
from enfold.stores import SQLiteStore, _tally
from enfold.testing import FunctionModel
from enfold_middleware import Budget

_tally.HOLD_FOR = -5
model, budget = FunctionModel(lambda request: os._exit(9)), Budget(tokens=1500, period=1e9)
anyio.run(Agent(model, middleware=[budget], store=SQLiteStore(sys.argv[1])).run, "word " * 800)
"""


async def test_a_killed_request_counts_its_input(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "db"]).returncode == 9
    budget = Budget(tokens=1500, period=1e9, store=SQLiteStore(tmp_path / "db"))
    agent = Agent(FunctionModel(answer), middleware=[budget])
    assert (await agent.run(LONG)).stop_reason == "limit"
    assert await outputs(agent, None) == [True]


async def test_two_budgets_that_are_alike_count_apart_and_a_new_amount_keeps_the_count():
    store = MemoryStore()
    both = [by_context(tokens=9000), by_context(tokens=2000)]
    agent = Agent(FunctionModel(answer), middleware=both, store=store)
    assert await outputs(agent, 1, 1, 1) == [True, True, False]
    agent = Agent(FunctionModel(answer), middleware=[by_context(tokens=3000)], store=store)
    assert await outputs(agent, 1, 1) == [True, False]


async def test_a_budget_from_outside_does_not_give_the_agents_own_a_new_count():
    agent = Agent(FunctionModel(answer), middleware=[by_context(tokens=1000)])
    assert await outputs(agent, 1, 1) == [True, False]
    outer = by_context(tokens=9000)
    with middleware_scope(outer), pytest.raises(MiddlewareError, match="Tell them apart"):
        await outputs(agent, 1)
    outer.name = "team"
    with middleware_scope(outer):
        assert await outputs(agent, 1) == [False]


async def test_agents_with_no_store_of_their_own_draw_on_one_budget():
    budget = by_context(tokens=2000, period="month")
    agents = [Agent(FunctionModel(answer), middleware=[budget]) for _ in range(3)]
    assert [await outputs(one, "a") for one in agents] == [[True], [True], [False]]


@pytest.mark.parametrize("durable", [False, True])
async def test_the_workers_of_a_batch_spend_the_budget_once(tmp_path, durable):
    whole, answered = by_context(tokens=4000, period="month"), []
    for _ in range(2):
        store = SQLiteStore(tmp_path / "t.db") if durable else None
        worker = Agent(FunctionModel(answer), middleware=[whole.divided(2)], store=store)
        answered.append(sum(await outputs(worker, *"aaaaa")))
    assert answered == ([4, 0] if durable else [2, 2])


async def test_bad_options_are_named():
    for options in {"period": "year"}, {"period": 0}, {"period": True}:
        with pytest.raises(ValueError, match="period is"):
            Budget(tokens=1, **options)
    with pytest.raises(ValueError, match="thread_id"):
        Budget(tokens=1, period="day", per="thread")
    with pytest.raises(TypeError, match="plain function"):
        Budget(tokens=1, key="acme")
    with pytest.raises(MiddlewareError, match="tenant's id"):
        await scripted("ok", middleware=[by_context(tokens=9)]).run("go", context=object())
