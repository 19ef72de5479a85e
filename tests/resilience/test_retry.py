from itertools import pairwise

import anyio
import pytest

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    ContextOverflowError,
    MiddlewareError,
    ModelError,
    QuotaError,
    RateLimitError,
    RefusalError,
    Run,
    ServerError,
    TextDelta,
    TransportError,
    Withdrawn,
    tool,
    with_middleware,
    wrap_model_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import ModelFallback, ModelRetry, RetryBudget, Timeout, ToolError, ToolRetry
from support.agents import call, results, scripted, streamed
from support.timing import Timed, near, run_all, virtual_time

pytestmark = pytest.mark.anyio
anyio_backend = virtual_time


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({}, [0, 1, 3, 7, 15]),
        ({"max_delay": 3}, [0, 1, 3, 6, 9]),
        ({"backoff_factor": 0, "initial_delay": 2}, [0, 2, 4, 6, 8]),
    ],
)
async def test_the_waits_grow_and_the_last_error_is_raised(options, starts):
    model = Timed(ServerError)
    with pytest.raises(ServerError, match="Gave up after 5 attempt"):
        await Agent(model, middleware=[ModelRetry(4, jitter=False, **options)]).run("Hi")
    assert model.starts == near(starts)


async def test_jitter_spreads_the_waits_within_bounds():
    model = Timed(*[ServerError] * 1100, "ok")  # enough for the factor to overflow a float
    await Agent(model, middleware=[ModelRetry(1100, initial_delay=8, max_delay=9)]).run("Hi")
    waits = [round(b - a, 6) for a, b in pairwise(model.starts)]
    assert 6 <= min(waits) < 7 and 8.5 < max(waits) <= 9


@pytest.mark.parametrize("jitter", [False, True])
async def test_it_waits_at_least_as_advised_even_past_max_delay(jitter):
    model = Timed(*[RateLimitError(retry_after=90)] * 30, "ok")
    await Agent(model, middleware=[ModelRetry(30, jitter=jitter)]).run("Hi")
    assert all(90 - 1e-6 <= b - a <= 90 * 1.25 for a, b in pairwise(model.starts))


async def test_advice_to_come_back_much_later_ends_the_retries():
    agent = Agent(Timed(RateLimitError(retry_after=3600)), middleware=[ModelRetry()])
    with pytest.raises(RateLimitError, match="max_retry_after"):
        await agent.run("Hi")
    assert anyio.current_time() == 0


async def test_it_does_not_sleep_past_a_deadline():
    model, retry = Timed(ServerError), ModelRetry(9, jitter=False)
    with anyio.fail_after(5), pytest.raises(ServerError, match="deadline"):
        await Agent(model, middleware=[retry]).run("Hi")
    with pytest.raises(ServerError, match="deadline"):
        await Agent(model, middleware=[retry, Timeout(run=5)]).run("Hi")
    assert model.starts == near([0, 1, 3, 3, 4, 6])


@pytest.mark.parametrize(
    "error",
    [AuthError, QuotaError, BadRequestError, ContextOverflowError, RefusalError, TypeError],
)
@pytest.mark.parametrize("retry_on", [None, ModelError])
async def test_errors_that_cannot_pass_are_raised_at_once(error, retry_on):
    model = Timed(error, "ok")
    with pytest.raises(error):
        await Agent(model, middleware=[ModelRetry(retry_on=retry_on)]).run("Hi")
    assert len(model.starts) == 1


@pytest.mark.parametrize(
    "retry_on", [RefusalError, [RefusalError], lambda error: isinstance(error, RefusalError)]
)
async def test_retry_on_chooses(retry_on):
    model = Timed(RefusalError, ServerError, "ok")
    with pytest.raises(ServerError):
        await Agent(model, middleware=[ModelRetry(retry_on=retry_on)]).run("Hi")


async def test_a_stand_in_reply_is_for_the_user_only():
    model = Timed(ServerError).with_middleware(ModelRetry(on_failure=lambda error: "Try later."))
    assert (await Agent(model).run("Hi")).output == "Try later."
    with pytest.raises(ServerError):
        await model.ask("Summarize this.")


async def test_a_stand_in_reply_is_no_whole_answer():
    retry = ModelRetry(0, on_failure=lambda error: "Try later.")
    child = Agent(Timed(ServerError), middleware=[retry], name="child")
    result = await child.run("Hi")
    assert (result.status, result.stop_reason) == ("incomplete", "error")
    parent = scripted(call("child", task="Hi"), "ok", tools=[child.as_tool()])
    [told] = results((await parent.run("Hi")).messages)
    assert told.is_error
    assert "its model failed" in told.text


async def test_a_cancellation_ends_the_wait():
    model = Timed(ServerError)
    async with anyio.create_task_group() as group:
        group.start_soon(Agent(model, middleware=[ModelRetry(initial_delay=50)]).run, "Hi")
        await anyio.sleep(1)
        group.cancel_scope.cancel()
    assert (anyio.current_time(), len(model.starts)) == (1, 1)


async def test_pauses_pass_through_everything():
    entered = []

    @wrap_model_call
    async def ask_first(request):
        entered.append("hook")
        request.run.interrupt("model?", key="model")
        yield request

    @tool
    async def careful(run: Run) -> str:
        entered.append("tool")
        return run.interrupt("tool?")

    spare = Timed()
    stack = [ModelFallback(spare), ModelRetry(), ToolError(Exception), ToolRetry(), ask_first]
    agent = scripted(call("careful"), tools=[careful], middleware=stack)
    paused = await agent.run("Hi", thread_id="t")
    paused = await agent.resume("t", {paused.interrupts[0].id: True})
    assert paused.interrupts[0].payload == "tool?"
    assert (entered, spare.starts, anyio.current_time()) == (["hook", "hook", "tool"], [], 0)


async def test_the_text_of_a_failed_attempt_is_withdrawn():
    async def flaky(request):
        yield "Hel"
        if anyio.current_time() == 0:
            raise TransportError
        yield "lo"

    events, _ = await streamed(Agent(FunctionModel(flaky), middleware=[ModelRetry()]).stream("Hi"))
    assert events[:-1] == [TextDelta("Hel"), Withdrawn(), TextDelta("Hel"), TextDelta("lo")]


async def test_a_budget_keeps_an_outage_from_being_multiplied():
    model, budget = Timed(ServerError), RetryBudget(0.1, minimum=5)
    agents = [Agent(model, middleware=[ModelRetry(5, budget=budget)]) for _ in range(2)]
    for agent in agents:
        errors = await run_all(agent, 100)
        assert any("budget is spent" in error.__notes__[0] for error in errors)
    assert 200 + 15 <= len(model.starts) <= 200 + 35
    await anyio.sleep(60)
    model.starts.clear()
    await run_all(agents[0], 1)
    assert len(model.starts) == 6


def flaky(*errors, **options):
    calls = []

    @tool(**options)
    async def fetch() -> str:
        calls.append(anyio.current_time())
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return "fetched"

    return fetch, calls


async def tool_result(fetch, *middleware):
    agent = scripted(call("fetch"), "done", tools=[fetch], middleware=middleware)
    (result,) = results((await agent.run("Hi")).messages)
    return result.text, result.is_error


async def test_a_tool_is_retried_with_its_advised_delay():
    fetch, calls = flaky(OSError(), RateLimitError(retry_after=10))
    assert await tool_result(fetch, ToolRetry(jitter=False)) == ("fetched", False)
    assert calls == near([0, 1, 11])


async def test_what_follows_the_last_try_of_a_tool():
    def down():
        return flaky(*[OSError("down")] * 9)[0]

    told = "fetch failed after 3 attempt(s). OSError"
    assert await tool_result(down(), ToolRetry()) == (told, True)
    assert await tool_result(down(), ToolRetry(on_failure=lambda e: "No.")) == ("No.", True)
    handled = await tool_result(down(), ToolError(OSError), ToolRetry(on_failure="error"))
    assert handled == ("OSError: down", True)
    with pytest.raises(OSError, match="down"):
        await tool_result(down(), ToolRetry(on_failure="error"))


@pytest.mark.parametrize("options", [{"tools": []}, {"retry_on": KeyError}])
async def test_other_tools_and_errors_are_left_alone(options):
    fetch, calls = flaky(OSError())
    with pytest.raises(OSError):
        await tool_result(fetch, ToolRetry(**options))
    assert len(calls) == 1


@pytest.mark.parametrize(("idempotent", "attempts"), [(True, 3), (False, 1)])
async def test_a_timed_out_tool_is_repeated_only_if_that_is_safe(idempotent, attempts):
    calls = []

    @tool(idempotent=idempotent)
    async def fetch() -> str:
        calls.append(1)
        await anyio.sleep_forever()

    text, is_error = await tool_result(fetch, Timeout(tool=5), ToolRetry())
    assert is_error and "unknown" in text and len(calls) == attempts


async def test_around_a_function_the_error_itself_is_raised():
    fetch, calls = flaky(*[OSError()] * 4)
    wrapped = with_middleware(ToolRetry())(fetch.function)
    with pytest.raises(OSError):
        await wrapped()
    assert (await wrapped(), len(calls)) == ("fetched", 5)


async def test_tool_error_tells_only_what_its_handler_says():
    async def handler(error, request):
        return f"{request.tool_call.name} is down." if isinstance(error, OSError) else None

    told = await tool_result(flaky(OSError("secret"))[0], ToolError(handler))
    assert told == ("fetch is down.", True)
    for middleware in ToolError(handler), ToolError(OSError), ToolError(KeyError, tools=[]):
        with pytest.raises(KeyError):
            await tool_result(flaky(KeyError())[0], middleware)


async def never(error):
    return False


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ModelRetry(-1), "max_retries"),
        (lambda: ModelRetry(on_failure="continue"), "never passed off"),
        (lambda: ModelRetry(initial_delay=float("nan")), "initial_delay"),
        (lambda: ModelRetry(retry_on=KeyboardInterrupt), "subclasses of Exception"),
        (lambda: ModelRetry(retry_on=never), "async"),
        (lambda: ModelRetry(budget=0.2), "RetryBudget"),
        (lambda: ToolRetry(on_failure="raise"), "on_failure"),
        (lambda: ToolError("OSError"), "on_error"),
        (lambda: ToolError(never), "two arguments"),
        (lambda: RetryBudget(-1), "ratio"),
        (lambda: scripted(middleware=[ToolRetry(tools=["serch"])]), "serch"),
    ],
)
async def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError, MiddlewareError), match=message):
        make()
