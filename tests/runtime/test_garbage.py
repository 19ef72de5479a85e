"""A run on generator hooks is freed when it ends, with no help from the garbage collector."""

import asyncio
import gc
import weakref

import anyio
import pytest

from enfold import Agent, AssistantMessage, wrap_model_call
from enfold.testing import FunctionModel
from support.agents import call, echo, on_asyncio, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def runs():
    gc.disable()
    yield []
    gc.enable()


def noting(runs):
    @wrap_model_call
    async def note(request):
        runs.append(weakref.ref(request.run))
        yield request

    return note


async def test_a_finished_run(runs):
    def reply(request):
        return "Done." if request.messages[-1].role == "tool" else call("echo", text="hi")

    await Agent(FunctionModel(reply), tools=[echo], middleware=[noting(runs)]).run("go")
    assert [run() for run in runs] == [None, None]


async def test_a_failed_run(runs):
    agent = Agent(FunctionModel(lambda request: 1 / 0), middleware=[noting(runs)])
    with pytest.raises(ZeroDivisionError):
        await agent.run("go")
    assert [run() for run in runs] == [None]


@on_asyncio
async def test_a_run_that_handled_its_own_timeout(runs, anyio_backend):
    @wrap_model_call
    async def impatient(request):
        try:
            async with asyncio.timeout(0):
                yield request
        except TimeoutError:
            yield AssistantMessage("Late.")

    assert (await scripted(middleware=[noting(runs), impatient]).run("go")).output == "Late."
    await anyio.lowlevel.checkpoint()  # the task's current step holds the exception
    assert [run() for run in runs] == [None]


@on_asyncio
async def test_a_run_whose_task_was_cancelled(runs, anyio_backend):
    model = FunctionModel(lambda request: anyio.sleep_forever())
    task = asyncio.create_task(Agent(model, middleware=[noting(runs)]).run("go"))
    await anyio.wait_all_tasks_blocked()
    task.cancel()
    await asyncio.wait([task])
    del task
    await anyio.lowlevel.checkpoint()
    assert [run() for run in runs] == [None]
