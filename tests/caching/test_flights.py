import asyncio
import random
from contextlib import nullcontext

import anyio
import pytest

from enfold import Agent, ServerError, current_run, tool, with_middleware, wrap_model_call
from enfold.testing import FunctionModel
from enfold_middleware import Budget, Cache, ModelCallLimit
from support.agents import call, on_asyncio, results, scripted, streamed, task_ids

pytestmark = pytest.mark.anyio


class Gate:
    """Work that starts, and then waits to be let through."""

    def __init__(self, outcome="answer"):
        self.outcome, self.open = outcome, anyio.Event()
        self.started = self.running = 0

    async def __call__(self, request=None):
        self.started += 1
        self.running += 1
        try:
            await self.open.wait()
        finally:
            self.running -= 1
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Caller:
    def __init__(self, group, work):
        self.scope, self.left, self.outcome = anyio.CancelScope(), False, None
        group.start_soon(self._call, work)

    async def _call(self, work):
        with self.scope:
            try:
                self.outcome = await work()
            except ServerError as error:
                self.outcome = error
        self.left = True


async def start(group, work):
    caller = Caller(group, work)
    await anyio.wait_all_tasks_blocked()
    return caller


async def cancel(caller):
    caller.scope.cancel()
    await anyio.wait_all_tasks_blocked()


def asking(agent, **options):
    async def ask():
        return (await agent.run("go", **options)).output

    return ask


@pytest.mark.parametrize("outcome", ["answer", ServerError("down")])
async def test_identical_calls_share_one_request_and_its_outcome(outcome):
    gate = Gate(outcome)
    ask = asking(Agent(FunctionModel(gate), middleware=[Cache()]))
    async with anyio.create_task_group() as group:
        callers = [Caller(group, ask) for _ in range(20)]
        await anyio.wait_all_tasks_blocked()
        gate.open.set()
    assert ([caller.outcome for caller in callers], gate.started) == ([outcome] * 20, 1)
    gate.outcome = "answer"
    assert await ask() == "answer"


async def test_calls_share_one_request_through_a_file(tmp_path):
    gate = Gate()
    gate.open.set()
    agent = Agent(FunctionModel(gate), middleware=[Cache(tmp_path / "c.db")])
    async with agent, anyio.create_task_group() as group:
        callers = [Caller(group, asking(agent)) for _ in range(20)]
    assert ({caller.outcome for caller in callers}, gate.started) == ({"answer"}, 1)


@pytest.mark.parametrize("is_open", [True, False])
async def test_the_request_survives_its_first_caller(is_open):
    gate = Gate()
    agent = Agent(FunctionModel(gate), middleware=[Cache()])
    async with agent if is_open else nullcontext(), anyio.create_task_group() as group:
        first, second = [await start(group, asking(agent)) for _ in range(2)]
        await cancel(first)
        assert first.left is is_open  # otherwise the request is using its connections
        gate.open.set()
    assert (first.outcome, second.outcome, gate.started) == (None, "answer", 1)


@on_asyncio
@pytest.mark.parametrize("is_open", [True, False])
async def test_the_request_survives_a_native_cancellation(is_open):
    gate = Gate()
    agent = Agent(FunctionModel(gate), middleware=[Cache()])
    async with agent if is_open else nullcontext(), anyio.create_task_group() as group:
        first = asyncio.create_task(agent.run("go"))
        await anyio.wait_all_tasks_blocked()
        second = await start(group, asking(agent))
        first.cancel()
        await anyio.wait_all_tasks_blocked()
        gate.open.set()
        await asyncio.wait([first])
    assert (first.cancelled(), second.outcome, gate.started) == (True, "answer", 1)


async def test_a_function_call_survives_its_first_caller():
    gate = Gate()

    @with_middleware(Cache())
    async def fetch() -> str:
        return await gate()

    async with anyio.create_task_group() as group:
        first, second = [await start(group, fetch) for _ in range(2)]
        await cancel(first)
        gate.open.set()
    assert (first.outcome, second.outcome, gate.started) == (None, "answer", 1)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_request_ends_with_its_last_caller(order):
    gate = Gate()
    agent = Agent(FunctionModel(gate), middleware=[Cache()])
    async with agent, anyio.create_task_group() as group:
        one, other = [await start(group, asking(agent)) for _ in range(2)][::order]
        await cancel(one)
        assert gate.running == 1
        await cancel(other)
        assert (gate.running, other.left) == (0, True)


async def test_a_request_whose_first_caller_gave_up_takes_nobody_new():
    gate = Gate()
    agent = Agent(FunctionModel(gate), middleware=[Cache()])
    async with agent, anyio.create_task_group() as group:
        first, _ = [await start(group, asking(agent)) for _ in range(2)]
        await cancel(first)
        await start(group, asking(agent))
        assert gate.started == 2
        gate.open.set()


async def test_another_caller_takes_over_from_a_stream_that_left():
    gate = Gate()
    agent = Agent(FunctionModel(gate), middleware=[Cache()])
    async with anyio.create_task_group() as group:
        first = await start(group, lambda: streamed(agent.stream("go")))
        others = [await start(group, asking(agent)) for _ in range(3)]
        await cancel(first)
        assert first.left
        gate.open.set()
    assert ({caller.outcome for caller in others}, gate.started) == ({"answer"}, 2)


async def test_a_hedge_is_a_new_request_and_answers_those_who_wait():
    stalled, hedge_now = Gate(), anyio.Event()

    @wrap_model_call
    async def hedge(request, handler):
        async with anyio.create_task_group() as group:
            group.start_soon(handler, request)
            await hedge_now.wait()
            reply = await handler(request)
            group.cancel_scope.cancel()
        return reply

    model = FunctionModel(lambda request: "fast" if stalled.started else stalled())
    agent = Agent(model, middleware=[Cache()])
    async with anyio.create_task_group() as group:
        callers = [await start(group, asking(agent, middleware=m)) for m in ([hedge], [])]
        hedge_now.set()
    assert ([caller.outcome for caller in callers], stalled.running) == (["fast", "fast"], 0)


async def test_a_pause_belongs_to_the_run_that_asked():
    @tool
    async def confirm() -> str:
        return current_run().interrupt("Sure?")

    agent = scripted(call("confirm"), "done", tools=[confirm], middleware=[Cache(tools="*")])
    (question,) = (await agent.run("go", thread_id="t")).interrupts
    assert results((await agent.resume("t", {question.id: "yes"})).messages)[0].text == "yes"


@pytest.mark.parametrize("is_open", [True, False])
async def test_cancelling_at_random_moments_leaves_nothing_behind(is_open):
    rng, cache, wrong = random.Random(4), Cache(max_entries=2), []

    async def turns(count):
        for _ in range(count):
            await anyio.lowlevel.checkpoint()

    async def model(request):
        await turns(rng.randrange(12))
        if rng.random() < 0.2:
            raise ServerError
        return request.messages[0].text

    middleware = [Budget(tokens=1000), cache, ModelCallLimit(run_limit=3)]
    agent = Agent(FunctionModel(model), middleware=middleware)

    async def one(prompt):
        async def work():
            result = await agent.run(prompt)
            wrong.extend([result] * (result.output != prompt))

        await turns(rng.randrange(100))
        async with anyio.create_task_group() as group:
            caller = Caller(group, work)
            await turns(rng.randrange(25))
            caller.scope.cancel()

    async with agent if is_open else nullcontext():
        before = task_ids()
        async with anyio.create_task_group() as group:
            for _ in range(300):
                group.start_soon(one, str(rng.randrange(20)))
        await anyio.wait_all_tasks_blocked()
        assert (task_ids() - before, cache._in_flight, wrong) == (set(), {}, [])
