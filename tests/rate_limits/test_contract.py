"""What every back end does. Locally that is aiolimiter on asyncio, and the bucket on trio.

The clock is real, so these tests check lower bounds, and make what must not be waited for take
far longer than a test may.
"""

import asyncio
import os
import pickle
import threading

import anyio
import pytest
from aiolimiter import AsyncLimiter

from enfold import (
    Agent,
    AssistantMessage,
    BadRequestError,
    RateLimitError,
    RejectedError,
    Usage,
    tool,
)
from enfold.testing import FunctionModel
from enfold_middleware import ModelFallback, RateLimit, RateLimitWaitError, RedisBackend
from support.agents import call, on_asyncio
from support.timing import Timed, run_all, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["local", "redis"])
def limit(request):
    if request.param == "local":
        return RateLimit
    url = request.getfixturevalue("redis").url
    backend = RedisBackend(url, name=os.urandom(4).hex(), on_outage="error", timeout=30)
    return lambda **options: RateLimit(backend=backend, **options)


def prompt(tokens):
    return "x" * 4 * tokens


def thrifty(*script):
    model = Timed(*script)
    model.settings = {"max_tokens": 1}
    return model


async def must_wait(agent, text="Hi", **options):
    with anyio.move_on_after(0.1) as scope:
        await agent.run(text, **options)
    assert scope.cancelled_caught


async def test_requests_are_paced(limit):
    model, start = Timed(), anyio.current_time()
    async with Agent(model, middleware=[limit(requests_per_minute=3000, burst=2)]) as agent:
        assert await run_all(agent, 10, gap=0) == ["ok"] * 10
    assert all(at - start >= (n - 1) * 0.02 - 0.002 for n, at in enumerate(model.starts))


async def test_the_burst_is_given_at_once_for_each_key(limit):
    one = limit(requests_per_minute=0.1, burst=3, key=lambda request: request.run.context)
    async with Agent(Timed(), middleware=[one]) as agent:
        for tenant in "a", ("a", 1):
            assert await run_all(agent, 3, context=tenant) == ["ok"] * 3
            await must_wait(agent, context=tenant)


async def test_the_cap_holds_and_is_reached(limit):
    async def answer(request):
        inside.append(request)
        await release.wait()
        return "ok"

    inside, release = [], anyio.Event()
    agent = Agent(FunctionModel(answer), middleware=[limit(max_concurrent=3)])
    async with agent, anyio.create_task_group() as group:
        group.start_soon(run_all, agent, 8)
        await until(lambda: len(inside) >= 3)
        await anyio.sleep(0.05)
        assert len(inside) == 3
        release.set()
    assert len(inside) == 8


async def test_a_large_request_is_not_overtaken(limit):
    model = thrifty()
    prompts = [prompt(900), prompt(900), "a", "b", prompt(100), "c"]
    agent = Agent(model, middleware=[limit(tokens_per_minute=300_000, token_burst=1000)])
    async with agent, anyio.create_task_group() as group:
        for text in prompts:
            group.start_soon(agent.run, text)
            await anyio.wait_all_tasks_blocked()
    assert model.prompts == prompts


async def test_tokens_are_settled_against_real_use(limit):
    model = thrifty(*[AssistantMessage(usage=Usage(n)) for n in (10, 10, 5000)])
    async with Agent(model, middleware=[limit(tokens_per_minute=1, token_burst=1000)]) as agent:
        for tokens in 900, 900, 1:
            await agent.run(prompt(tokens))
        await must_wait(agent)


async def test_a_cancelled_waiter_takes_nothing(limit):
    one = limit(
        requests_per_minute=0.1, burst=2, tokens_per_minute=1, token_burst=1000, max_concurrent=1
    )
    async with Agent(thrifty(), middleware=[one]) as agent:
        await agent.run(prompt(500))
        await must_wait(agent, prompt(900))
        await agent.run(prompt(450))


async def test_a_request_larger_than_the_bucket(limit):
    with pytest.raises(BadRequestError, match=r"about 2005 tokens.*raise tokens_per_minute"):
        await Agent(thrifty(), middleware=[limit(tokens_per_minute=1000)]).run(prompt(2000))


async def test_a_429_holds_the_others_back(limit):
    model = Timed(RateLimitError(retry_after=0.1), "ok")
    async with Agent(model, middleware=[limit(max_concurrent=1)]) as agent:
        await run_all(agent, 2)
    assert model.starts[1] - model.starts[0] >= 0.098


async def test_max_wait_and_a_cancelled_holder(limit):
    model = Timed((999, "late"), "ok")
    agent = Agent(model, middleware=[limit(max_concurrent=1, max_wait=1)])
    async with anyio.create_task_group() as group:  # no open agent: each run has its own socket
        group.start_soon(agent.run, "Hi")
        await until(lambda: model.starts)
        with pytest.raises(RateLimitWaitError):
            await agent.run("Hi")
        group.cancel_scope.cancel()
    assert (await agent.run("Hi")).output == "ok"


async def test_nested_model_calls_take_turns_on_their_parents_slot(limit):
    inner = Timed((0.005, "ok"))

    async def outer(request):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(inner.ask, "Hm")
        return "ok"

    async with Agent(FunctionModel(outer), middleware=[limit(max_concurrent=2)]) as agent:
        assert await run_all(agent, 4) == ["ok"] * 4
    assert len(inner.starts) == 12 and inner.peak <= 2


async def test_subagents_under_a_cap_on_tools(limit):
    @tool
    async def delegate(depth: int) -> str:
        return (await agent.run(str(depth - 1))).output if depth else "bottom"

    def model(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("delegate", depth=int(last.text))

    stack = [limit(max_concurrent=1, tools="*"), RateLimit(max_concurrent=1)]
    async with Agent(FunctionModel(model), tools=[delegate], middleware=stack) as agent:
        assert await run_all(agent, ["2"] * 3) == ["bottom"] * 3


def calling(*names):
    """A model that calls these tools at once, and then answers."""

    def model(request):
        if request.messages[-1].role == "tool":
            assert not any(message.is_error for message in request.messages[-len(names) :])
            return "ok"
        return [call(name, str(n), task="go") for n, name in enumerate(names)]

    return FunctionModel(model)


class Search:
    """A tool that counts its calls, and how many overlap."""

    def __init__(self):
        self.calls = self.in_flight = self.peak = 0
        self.tool = tool(self.search)

    async def search(self, task: str) -> str:
        self.calls, self.in_flight = self.calls + 1, self.in_flight + 1
        self.peak = max(self.peak, self.in_flight)
        await anyio.sleep(0.01)
        self.in_flight -= 1
        return "found"


@pytest.mark.parametrize("listed_again", [False, True])
async def test_a_subagents_requests_count_once(limit, listed_again):
    one = limit(requests_per_minute=0.1, burst=4, max_concurrent=1, max_wait=1)
    child = Agent(Timed(), name="child", middleware=[one] * listed_again)
    parent = Agent(calling("child", "child"), tools=[child.as_tool()], middleware=[one])
    assert (await parent.run("Hi")).output == "ok"
    await must_wait(parent.replace(model=Timed()))


@pytest.mark.parametrize("thread", [False, True])
async def test_subagents_inherit_a_cap_on_tools_at_any_depth(limit, thread):
    search = Search()
    agent = Agent(calling("search", "search"), name="child", tools=[search.tool])
    for _ in range(2):
        agent = Agent(calling("child", "child"), name="child", tools=[agent.as_tool()])
    async with agent.replace(middleware=[limit(max_concurrent=2, tools="*")]) as agent:
        with anyio.fail_after(30):
            options = {"thread_id": "t"} if thread else {}
            assert await run_all(agent, 2, **options) == ["ok"] * 2
    assert search.calls == 16 and search.peak <= 2


@pytest.mark.parametrize("narrow", ["by name", "by key"])
async def test_two_caps_do_not_wait_for_each_other(limit, narrow):
    """The parent's search holds the first slot and needs the second, which the subagent has."""
    search = Search()
    child = Agent(calling("search"), name="child", tools=[search.tool])
    by_key = {"tools": "*", "key": lambda request: request.tool_call.name}
    first = RateLimit(max_concurrent=1, **(by_key if narrow == "by key" else {"tools": "search"}))
    agent = Agent(
        calling("child", "search", "child", "search"),
        tools=[child.as_tool(), search.tool],
        middleware=[first, limit(max_concurrent=1, tools="*")],
    )
    with anyio.fail_after(30):
        async with agent:
            assert await run_all(agent, 3) == ["ok"] * 3
    assert (search.calls, search.peak) == (12, 1)


async def test_two_keys_do_not_wait_for_each_other(limit):
    def via(name, inner):
        leaf = tool(Search().search, name=inner)
        return Agent(calling(inner), name=name, tools=[leaf]).as_tool()

    one = limit(max_concurrent=1, tools="*", key=lambda request: request.tool_call.name)
    agent = Agent(calling("a", "b"), tools=[via("a", "b"), via("b", "a")], middleware=[one])
    with anyio.fail_after(30):
        assert (await agent.run("Hi")).output == "ok"


async def test_a_subagent_on_a_loop_of_its_own_is_counted(limit):
    def delegate(task: str) -> str:
        return child.run_sync(task).output

    model = Timed((0.02, call("search", task="go")), (0.02, "ok"))
    child = Agent(model, tools=[Search().tool])
    stack = [limit(max_concurrent=1), RateLimit(max_concurrent=3, tools="*")]
    agent = Agent(calling(*["delegate"] * 3), tools=[tool(delegate)], middleware=stack)
    assert (await agent.run("Hi")).output == "ok"
    assert (len(model.starts), model.peak) == (4, 1)


async def test_only_a_tenants_own_limit_is_a_rejection(limit):
    async def refused(**options):
        agent = Agent(Timed(), middleware=[limit(requests_per_minute=1, max_wait=0.3, **options)])
        await agent.run("Hi")
        with pytest.raises(RateLimitWaitError) as caught:
            await agent.run("Hi")
        assert 50 < caught.value.retry_after < 60 and caught.value.retryable
        return pickle.loads(pickle.dumps(caught.value))

    own = await refused(key=lambda request: "acme")
    assert isinstance(own, RejectedError) and own.status == 429
    assert "acme" not in f"{own} {own.reason}"
    assert not isinstance(await refused(), RejectedError)


async def test_a_providers_429_is_not_the_tenants_doing(limit):
    one = limit(max_concurrent=1, max_wait=5, key=lambda request: "acme")
    agent = Agent(Timed(RateLimitError(retry_after=99)), middleware=[one])
    _, held = await run_all(agent, 2)
    assert type(held) is RateLimitWaitError


async def test_a_fallback_acts_on_a_tenants_limit(limit):
    one = limit(requests_per_minute=1, max_wait=0.3, key=lambda request: "acme")
    agent = Agent(Timed().with_middleware(one), middleware=[ModelFallback(Timed("other"))])
    assert [(await agent.run("Hi")).output for _ in range(2)] == ["ok", "other"]


@on_asyncio
async def test_on_asyncio_aiolimiter_does_the_pacing(monkeypatch):
    async def acquire(limiter):
        seen.append((limiter.max_rate, limiter.time_period))

    seen = []
    monkeypatch.setattr(AsyncLimiter, "acquire", acquire)
    await Agent(Timed(), middleware=[RateLimit(requests_per_minute=2400)]).run("Hi")
    assert seen == [(10, 0.25)]


async def test_a_limiter_of_ones_own(anyio_backend_name):
    limiter = AsyncLimiter(2, 9999)
    agent = Agent(Timed(), middleware=[RateLimit(limiter=limiter)])
    if anyio_backend_name == "trio":
        with pytest.raises(RuntimeError, match="asyncio only"):
            await agent.run("Hi")
    else:
        await limiter.acquire()
        await agent.run("Hi")
        await must_wait(agent)


def test_a_limit_outlasts_its_event_loop():
    agent = Agent(Timed(), middleware=[RateLimit(requests_per_minute=0.1, burst=3)])
    for backend in "asyncio", "asyncio", "trio":
        anyio.run(agent.run, "Hi", backend=backend)
    for backend in "asyncio", "trio":
        anyio.run(must_wait, agent, backend=backend)


def test_two_loops_at_once_are_refused():
    entered, release = threading.Event(), threading.Event()

    def answer(request):
        entered.set()
        release.wait(30)
        return "ok"

    agent = Agent(FunctionModel(answer), middleware=[RateLimit(max_concurrent=1)])
    thread = threading.Thread(target=asyncio.run, args=(agent.run("Hi"),))
    thread.start()
    entered.wait(30)
    try:
        with pytest.raises(RuntimeError, match="another thread"):
            asyncio.run(agent.run("Hi"))
    finally:
        release.set()
        thread.join()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests_per_minute": 0}, "above zero"),
        ({"tokens_per_minute": float("inf")}, "finite"),
        ({"max_concurrent": 1.5}, "whole number"),
        ({"burst": 5}, "needs requests_per_minute"),
        ({"requests_per_minute": 5, "burst": 0.5}, "1 or more"),
        ({"tokens_per_minute": 5, "tools": "*"}, "no tokens"),
        ({"limiter": AsyncLimiter(1), "key": str}, "cannot go with"),
        ({"key": "tenant"}, "plain function"),
        ({"backend": "redis://localhost"}, "RedisBackend"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RateLimit(**options)
