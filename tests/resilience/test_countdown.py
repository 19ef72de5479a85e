"""A wait in a queue is not part of a call's time. Threads need the real clock."""

import anyio
import anyio.to_thread
import pytest

from enfold import Countdown, Run, wrap_tool_attempt
from enfold_middleware import RunTimeoutError, Timeout, ToolTimeoutError
from support.agents import call, results, scripted
from support.timing import workers_busy

pytestmark = pytest.mark.anyio


async def outcome(function, *middleware):
    agent = scripted(call(function.__name__), "done", tools=[function], middleware=middleware)
    return results((await agent.run("go")).messages)[0].text


def quick() -> str:
    return "ok"


async def test_the_wait_for_a_worker_thread_is_not_the_tools_time():
    async with workers_busy(0.3):
        assert await outcome(quick, Timeout(tool=0.1)) == "ok"


async def test_the_runs_time_ends_that_wait_and_no_thread_stays_taken():
    async with workers_busy(0.3):
        with pytest.raises(RunTimeoutError):
            await outcome(quick, Timeout(tool=5, run=0.05))
    assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0


async def test_middleware_and_tools_can_stop_the_countdown_and_it_goes_on_afterwards():
    passed = []

    @wrap_tool_attempt
    async def queue(request):
        with Countdown.stopped(request):
            await anyio.sleep(0.15)
        yield request

    async def pooled(run: Run) -> str:
        with Countdown.stopped(run):
            await anyio.sleep(0.15)
        passed.append(True)
        await anyio.sleep_forever()

    with pytest.raises(ToolTimeoutError):
        await outcome(pooled, Timeout(tool=0.1), queue)
    assert passed
