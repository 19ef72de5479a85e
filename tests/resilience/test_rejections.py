"""What is meant to stop a run is neither retried nor swallowed, however wide an option is."""

import anyio
import pytest

from enfold import Agent, RejectedError, ResumeError, tool
from enfold_middleware import (
    CircuitBreaker,
    Hedge,
    ModelFallback,
    ModelRetry,
    Timeout,
    ToolError,
    ToolRetry,
)
from support.agents import call, results, scripted
from support.timing import Timed, virtual_time

pytestmark = pytest.mark.anyio
anyio_backend = virtual_time

stops = pytest.mark.parametrize(
    "error",
    [RejectedError("No."), ResumeError("No."), ExceptionGroup("", [OSError(), RejectedError()])],
    ids=["rejected", "resume", "group"],
)


def always(*args):
    return "Never mind."


def raising(error, *middleware):
    calls = []

    @tool(idempotent=True)
    async def work() -> str:
        calls.append(1)
        raise error

    return scripted(call("work"), "done", tools=[work], middleware=middleware), calls


@stops
async def test_around_a_tool(error):
    retries = [ToolRetry(retry_on=given) for given in (None, Exception, always, ResumeError)]
    agent, calls = raising(
        error, ToolError(Exception), ToolError(always), *retries, Timeout(tool=1)
    )
    with pytest.raises(type(error)):
        await agent.run("Hi")
    assert calls == [1]


@stops
async def test_around_a_model(error):
    model, spare = Timed(error, "ok"), Timed()
    stack = [Hedge(1), CircuitBreaker(1, trip_on=Exception), Timeout(model=1)]
    for given in Exception, always:
        stack += ModelFallback(spare, fallback_on=given), ModelRetry(retry_on=given)
    agent = Agent(model, middleware=[ModelFallback(spare), ModelRetry(on_failure=always), *stack])
    with pytest.raises(type(error)):
        await agent.run("Hi")
    assert (len(model.starts), spare.starts) == (1, [])
    assert (await agent.run("Hi")).output == "ok"


async def test_naming_a_rejections_own_class_does_catch_it():
    class OutOfCredit(RejectedError):
        pass

    agent, _ = raising(OutOfCredit("None left."), ToolError(OutOfCredit))
    assert results((await agent.run("Hi")).messages)[0].text == "OutOfCredit: None left."


@pytest.mark.parametrize(
    "script", [[(3, RejectedError), (9, "second")], [(9, "first"), (1, RejectedError)]]
)
async def test_a_rejection_of_either_call_ends_a_hedge(script):
    with pytest.raises(RejectedError):
        await Agent(Timed(*script), middleware=[Hedge(2)]).run("Hi")
    assert anyio.current_time() == pytest.approx(3)


async def test_a_limit_with_no_room_for_the_hedge_lets_the_first_call_go_on():
    model = Timed((9, "first"), RejectedError(status=429))
    assert (await Agent(model, middleware=[Hedge(2)]).run("Hi")).output == "first"
