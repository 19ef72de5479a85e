"""What has started is counted, however the run ends."""

import asyncio
import sys
from contextlib import contextmanager

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    RateLimitError,
    Run,
    StateError,
    TextDelta,
    Usage,
    after_model,
    before_model,
    tool,
    wrap_model_attempt,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import Budget, HumanInTheLoop, ModelCallLimit, Reject, ToolCallLimit
from support.agents import call, echo, on_asyncio, scripted

pytestmark = pytest.mark.anyio


async def endless(request):
    for _ in range(100):
        yield "word "
    await anyio.sleep_forever()


async def leave_early(agent):
    async with agent.stream("go", thread_id="t") as events:
        words = 0
        async for event in events:
            words += isinstance(event, TextDelta) and event.text == "word "
            if words == 100:
                return True
    return False


@pytest.mark.parametrize(
    "limit", [ModelCallLimit(thread_limit=2), Budget(tokens=200, per="thread")]
)
async def test_leaving_a_stream_does_not_get_past_a_limit(limit, tmp_path):
    agent = Agent(FunctionModel(endless), middleware=[limit], store=SQLiteStore(tmp_path / "db"))
    async with agent:
        assert [await leave_early(agent) for _ in range(4)] == [True, True, False, False]


@on_asyncio
async def test_nor_does_a_native_cancellation(anyio_backend):
    async def cancel_the_run(request):
        task.cancel()
        await anyio.sleep_forever()

    agent = Agent(FunctionModel(cancel_the_run), middleware=[ModelCallLimit(thread_limit=1)])
    task = asyncio.ensure_future(agent.run("go", thread_id="t"))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await agent.run("go", thread_id="t")).stop_reason == "limit"


async def test_what_a_cancelled_child_used_counts_for_the_thread():
    async def stall() -> str:
        scope.cancel()
        await anyio.sleep_forever()

    spend = AssistantMessage("", [call("stall")], usage=Usage(900, 100))
    child = scripted(spend, tools=[stall], name="child").as_tool()
    limits = [Budget(tokens=10**6, per="thread"), ToolCallLimit(thread_limit=9)]
    lead = AssistantMessage("", [call("child", task="go")], usage=Usage(5, 5))
    agent = scripted(lead, tools=[child], middleware=limits)
    with anyio.CancelScope() as scope:
        await agent.run("go", thread_id="t")
    state = await agent.state("t")
    assert state["used_tokens"]["thread"]["tokens"] == 1010
    assert state["used_tool_calls"]["thread"] == {"calls": 2}


@wrap_model_attempt
async def refuses_the_reply(request):
    yield request
    raise OSError


@after_model(guard=True)
def fails(state, run):
    raise OSError


@pytest.mark.parametrize("hook", [refuses_the_reply, fails])
async def test_a_reply_counts_even_if_a_hook_then_fails(hook):
    reply = AssistantMessage("secret", usage=Usage(10, 500))
    agent = scripted(reply, middleware=[Budget(tokens=10**6), hook])
    with pytest.raises(OSError):
        await agent.run("go", thread_id="t")
    assert (await agent.state("t"))["used_tokens"]["thread"]["output_tokens"] == 500
    assert "secret" not in repr(await agent.threads.originals("t"))


async def test_a_request_that_the_provider_refused_is_free():
    agent = scripted(RateLimitError(), middleware=[Budget(tokens=10**6)])
    with pytest.raises(RateLimitError):
        await agent.run("go", thread_id="t")
    assert "used_tokens" not in await agent.state("t")


async def test_a_pause_undoes_updates_and_not_what_was_kept():
    @before_model
    def count_and_ask(state, run):
        run.keep(kept=state.get("kept", 0) + 1)
        run.update(updated=state.get("updated", 0) + 1)
        run.interrupt("Go on?")

    agent = scripted("ok", middleware=[count_and_ask])
    (question,) = (await agent.run("go", thread_id="t")).interrupts
    await agent.resume("t", {question.id: True})
    state = await agent.state("t")
    assert (state["kept"], state["updated"]) == (2, 1)


async def test_the_newest_value_of_a_key_is_stored_whether_it_was_kept_or_updated():
    async def work(run: Run) -> str:
        run.keep(a=1, b=1)
        run.update(a=2)
        run.keep(b=1, c=1)
        assert run.state["c"] == 1
        with pytest.raises(StateError, match="ordinary keys"):
            run.keep(jump_to="end")
        return "ok"

    agent = scripted(call("work"), "ok", tools=[work])
    result = await agent.run("go", thread_id="t", state={"b": 0})
    for state in (result.state, await agent.state("t")):
        assert (state["a"], state["b"]) == (2, 1)


@contextmanager
def counting_lines():
    """Lines of Python that were run: a measure of work that does not depend on the machine."""
    counted = [0]

    def trace(frame, event, arg):
        counted[0] += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield counted
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize(
    ("hooks", "run_alone"),
    [([ToolCallLimit(run_limit=10)], False), ([], True), ([HumanInTheLoop(["echo"])], False)],
    ids=["limit", "alone", "declined"],
)
async def test_many_calls_in_one_reply_take_no_more_than_their_share_of_steps(hooks, run_alone):
    async def steps(count):
        calls = [call("echo", str(n), text=str(n)) for n in range(count)]
        one = tool(echo.function, run_alone=run_alone)
        agent = scripted(calls, "ok", tools=[one], middleware=hooks)
        with counting_lines() as counted:
            result = await agent.run("go", thread_id="t")
            await agent.resume("t", {one.id: Reject() for one in result.interrupts})
        return counted[0]

    assert await steps(200) < 12 * await steps(20)
