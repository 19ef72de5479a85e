"""What every back end does. Locally that is aiolimiter on asyncio, and the bucket on trio.

The clock is real, so these tests check lower bounds, and make what must not be waited for take
far longer than a test may.
"""

import asyncio
import os
import threading

import anyio
import pytest
from aiolimiter import AsyncLimiter

from enfold import Agent, AssistantMessage, BadRequestError, RateLimitError, Usage, tool
from enfold.testing import FunctionModel
from enfold_middleware import RateLimit, RateLimitWaitError, RedisBackend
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
