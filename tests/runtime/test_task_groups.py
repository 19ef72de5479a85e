"""Tools and hooks that start tasks of their own, and exceptions that look like signals."""

import asyncio

import anyio
import pytest

from enfold import (
    Agent,
    Run,
    RunResult,
    ToolMessage,
    after_model,
    before_model,
    task_group,
    wrap_agent,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from support.agents import call, echo, on_asyncio, results, scripted, streamed, texts

pytestmark = pytest.mark.anyio


async def fail():
    await anyio.lowlevel.checkpoint()
    raise ValueError("failed")


async def handle_a_failure():
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except* ValueError:
        pass


async def stray():
    task = asyncio.ensure_future(asyncio.sleep(1))
    task.cancel()
    await task


@on_asyncio
async def test_a_failure_handled_in_an_asyncio_task_group_is_no_cancellation():
    @before_model
    async def hook(state, run):
        await handle_a_failure()

    agent = scripted(call("handle_a_failure"), "done", tools=[handle_a_failure], middleware=[hook])
    assert (await asyncio.create_task(agent.run("go"))).output == "done"


@on_asyncio
async def test_a_swallowed_cancellation_is_still_noticed_after_such_a_group():
    async def swallow():
        await handle_a_failure()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(1)

    task = asyncio.create_task(scripted(call("swallow"), "done", tools=[swallow]).run("go"))
    await asyncio.wait([task])
    assert task.cancelled()


@on_asyncio
async def test_a_stray_cancellation_in_one_stream_leaves_the_agent_open():
    async with scripted(call("stray"), "fine", tools=[stray]) as agent:
        with pytest.raises(asyncio.CancelledError):
            await streamed(agent.stream("go"))
        assert (await streamed(agent.stream("go")))[1].output == "fine"


@on_asyncio
@pytest.mark.parametrize("cap", [1, 16])
async def test_a_stray_cancellation_among_parallel_tools_is_not_lost(cap):
    calls = [call("stray"), call("echo", "2", text="a"), call("echo", "3", text="b")]
    with pytest.raises(asyncio.CancelledError):
        await scripted(calls, "done", tools=[stray, echo], max_parallel_tools=cap).run("go")


async def test_an_error_that_meets_a_cancellation_is_an_ordinary_exception():
    async def fail_when_cancelled():
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            raise ValueError("failed")

    with anyio.CancelScope() as scope, pytest.raises(ValueError, match="failed"):
        async with task_group() as group:
            group.start_soon(fail_when_cancelled)
            await anyio.sleep_forever()


async def test_a_deadline_that_a_tool_swallows_is_still_a_timeout():
    async def swallow():
        with pytest.raises(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()

    with pytest.raises(TimeoutError), anyio.fail_after(0.01):
        await scripted(call("swallow"), "done", tools=[swallow]).run("go")


async def test_no_tool_starts_after_a_hook_swallowed_a_cancellation():
    ran = []

    async def pay():
        ran.append(True)

    @after_model
    async def swallow(state, run):
        scope.cancel()
        with pytest.raises(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await scripted(call("pay"), "done", tools=[pay], middleware=[swallow]).run("go")
    assert (scope.cancelled_caught, ran) == (True, [])


async def test_a_hook_in_handler_form_catches_an_error_from_a_task_group():
    async def grouped(request):
        async with anyio.create_task_group() as group:
            group.start_soon(fail)

    @wrap_model_call
    async def catch(request, handler):
        with pytest.raises(ValueError, match="failed"):
            await handler(request)
        return await handler(request.replace(model=FunctionModel(lambda request: "caught")))

    assert (await Agent(FunctionModel(grouped), middleware=[catch]).run("go")).output == "caught"


async def test_a_pause_gets_out_of_a_task_group():
    async def ask(run: Run):
        async with anyio.create_task_group():
            return run.interrupt("question")

    @before_model
    async def hook(state, run):
        if run.step == 1:
            await ask(run)

    agent = scripted(call("ask"), "done", tools=[ask], middleware=[hook])
    result = await agent.run("go", thread_id="t")
    for _ in range(2):
        result = await agent.resume("t", {result.interrupts[0].id: "yes"})
    assert texts(results(result.messages)) == ["yes"]


async def test_the_pauses_of_concurrent_handlers_are_one():
    @wrap_tool_call
    async def twice(request, handler):
        async with anyio.create_task_group() as group:
            group.start_soon(handler, request)
            group.start_soon(handler, request)
        return ToolMessage("ran")

    @wrap_tool_call
    async def ask(request):
        request.run.interrupt("question", key="same")
        yield request

    agent = scripted(call("echo", text="a"), tools=[echo], middleware=[twice, ask])
    assert len((await agent.run("go", thread_id="t")).interrupts) == 1


async def test_stop_async_iteration_does_not_pass_for_the_end_of_a_stream():
    async def exhausted():
        raise StopAsyncIteration

    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        await streamed(scripted(call("exhausted"), tools=[exhausted]).stream("go"))


@on_asyncio
async def test_deadlines_handled_in_code_that_has_no_module():
    source = """
async def wait_twice():
    for _ in range(2):
        try:
            async with asyncio.timeout(0):
                await asyncio.sleep(1)
        except TimeoutError:
            pass
"""
    namespace = {"asyncio": asyncio}
    exec(source, namespace)
    agent = scripted(call("wait_twice"), "done", tools=[namespace["wait_twice"]])
    assert (await agent.run("go")).output == "done"


def refreshing(group, go, fresh, stale):
    """A hook that answers at once, and calls its handler in the background when told to."""

    async def hook(request, handler):
        async def refresh():
            await go.wait()
            fresh.append(await handler(request))

        group.start_soon(refresh)
        return stale

    return hook


async def test_the_loop_may_be_called_after_its_run_has_ended():
    go, fresh = anyio.Event(), []
    async with task_group() as group:
        hook = wrap_agent(refreshing(group, go, fresh, RunResult("stale")))
        assert (await scripted("fresh", middleware=[hook]).run("go")).output == "stale"
        go.set()
    assert fresh[0].output == "fresh"


@pytest.mark.parametrize("thread_id", [None, "t"])
@pytest.mark.parametrize("midway", [False, True])
async def test_a_tool_called_after_its_round_leaves_no_record(thread_id, midway):
    go, fresh = anyio.Event(), []

    @after_model
    async def wait_for_it(state, run):
        if midway and run.step == 2:
            go.set()
            await anyio.wait_all_tasks_blocked()

    async with task_group() as group:
        hook = wrap_tool_call(refreshing(group, go, fresh, ToolMessage("stale")))
        script = call("echo", text="a"), call("echo", text="b"), "done"
        agent = scripted(*script, tools=[echo], middleware=[hook, wait_for_it])
        result = await agent.run("go", thread_id=thread_id)
        go.set()
    assert texts(results(result.messages)) == ["stale", "stale"]
    assert sorted(texts(fresh)) == ["a", "b"]
