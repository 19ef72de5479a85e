"""Models and helpers for tests of timing, most of which run on a virtual clock."""

import asyncio
import selectors
from contextlib import asynccontextmanager

import anyio
import anyio.to_thread
import pytest
from trio.testing import MockClock

from enfold.testing import FunctionModel


class _JumpingSelector(selectors.DefaultSelector):
    now, _turns = 0.0, 0

    def select(self, timeout=None):
        self._turns = 0 if timeout else self._turns + 1
        # aiolimiter can ask for a wait too short to add to a float, so a busy loop ages as well.
        self.now += timeout or (1e-9 if self._turns > 100 else 0)
        return super().select(None if timeout is None else 0)


class _JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


@pytest.fixture(name="anyio_backend", params=["asyncio", "trio"])
def virtual_time(request):
    """Assign this to `anyio_backend` in a module, and its tests start at time 0 and never wait."""
    if request.param == "asyncio":
        return "asyncio", {"loop_factory": _JumpingLoop}
    return "trio", {"clock": MockClock(autojump_threshold=0)}


class Timed(FunctionModel):
    """Follows a script, whose last step repeats. A step is an outcome, or (seconds, outcome).

    It notes when each call started, with which prompt, and how many overlapped.
    """

    def __init__(self, *script, name="timed"):
        super().__init__(self._step, name=name)
        self.script = script or ("ok",)
        self.starts, self.prompts, self.requests = [], [], []
        self.in_flight = self.peak = self.cancelled = 0

    async def _step(self, request):
        step = self.script[min(len(self.starts), len(self.script) - 1)]
        seconds, outcome = step if isinstance(step, tuple) else (0, step)
        self.starts.append(anyio.current_time())
        self.prompts.append(request.messages[0].text)
        self.requests.append(request)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await anyio.sleep(seconds)
        except anyio.get_cancelled_exc_class():
            self.cancelled += 1
            raise
        finally:
            self.in_flight -= 1
        if isinstance(outcome, Exception | type):
            raise outcome
        return outcome


def near(expected):
    return pytest.approx(expected, abs=0.01)


async def run_all(agent, prompts, *, gap=1e-4, **options):
    """Start the runs in order, and give the output or the error of each."""
    prompts = [*map(str, range(prompts))] if isinstance(prompts, int) else prompts
    outcomes = [None] * len(prompts)

    async def run(index):
        try:
            outcomes[index] = (await agent.run(prompts[index], **options)).output
        except Exception as error:
            outcomes[index] = error

    async with anyio.create_task_group() as group:
        for index in range(len(prompts)):
            group.start_soon(run, index)
            if gap:
                await anyio.sleep(gap)
    return outcomes


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


@asynccontextmanager
async def workers_busy(seconds):
    """Every worker thread is taken for the first `seconds` of the block."""
    workers = anyio.to_thread.current_default_thread_limiter()

    async def hold():
        async with workers:
            await anyio.sleep(seconds)

    async with anyio.create_task_group() as group:
        for _ in range(int(workers.total_tokens)):
            group.start_soon(hold)
        await until(lambda: not workers.available_tokens)
        yield
