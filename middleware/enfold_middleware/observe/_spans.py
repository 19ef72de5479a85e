"""What `Profiler` records: a tree of timed calls, and how long each held the event loop."""

from __future__ import annotations

import threading
import types
from collections.abc import Awaitable, Callable, Generator
from time import perf_counter
from typing import Any, TypeVar

from enfold import Run

T = TypeVar("T")
MAX_SPANS = 5_000


class _Steps(threading.local):
    """The seconds of the steps that have ended inside the step that is now running."""

    inner = 0.0


class Recording:
    """The spans of one top run and its children."""

    def __init__(self, run: Run) -> None:
        self.run_id = run.id
        self.start = perf_counter()
        self.spans: list[Span] = []
        self.count = 0
        self.agent_hooks = 0  # how many of the top run's `wrap_agent` hooks are open
        self.steps = _Steps()  # A child may run on a loop in another thread.

    def data(self) -> dict[str, Any]:
        return {
            "type": "profile",
            "run_id": self.run_id,
            "duration": perf_counter() - self.start,
            "dropped": self.count - len(self.spans),
            "spans": [span.data(self.start) for span in self.spans],
        }


class Span:
    """One timed call. Its own time stops while any span inside it is open."""

    duration = own = running = 0.0
    status = "ok"
    _inner = 0

    def __init__(self, recording: Recording, parent: Span | None, kind: str, name: str) -> None:
        self.id, self.parent_id = recording.count, parent and parent.id
        self.kind, self.name, self._steps = kind, name, recording.steps
        recording.count += 1
        if self.id < MAX_SPANS:
            recording.spans.append(self)
        self.start = self._since = perf_counter()

    def suspend(self) -> None:
        if not self._inner:
            self.own += perf_counter() - self._since
        self._inner += 1

    def resume(self) -> None:
        self._inner -= 1
        self._since = perf_counter()

    async def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await the span's own code. The time in which it holds the loop counts as `running`."""
        return await self._stepping(function(*args), own=True)

    async def run_inner(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await the layers inside the span, whose time is not its own."""
        self.suspend()
        try:
            return await self._stepping(function(*args), own=False)
        finally:
            self.resume()

    @types.coroutine
    def _stepping(self, awaitable: Awaitable[T], *, own: bool) -> Generator[Any, Any, T]:
        """Do what `await` does, and time each step, from one wait to the next.

        No other task runs during a step. The steps of inner spans do, and are taken off.
        """
        __tracebackhide__ = True
        steps, code = self._steps, awaitable.__await__()
        advance: Callable[[Any], Any] = code.send
        given = None
        while True:
            before, steps.inner, start = steps.inner, 0.0, perf_counter()
            try:
                waits_for = advance(given)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                seconds = perf_counter() - start
                if own:
                    self.running += seconds - steps.inner
                steps.inner = before + seconds
                given = None  # An error that is kept here would be in a cycle with its traceback.
            try:
                advance, given = code.send, (yield waits_for)
            except BaseException as error:
                advance, given = code.throw, error

    def data(self, origin: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "parent": self.parent_id,
            "kind": self.kind,
            "name": self.name,
            "start": self.start - origin,
            "duration": self.duration,
            "own": self.own,
            "running": self.running,
            "status": self.status,
        }
