"""Each row of the generator protocol, for each kind of wrap hook."""

import contextvars
from contextlib import asynccontextmanager

import anyio
import pytest

import enfold
from enfold import (
    Agent,
    AssistantMessage,
    MiddlewareError,
    RunResult,
    ToolMessage,
    UserMessage,
    wrap_agent,
    wrap_model_call,
)
from enfold.testing import FunctionModel
from support.agents import call, results, scripted, texts

pytestmark = pytest.mark.anyio


class Site:
    """One kind of wrap hook, around an inner call that gives `outcomes` in turn."""

    def __init__(self, kind):
        self.kind, self.calls = kind, 0
        self.on_tool = "tool" in kind

    def answer(self, text):
        if self.kind == "wrap_agent":
            return RunResult(text)
        return ToolMessage(text) if self.on_tool else AssistantMessage(text)

    async def run(self, *hooks, outcomes=("one", "two")):
        async def inner(request=None):
            outcome = outcomes[self.calls]
            self.calls += 1
            if isinstance(outcome, Exception):
                raise outcome
            return await outcome() if callable(outcome) else outcome

        layers = [getattr(enfold, self.kind)(hook) for hook in hooks]
        if not self.on_tool:
            return (await Agent(FunctionModel(inner), middleware=layers).run("go")).output
        agent = scripted(call("inner"), "done", tools=[inner], middleware=layers)
        return results((await agent.run("go")).messages)[0].text


@pytest.fixture(params=["wrap_agent", "wrap_model_call", "wrap_tool_call", "wrap_tool_attempt"])
def site(request):
    return Site(request.param)


async def test_ending_passes_the_response_through(site):
    seen = []

    async def hook(request):
        seen.append((yield request))

    assert await site.run(hook) == "one"
    assert type(seen[0]) is type(site.answer(""))


async def test_the_inner_error_is_raised_at_the_yield_and_a_request_calls_again(site):
    async def hook(request):
        try:
            yield request
        except KeyError:
            yield request

    assert await site.run(hook, outcomes=[KeyError(), "two"]) == "two"


async def test_calling_again_enters_the_inner_hooks_again(site):
    entered = []

    async def twice(request):
        yield request
        yield request

    async def inner(request):
        entered.append(1)
        yield request

    assert await site.run(twice, inner) == "two"
    assert entered == [1, 1]


async def test_the_earlier_response_is_forgotten(site):
    async def hook(request):
        yield request
        try:
            yield request
        except KeyError:
            return

    with pytest.raises(MiddlewareError, match="swallowed KeyError") as caught:
        await site.run(hook, outcomes=["one", KeyError()])
    assert isinstance(caught.value.__cause__, KeyError)


async def test_a_response_short_circuits_and_the_hook_runs_to_its_end(site):
    log = []

    @asynccontextmanager
    async def transaction():
        yield
        log.append("committed")

    async def hook(request):
        async with transaction():
            yield site.answer("canned")

    assert await site.run(hook) == "canned"
    assert (site.calls, log) == (0, ["committed"])


async def test_a_response_replaces(site):
    async def hook(request):
        yield request
        yield site.answer("better")

    assert await site.run(hook) == "better"


async def test_an_error_after_the_answer_is_not_lost(site):
    async def hook(request):
        yield site.answer("canned")
        raise KeyError

    with pytest.raises(KeyError):
        await site.run(hook)


async def test_yielding_after_the_answer_is_refused_and_the_hook_is_finished(site):
    log = []

    async def hook(request):
        try:
            yield site.answer("canned")
            yield request
        finally:
            log.append("finished")

    with pytest.raises(MiddlewareError, match=r"test_protocol.py:\d+.*`return`"):
        await site.run(hook)
    assert (site.calls, log) == (0, ["finished"])


async def test_ending_before_any_yield_is_refused(site):
    async def hook(request):
        return
        yield

    with pytest.raises(MiddlewareError, match="ended before it yielded"):
        await site.run(hook)


@pytest.mark.parametrize("value", [None, "text", UserMessage("hi")])
async def test_yielding_something_else_is_refused(site, value):
    async def hook(request):
        yield value

    with pytest.raises(MiddlewareError, match=f"yielded {type(value).__name__}"):
        await site.run(hook)


async def test_a_deadline_around_the_yield_works_as_it_reads(site):
    async def hook(request):
        with anyio.move_on_after(0.01):
            yield request
            return
        yield site.answer("too slow")

    async def outer(request):
        yield request

    assert await site.run(outer, hook, outer, outcomes=[anyio.sleep_forever]) == "too slow"


async def test_the_inner_call_shares_the_hooks_task_and_context(site):
    variable = contextvars.ContextVar("variable")

    async def hook(request):
        token = variable.set(anyio.get_current_task().id)
        yield request
        variable.reset(token)

    async def inner():
        return str(variable.get() == anyio.get_current_task().id)

    assert await site.run(hook, outcomes=[inner]) == "True"


@pytest.mark.parametrize("form", ["generator", "handler"])
async def test_a_task_group_in_a_hook_does_not_hide_an_error(site, form):
    async def catch(request):
        try:
            yield request
        except KeyError:
            yield site.answer("caught")

    async def generator(request):
        async with anyio.create_task_group():
            yield request

    async def handler(request, handler):
        async with anyio.create_task_group():
            return await handler(request)

    assert await site.run(catch, locals()[form], outcomes=[KeyError()]) == "caught"


async def test_a_handler_hook_must_return_the_response(site):
    async def hook(request, handler):
        await handler(request)

    with pytest.raises(MiddlewareError, match="returned NoneType"):
        await site.run(hook)


async def test_a_handler_can_be_called_concurrently():
    async def race(request, handler):
        replies = []

        async def attempt():
            replies.append(await handler(request))
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(attempt)
            group.start_soon(attempt)
        return replies[0]

    site = Site("wrap_model_call")
    assert await site.run(race, outcomes=[anyio.sleep_forever, "fast"]) == "fast"


async def test_two_thousand_layers_need_no_recursion():
    async def hook(request):
        yield request

    assert await Site("wrap_model_call").run(*[hook] * 2000) == "one"


async def test_a_changed_request_leaves_the_history_alone():
    @wrap_model_call
    async def hook(request):
        yield request.replace(messages=[UserMessage("other")], system_prompt="Be brief.")

    agent = scripted("ok", middleware=[hook])
    assert texts((await agent.run("go")).messages) == ["go", "ok"]
    (sent,) = agent.model.requests
    assert (texts(sent.messages), sent.system_prompt) == (["other"], "Be brief.")


@pytest.mark.parametrize("thread_id", [None, "t"])
async def test_retrying_a_run_goes_on_from_the_failure(thread_id):
    ran = []

    async def pay():
        ran.append(1)

    @wrap_agent
    async def retry(request):
        try:
            yield request
        except KeyError:
            yield request

    agent = scripted(call("pay"), KeyError(), "done", tools=[pay], middleware=[retry])
    result = await agent.run("go", thread_id=thread_id)
    assert (texts(result.messages), ran) == (["go", "", "null", "done"], [1])


async def test_running_again_with_other_input_starts_over():
    @wrap_agent
    async def rephrase(request):
        yield request
        yield request.replace(messages=[UserMessage("again")])
        request.run.update(tries=2)

    agent = scripted("a", "b", middleware=[rephrase])
    result = await agent.run("go", thread_id="t")
    assert texts(result.messages) == texts(await agent.history("t")) == ["again", "b"]
    assert result.state["tries"] == (await agent.state("t"))["tries"] == 2
