"""A cancelled run ends cancelled, and leaves nothing behind."""

import asyncio
import itertools
import random
import threading
import types
from contextlib import suppress

import anyio
import pytest
from anyio.lowlevel import checkpoint

from enfold import (
    Agent,
    AssistantMessage,
    Middleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from support.agents import assert_valid, call, echo, results, scripted, streamed, task_ids

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[("asyncio", "scope"), ("asyncio", "native"), ("trio", "scope")], ids=str)
def way(request):
    return request.param


@pytest.fixture
def anyio_backend(way, asyncio_backend):
    return "trio" if way[0] == "trio" else asyncio_backend


async def cancelling(way, body):
    """Await `body(cancel)`, and return whether it ended cancelled."""
    if way[1] == "scope":
        with anyio.CancelScope() as scope:
            await body(scope.cancel)
        return scope.cancelled_caught
    go = asyncio.Event()

    async def main():
        await go.wait()
        await body(task.cancel)

    task = asyncio.ensure_future(main())
    go.set()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()


@types.coroutine
def stepping(coroutine, at_each_wait):
    """Await a coroutine, and call `at_each_wait` whenever it is about to wait."""
    resume, value = coroutine.send, None
    while True:
        try:
            waiting_on = resume(value)
        except StopIteration as stop:
            return stop.value
        at_each_wait()
        try:
            resume, value = coroutine.send, (yield waiting_on)
        except BaseException as error:
            resume, value = coroutine.throw, error


class Busy(Middleware):
    """Waits in every hook, and counts those that have started and not finished."""

    def __init__(self, rng, tick):
        self.open, self._tick, self._waits = 0, tick, rng.randint(0, 2)
        kinds = ["wrap_agent", "wrap_model_call", "wrap_tool_call", "wrap_model_attempt"]
        for kind in rng.sample(kinds, 3):
            setattr(self, kind, rng.choice([self._flow, self._flow, self._handler, self._grouped]))
        self._streams = rng.random() < 0.5

    def uses(self, hook):
        return hook != "transform_stream" or self._streams

    async def _wait(self):
        for _ in range(self._waits):
            self._tick()
            await checkpoint()

    async def after_model(self, state, run):
        await self._wait()

    async def _flow(self, request):
        self.open += 1
        try:
            await self._wait()
            yield request
            await self._wait()
        finally:
            self.open -= 1

    async def _grouped(self, request):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            yield request
            group.cancel_scope.cancel()

    async def _handler(self, request, handler):
        await self._wait()
        return await handler(request)

    async def transform_stream(self, deltas, run):
        self.open += 1
        try:
            async for delta in deltas:
                await self._wait()
                yield delta
        finally:
            self.open -= 1

    async def lifespan(self):
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1


@pytest.mark.parametrize("mode", ["run", "stream", "open stream"])
@pytest.mark.parametrize("seed", range(3))
async def test_cancelling_at_each_await_point(way, mode, seed):
    for point in itertools.count():
        if not await cancel_at(point, way, mode, seed):
            break
    assert point > 5


async def cancel_at(point, way, mode, seed):
    rng, ticks, ran, cancels = random.Random(seed), itertools.count(), [], []
    late = False

    def tick():
        nonlocal late
        if next(ticks) == point:
            late = late or any(m.text == "all done" for m in seen)
            cancels.pop()()

    async def model(request):
        assert_valid(request.messages)
        if results(request.messages):
            seen.append(AssistantMessage("all done"))
            return "all done"
        return [call("slow", "1", n=1), call("slow", "2", n=2), call("blocking", "3")]

    async def slow(n: int):
        ran.append(n)
        tick()
        await checkpoint()

    def blocking():
        ran.append(3)

    seen = []
    layers = [Busy(rng, tick) for _ in range(2)]
    agent = Agent(FunctionModel(model), tools=[slow, blocking], middleware=layers)

    async def main():
        if mode == "run":
            await agent.run("go", thread_id="t")
        elif mode == "stream":
            await streamed(agent.stream("go", thread_id="t"))
        else:
            async with agent:
                await streamed(agent.stream("go", thread_id="t"))

    async def body(cancel):
        cancels.append(cancel)
        await stepping(main(), tick)

    before = task_ids()
    cancelled = await cancelling(way, body)
    fired, ticks = not cancels, itertools.repeat(-1)
    assert cancelled == fired or (late and way[1] == "scope")  # the run may have finished first
    assert task_ids() <= before
    assert [layer.open for layer in layers] == [0, 0]
    assert_valid(await agent.history("t"))
    if await agent.history("t"):
        assert (await agent.resume("t")).output == "all done"
    assert len(ran) == len(set(ran))
    return fired


async def swallow_and_answer(request):
    try:
        yield request
    except BaseException:
        yield AssistantMessage("pretend")


async def swallow_and_retry(request):
    while True:
        try:
            yield request
            return
        except GeneratorExit:
            raise
        except BaseException:
            continue


async def swallow_and_end(request):
    with suppress(BaseException):
        yield request


async def swallow_and_raise(request):
    try:
        yield request
    except BaseException as error:
        raise KeyError from error


async def swallow_in_handler(request, handler):
    for _ in range(3):
        with suppress(BaseException):
            return await handler(request)
    return AssistantMessage("pretend")


@pytest.mark.parametrize(
    "hook",
    [swallow_and_answer, swallow_and_retry, swallow_and_end, swallow_and_raise, swallow_in_handler],
)
async def test_no_hook_can_swallow_a_cancellation(way, hook):
    attempts = []

    async def body(cancel):
        async def model(request):
            attempts.append(1)
            cancel()
            await anyio.sleep_forever()

        await Agent(FunctionModel(model), middleware=[wrap_model_call(hook)]).run("go")

    assert await cancelling(way, body)
    assert attempts == [1]


async def test_nor_can_a_node_hook(way):
    async def body(cancel):
        @before_model
        async def hook(state, run):
            cancel()
            with suppress(BaseException):
                await anyio.sleep_forever()
            return {"jump_to": "end"}

        await scripted(middleware=[hook]).run("go")

    assert await cancelling(way, body)


async def test_a_model_that_never_waits_can_be_cancelled(way):
    async def body(cancel):
        @wrap_model_call
        async def forever(request):
            cancel()
            while True:
                yield request

        await Agent(FunctionModel(lambda request: "hi"), middleware=[forever]).run("go")

    assert await cancelling(way, body)


async def test_a_sync_tool_finishes_and_its_result_is_kept(way):
    ran = []
    agent = None

    async def body(cancel):
        nonlocal agent

        def pay():
            anyio.from_thread.run_sync(cancel)
            threading.Event().wait(0.05)
            ran.append(1)
            return "paid"

        agent = scripted(call("pay"), "done", tools=[pay])
        await agent.run("go", thread_id="t")

    assert await cancelling(way, body)
    assert ran == [1]
    assert results((await agent.resume("t")).messages)[0].text == "paid"
    assert ran == [1]


async def test_a_timeout_and_a_retry_do_not_repeat_a_sync_tool(way):
    ran = []

    def pay():
        ran.append(1)
        threading.Event().wait(0.2)
        return "paid"

    @wrap_tool_call
    async def impatient(request):
        for _ in range(3):
            with suppress(TimeoutError):
                if way[1] == "native":
                    async with asyncio.timeout(0.1):
                        yield request
                else:
                    with anyio.fail_after(0.1):
                        yield request
                return

    result = await scripted(call("pay"), "done", tools=[pay], middleware=[impatient]).run("go")
    assert (results(result.messages)[0].text, ran) == ("paid", [1])


@pytest.mark.parametrize("delay", range(4))
async def test_a_hooks_own_timeout_does_not_cancel_the_tool_that_it_waits_for(way, delay):
    @wrap_tool_call
    async def heartbeat(request, handler):
        got, done = [], anyio.Event()

        async def work():
            for _ in range(delay):
                await checkpoint()
            try:
                got.append(await handler(request))
            finally:
                done.set()

        async with anyio.create_task_group() as group:
            group.start_soon(work)
            while not done.is_set():
                with anyio.move_on_after(1e-9):
                    await done.wait()
        return got[0]

    agent = scripted(call("echo", text="ran"), "done", tools=[echo], middleware=[heartbeat])
    assert results((await agent.run("go", thread_id="t")).messages)[0].text == "ran"
