import anyio
import pytest

from enfold import Agent, ServerError, TextDelta, Withdrawn, tool, transform_stream, wrap_model_call
from enfold.testing import FunctionModel
from enfold_middleware import (
    Cache,
    Hedge,
    ModelRetry,
    ModelTimeoutError,
    RateLimit,
    RetryBudget,
    RunTimeoutError,
    Timeout,
    ToolError,
    ToolTimeoutError,
)
from support.agents import call, results, scripted, streamed
from support.timing import Timed, near, run_all, virtual_time

pytestmark = pytest.mark.anyio
anyio_backend = virtual_time
either_order = pytest.mark.parametrize("order", [1, -1])


@tool
async def nap(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "rested"


@either_order
async def test_each_attempt_has_its_own_time(order):
    model = Timed((99, "late"), (99, "late"), (4, "ok"))
    stack = [Timeout(model=5), ModelRetry(jitter=False)][::order]
    assert (await Agent(model, middleware=stack).run("Hi")).output == "ok"
    assert (model.starts, model.cancelled) == (near([0, 6, 13]), 2)


@either_order
async def test_time_in_a_queue_is_not_counted(order):
    model = Timed((4, "ok"), (4, "ok"), (4, "ok"), (6, "late"))
    agent = Agent(model, middleware=[Timeout(model=5), RateLimit(max_concurrent=1)][::order])
    *outputs, error = await run_all(agent, 4)
    assert outputs == ["ok"] * 3 and isinstance(error, ModelTimeoutError)
    assert anyio.current_time() == near(17)


@either_order
async def test_nor_is_a_tools_time_in_a_queue(order):
    stack = [Timeout(tool=5), RateLimit(max_concurrent=1, tools=[nap])][::order]
    calls = [call("nap", str(n), seconds=4) for n in range(3)]
    await scripted(calls, "done", tools=[nap], middleware=stack).run("Hi")
    assert anyio.current_time() == near(12)


async def test_a_tools_time_runs_on_while_its_own_model_calls_queue():
    @tool
    async def think() -> str:
        return (await Timed().ask("Hm")).text

    stack = [Timeout(tool=5), RateLimit(requests_per_minute=1)]
    with pytest.raises(ToolTimeoutError, match="think was stopped after 5 s"):
        await scripted(call("think"), tools=[think], middleware=stack).run("Hi")


async def test_limits_by_tool():
    tools = [nap, nap.replace(name="doze"), nap.replace(name="sleep")]
    stack = [ToolError(TimeoutError), Timeout(tool={nap: 20, "sleep": None, "*": 5})]
    calls = [call(one.name, one.name, seconds=10) for one in tools]
    result = await scripted(calls, "done", tools=tools, middleware=stack).run("Hi")
    assert [message.is_error for message in results(result.messages)] == [False, True, False]


async def test_a_run_that_timed_out_leaves_a_usable_thread():
    agent = scripted(call("nap", seconds=99), "done", tools=[nap], middleware=[Timeout(run=5)])
    with pytest.raises(RunTimeoutError, match="5 s"):
        await agent.run("Hi", thread_id="t")
    result = await agent.run("Go on", thread_id="t")
    assert result.output == "done" and results(result.messages)[0].is_error


async def test_an_outer_cancellation_is_not_a_timeout():
    agent = Agent(Timed((99, "late")), middleware=[Timeout(model=9, run=9, idle=9)])
    with anyio.move_on_after(1) as scope:
        await streamed(agent.stream("Hi"))
    assert scope.cancelled_caught


def speaker(*steps):
    async def speak(request):
        for seconds, text in steps:
            await anyio.sleep(seconds)
            yield text

    return FunctionModel(speak)


@pytest.mark.parametrize(("steps", "end"), [([(9, "a")], 5), ([(4, "a"), (4, "b"), (9, "c")], 13)])
async def test_silence_ends_a_stream(steps, end):
    with pytest.raises(ModelTimeoutError, match="silent for 5 s"):
        await streamed(Agent(speaker(*steps), middleware=[Timeout(idle=5)]).stream("Hi"))
    assert anyio.current_time() == near(end)


async def test_signs_of_life_held_text_and_a_slow_reader_are_not_silence():
    @transform_stream
    async def hold_back(deltas, run):
        for delta in [delta async for delta in deltas]:
            yield delta

    model = speaker(*[(4, "")] * 3, *[(0.1, "a")] * 100)
    for stack in [Timeout(idle=5)], [Timeout(idle=5), hold_back]:
        async with Agent(model, middleware=stack).stream("Hi") as events:
            async for _ in events:
                await anyio.sleep(60)
        assert events.result.output == "a" * 100


async def test_hooks_inside_an_idle_limit_still_see_the_models_settings():
    cold, hot = Timed("cold"), Timed("hot")
    cold.settings, hot.settings = {"temperature": 0}, {"temperature": 1}
    stack = [Timeout(idle=5), Cache()]
    for model in cold, hot:
        _, result = await streamed(Agent(model, middleware=stack).stream("Hi"))
    assert result.output == "hot"


@pytest.mark.parametrize("options", [{}, {"model": 0}, {"tool": {"nap": -1}}, {"run": "5"}])
async def test_bad_limits(options):
    with pytest.raises(ValueError, match="Give"):
        Timeout(**options)


@pytest.mark.parametrize(
    ("script", "output", "starts", "end", "cancelled"),
    [
        ([(1, "first")], "first", [0], 1, 0),
        ([(9, "first"), (1, "second")], "second", [0, 2], 3, 1),
        ([(3, "first"), (9, "second")], "first", [0, 2], 3, 1),
        ([(3, ServerError), (5, "second")], "second", [0, 2], 7, 0),
        ([(9, "first"), (1, ServerError)], "first", [0, 2], 9, 0),
    ],
)
async def test_a_hedge_takes_the_first_reply(script, output, starts, end, cancelled):
    model = Timed(*script)
    assert (await Agent(model, middleware=[Hedge(2)]).run("Hi")).output == output
    assert (model.starts, anyio.current_time(), model.cancelled) == (starts, end, cancelled)


@pytest.mark.parametrize(("seconds", "starts"), [(1, [0]), (3, [0, 2])])
async def test_a_hedge_is_not_a_retry(seconds, starts):
    model = Timed((seconds, ServerError))
    with pytest.raises(ServerError):
        await Agent(model, middleware=[Hedge(2)]).run("Hi")
    assert model.starts == starts


async def test_a_hedge_to_another_model_takes_over_the_stream():
    hedge = Hedge(2, model=speaker((1, "quick")))
    events, result = await streamed(
        Agent(speaker((0, "slow"), (9, "ly")), middleware=[hedge]).stream("Hi")
    )
    assert events[:-1] == [TextDelta("slow"), Withdrawn(), TextDelta("quick")]
    assert result.output == "quick"


async def test_queued_calls_are_not_hedged():
    model = Timed((1, "ok"))
    await run_all(Agent(model, middleware=[Hedge(2), RateLimit(max_concurrent=2)]), 20)
    assert len(model.starts) == 20


async def test_hedges_draw_on_a_budget():
    model = Timed((9, "ok"))
    await run_all(Agent(model, middleware=[Hedge(2, budget=RetryBudget(0, minimum=3))]), 20)
    assert len(model.starts) == 23


async def test_a_pause_passes_through_a_hedge():
    @wrap_model_call
    async def ask_first(request):
        request.run.interrupt("May I?")
        yield request

    agent = Agent(Timed((9, "first"), (1, "second")), middleware=[Hedge(2), ask_first])
    paused = await agent.run("Hi", thread_id="t")
    assert (paused.status, anyio.current_time()) == ("paused", 0)
    assert (await agent.resume("t", {paused.interrupts[0].id: True})).output == "second"
