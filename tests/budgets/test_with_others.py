"""The limits beside the other built-ins."""

import anyio
import pytest

from enfold import Agent, AssistantMessage, Usage
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import (
    Approve,
    Budget,
    CircuitBreaker,
    Hedge,
    LimitError,
    ModelCallLimit,
    ModelFallback,
    ModelRetry,
    SubAgents,
    ToolCallLimit,
    ToolRetry,
)
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio
STEP = AssistantMessage("", [call("echo", text="x")], usage=Usage(900, 100))


@pytest.mark.parametrize(
    ("limit", "approvals"),
    [
        (Budget(tokens=2500), 3),
        (ModelCallLimit(run_limit=4), 3),
        (ToolCallLimit(run_limit=3, exit_behavior="end"), 2),
    ],
)
async def test_a_subagent_that_keeps_pausing_stays_within_its_parents_limit(limit, approvals):
    worker = {
        "name": "worker",
        "description": "Works.",
        "model": ScriptedModel([STEP] * 20),
        "tools": [echo],
        "interrupt_on": {"echo": True},
    }
    task = call("task", description="go", subagent_type="worker")
    agent = scripted(task, "done", middleware=[SubAgents([worker]), limit])
    result, asked = await agent.run("go", thread_id="t"), 0
    while result.status == "paused":
        result, asked = await agent.resume("t", {result.interrupts[0].id: Approve()}), asked + 1
    assert asked == approvals


@pytest.mark.parametrize("order", [1, -1])
async def test_a_refusal_is_not_retried_and_reaches_no_other_model(order):
    spare = ScriptedModel([])
    others = [ModelFallback(spare), ModelRetry(initial_delay=60, max_delay=60), CircuitBreaker()]
    agent = scripted("ok", middleware=[Budget(tokens=100), *others][::order])
    for _ in range(10):
        assert "past its budget" in (await agent.run("word " * 1000)).output
    assert (await agent.run("hi")).output == "ok"
    assert spare.requests == []


async def test_a_typed_subagent_at_the_limit_is_not_retried():
    child = scripted(*[STEP] * 9, tools=[echo], output_type=int, name="child")
    middleware = [Budget(tokens=2000, exit_behavior="error"), ToolRetry(initial_delay=60)]
    agent = scripted(call("child", task="go"), tools=[child.as_tool()], middleware=middleware)
    with pytest.raises(LimitError):
        await agent.run("go", thread_id="t")
    assert len(child.model.requests) == 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("limit", [ModelCallLimit(run_limit=1), Budget(tokens=8)])
async def test_a_hedge_that_is_refused_leaves_the_first_call_alone(limit, order):
    async def slow(request):
        await anyio.sleep(0.01)
        return "real"

    agent = Agent(FunctionModel(slow), middleware=[Hedge(0), limit][::order])
    assert (await agent.run("x")).output == "real"
