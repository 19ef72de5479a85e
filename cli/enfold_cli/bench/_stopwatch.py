"""Charging CPU time and blocked time to the hook whose code is running.

A hook runs in steps, from one `await` or `yield` to the next. Only those steps are timed, so
neither the layers inside a hook nor what it awaits count. `Profiler` tells where a live run's wall
time goes; this tells apart fractions of a microsecond, and takes its own cost out.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from time import perf_counter_ns, thread_time_ns
from typing import Any

from enfold import Hook, Middleware

from ._protocol import Time
from ._scheduler import Scheduler

# The CPU clock costs a system call, so it is read only after a step in which the thread may have
# been off the CPU. On Windows it ticks too rarely to tell.
_LONG_STEP = 10**18 if sys.platform == "win32" else 20_000
_LEFT_THE_CPU = 8_000  # nanoseconds; a smaller gap is what reading two clocks takes


class HookTimer:
    """The nanoseconds of one hook, and the counts from which the cost of timing it follows."""

    def __init__(self, label: str = "") -> None:
        self.label, self.calls = label, 0
        self.clear()

    def clear(self) -> None:
        self.time = self.blocked = 0
        self.steps = self.awaits = self.inner_steps = self.inner_awaits = 0


class Stopwatch(Middleware):
    """Listed first, it times each hook as it was written, before others have wrapped it."""

    def __init__(self) -> None:
        self.timers: dict[tuple[int, str], HookTimer] = {}
        self.raised: list[tuple[Exception, HookTimer]] = []
        self.untimed: set[int] = set()
        self._names: dict[int, str] = {}
        self._named = Counter[str]()
        self._rest = self._current = HookTimer()
        self.scheduler = Scheduler()
        self._reading = self.scheduler.read()
        self._since, self._off_cpu = self._reading.wall, self._reading.off_cpu
        self._per_step = self._per_await = self._per_inner_step = self._per_inner_await = 0.0

    def instrument(self, hook: Hook) -> Hook:
        owner = hook.owner
        if hook.name == "lifespan" or id(owner) in self.untimed:
            return hook
        if id(owner) not in self._names:
            self._named[owner.name] += 1
            nth = self._named[owner.name]
            self._names[id(owner)] = owner.name if nth == 1 else f"{owner.name}#{nth}"
        label = f"{self._names[id(owner)]}.{hook.name}"
        timer = self.timers.setdefault((id(owner), hook.name), HookTimer(label))
        return hook.replace(self._timed(timer, hook.function, hook.name))

    def take(self) -> dict[str, Time]:
        """Each hook's time since the last call, less the cost of timing it."""
        taken = {
            timer.label: Time(self._net(timer) / 1e3, timer.blocked / 1e3)
            for timer in self.timers.values()
        }
        for timer in self.timers.values():
            timer.clear()
        self.raised.clear()
        return taken

    def _net(self, timer: HookTimer) -> float:
        return (
            timer.time
            - timer.steps * self._per_step
            - timer.awaits * self._per_await
            - timer.inner_steps * self._per_inner_step
            - timer.inner_awaits * self._per_inner_await
        )

    async def calibrate(self) -> None:
        """Time doing nothing, to find what timing adds to a hook and to the hook around it."""
        count = 100

        async def nothing() -> None:
            pass

        async def stepping(inner: HookTimer) -> None:
            for _ in range(count):
                self._step(inner, int)

        async def awaiting(inner: HookTimer) -> None:
            for _ in range(count):
                await self._charging(inner, nothing)()

        outer, inner = HookTimer(), HookTimer()
        await self._steps(outer, stepping(inner))
        self._per_step, self._per_inner_step = inner.time / count, outer.time / count
        outer, inner = HookTimer(), HookTimer()
        await self._steps(outer, awaiting(inner))
        self._per_await = inner.time / count - self._per_step
        self._per_inner_await = outer.time / count - self._per_inner_step

    def _switch(self, timer: HookTimer) -> HookTimer:
        now, left = perf_counter_ns(), self._current
        if now - self._since > _LONG_STEP:
            self._charge_long_step(left, now)
        else:
            left.time += now - self._since
            self._since = now
        self._current = timer
        return left

    def _charge_long_step(self, timer: HookTimer, end: int) -> None:
        """Split the step into CPU time, blocked time, and time lost to other processes."""
        cpu, now = thread_time_ns(), perf_counter_ns()
        off_cpu = now - cpu
        if off_cpu - self._off_cpu < _LEFT_THE_CPU:
            timer.time += end - self._since
        else:
            earlier, self._reading = self._reading, self.scheduler.read()
            now, off_cpu = self._reading.wall, self._reading.off_cpu
            away = min(off_cpu - self._off_cpu, now - self._since)
            timer.time += now - self._since - away
            timer.blocked += self._reading.blocked_since(earlier, away)
        self._since, self._off_cpu = now, off_cpu

    def _step(self, timer: HookTimer, function: Callable[..., Any], *args: Any) -> Any:
        timer.steps += 1
        self._current.inner_steps += 1
        outer = self._switch(timer)
        try:
            return function(*args)
        finally:
            self._switch(outer)

    @types.coroutine
    def _steps(self, timer: HookTimer, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        timer.awaits += 1
        self._current.inner_awaits += 1
        steps = awaitable if isinstance(awaitable, Generator) else awaitable.__await__()
        advance: Callable[[Any], Any] = steps.send
        given = None
        while True:
            try:
                waits_for = self._step(timer, advance, given)
            except StopIteration as stop:
                return stop.value
            except StopAsyncIteration:
                raise
            except Exception as error:
                self.raised.append((error, timer))
                raise
            try:
                advance, given = steps.send, (yield waits_for)
            except BaseException as error:
                advance, given = steps.throw, error

    def _charging(self, timer: HookTimer, function: Callable[..., Any]) -> Callable[..., Any]:
        async def call(*args: Any) -> Any:
            return await self._steps(timer, function(*args))

        return call

    def _timed(self, timer: HookTimer, function: Callable[..., Any], kind: str) -> Any:
        """A function that starts the hook as `function` does, and returns the same, timed."""

        def timed(*args: Any) -> Any:
            timer.calls += 1
            if kind == "transform_stream":
                args = _Flow(self, self._rest, args[0]), args[1]
            elif kind.startswith("wrap_") and len(args) == 2:
                args = args[0], self._charging(self._rest, args[1])
            try:
                started = self._step(timer, function, *args)
            except Exception as error:
                self.raised.append((error, timer))
                raise
            if inspect.isawaitable(started):
                return self._steps(timer, started)
            return _Flow(self, timer, started) if hasattr(started, "asend") else started

        vars(timed)["__wrapped__"] = function  # by this, enfold knows the hook's form and source
        return timed


class Timed(Middleware):
    """Times a middleware that is bound to a model, where `instrument` does not reach."""

    def __init__(self, watch: Stopwatch, bound: Middleware) -> None:
        self._watch, self._bound, self.models = watch, bound, bound.models

    def hooks(self) -> list[Hook]:
        return [self._watch.instrument(hook) for hook in self._bound.hooks()]


class _Flow:
    """An async generator whose steps are charged to a timer."""

    def __init__(self, watch: Stopwatch, timer: HookTimer, flow: Any) -> None:
        self._steps, self._timer, self._flow = watch._steps, timer, flow

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return await self._steps(self._timer, self._flow.__anext__())

    def asend(self, value: Any) -> Awaitable[Any]:
        return self._steps(self._timer, self._flow.asend(value))

    def athrow(self, error: BaseException) -> Awaitable[Any]:
        return self._steps(self._timer, self._flow.athrow(error))

    def aclose(self) -> Awaitable[Any]:
        return self._steps(self._timer, self._flow.aclose())
