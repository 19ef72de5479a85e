"""The middleware together, with real sockets, on both loops."""

import asyncio
import contextlib
import pickle
import random
import threading

import anyio
import pytest

from enfold import Agent, ModelError, ServerError, TextDelta, Withdrawn, tool
from enfold.models import Anthropic, OpenAIChat
from enfold.testing import SimulatedProvider
from enfold_middleware import (
    Cache,
    CircuitBreaker,
    CircuitOpenError,
    Hedge,
    ModelFallback,
    ModelRetry,
    PromptCaching,
    RateLimit,
    RetryBudget,
    Timeout,
    ToolError,
    ToolRetry,
)
from support.agents import call, echo, results, scripted, streamed, task_ids
from support.http_server import Server
from support.timing import Timed, run_all, until

pytestmark = pytest.mark.anyio


async def test_a_fallback_gets_nothing_of_the_first_providers():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "echo", "input": {"text": "Hi"}}
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    with Server() as server:
        server.answer({"content": [thinking, use], "stop_reason": "tool_use"}, overloaded)
        async with SimulatedProvider(repr) as provider:
            first = Anthropic("claude-sonnet-5-5", base_url=server.url, api_key="none")
            stack = [PromptCaching(), ModelFallback(provider.model())]
            result = await Agent(first, tools=[echo], middleware=stack).run("Hi")
    for private in "SIGNED", "cache_control":
        assert private in str(server.sent) and private not in result.output
    assert "toolu_1" in result.output


async def test_a_dead_server_a_refusal_and_a_spent_quota_lead_to_the_fallback():
    async with SimulatedProvider(faults=["refusal", 402]) as provider:
        async with SimulatedProvider() as stopped:
            dead = stopped.model()
        spares = ModelFallback(provider.model(), provider.model(), provider.model())
        agent = Agent(dead, middleware=[spares, ModelRetry(initial_delay=0)])
        assert (await agent.run("Hi")).output == "Hi"
        assert provider.stats().requests == 3


async def test_a_circuit_belongs_to_a_model_at_an_address():
    breaker = CircuitBreaker(1)
    async with SimulatedProvider(faults=[500]) as down, SimulatedProvider() as up:
        with pytest.raises(ServerError):
            await Agent(down.model(), middleware=[breaker]).run("Hi")
        with pytest.raises(CircuitOpenError):
            await streamed(Agent(down.model(), middleware=[Timeout(idle=9), breaker]).stream("Hi"))
        await Agent(up.model(), middleware=[breaker]).run("Hi")


async def test_a_stream_survives_a_cut_and_a_stall():
    async with SimulatedProvider(faults=["cut", "stall"]) as provider:
        stack = [Timeout(idle=0.5), ModelRetry(9, initial_delay=0)]
        events, _ = await streamed(Agent(provider.model(), middleware=stack).stream("a b c d"))
    shown = ""
    for event in events:
        shown = "" if event == Withdrawn() else shown + getattr(event, "text", "")
    assert shown == "a b c d" and events.count(TextDelta("a")) >= 2


async def test_a_sync_tool_that_overruns_is_not_repeated():
    calls = []

    @tool(idempotent=True)
    def pay() -> str:
        calls.append(threading.Event().wait(0.4))
        return "paid"

    stack = [ToolRetry(initial_delay=0), Timeout(tool=0.2)]
    result = await scripted(call("pay"), "done", tools=[pay], middleware=stack).run("Hi")
    assert (results(result.messages)[0].text, len(calls)) == ("paid", 1)


async def test_with_many_faults_every_run_has_an_answer_or_a_typed_error():
    faults = {429: 0.05, 500: 0.1, 503: 0.05, "cut": 0.05, "stall": 0.05}
    async with SimulatedProvider(faults=faults) as provider:
        stack = [ModelRetry(1, initial_delay=0), Timeout(model=0.5), RateLimit(max_concurrent=20)]
        async with Agent(provider.model(), tools=[echo], middleware=stack) as agent:
            outcomes = await run_all(agent, 60)
    assert all(isinstance(one, ModelError) or one == str(n) for n, one in enumerate(outcomes))
    assert {isinstance(one, str) for one in outcomes} == {True, False}


async def test_cancelled_runs_leak_no_permit_socket_or_task(anyio_backend_name):
    chance = random.Random(1)

    async def run_for(seconds):
        run = agent.run(str(chance.randrange(60)))
        with contextlib.suppress(ModelError, TimeoutError):
            if anyio_backend_name == "asyncio" and chance.random() < 0.5:
                await asyncio.wait_for(run, seconds)
            else:
                with anyio.fail_after(seconds):
                    await run
            ended.append(seconds)

    ended, tasks = [], task_ids()
    limit = RateLimit(requests_per_minute=60_000, tokens_per_minute=1e7, max_concurrent=10)
    provider = SimulatedProvider(latency=(0, 0.05), faults={500: 0.2, 429: 0.02, "stall": 0.2})
    async with provider:
        hedge = Hedge(0.02, model=provider.model("other"))  # the same one would share the flight
        stack = [ModelRetry(initial_delay=0.01), hedge, Cache(), limit]
        agent = Agent(provider.model(), tools=[echo], middleware=stack)
        await provider.model().with_middleware(Timeout(model=1), ModelRetry()).ask("Warm up")
        async with agent:
            async with anyio.create_task_group() as group:
                for _ in range(200):
                    group.start_soon(run_for, chance.uniform(0, 0.6))
            await until(lambda: not provider.stats().in_flight)
            probe = Timed((0.5, "ok"))
            with anyio.fail_after(30):
                await run_all(Agent(probe, middleware=[limit]), 10)
        await until(lambda: not provider.stats().connections)
    assert len(ended) < 200 and probe.peak == 10 and task_ids() <= tasks


async def test_all_can_be_pickled_after_use():
    stack = [
        ModelFallback(OpenAIChat("m", base_url="http://127.0.0.1"), fallback_on=KeyError),
        ModelRetry(0, retry_on=ServerError, budget=RetryBudget()),
        ToolError(OSError),
        ToolRetry(),
        Hedge(9),
        Timeout(model=9),
        CircuitBreaker(1),
        RateLimit(requests_per_minute=1),
    ]
    model = Timed(ServerError, "ok")
    with pytest.raises(ServerError):
        await Agent(model, middleware=stack).run("Hi")
    assert (await Agent(model, middleware=pickle.loads(pickle.dumps(stack))).run("Hi")).output
