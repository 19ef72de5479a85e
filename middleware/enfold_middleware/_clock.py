"""Time: a clock that outlasts a loop, advised waits, and countdowns that stop in a queue."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
from anyio.lowlevel import RunVar

from enfold import ModelRequest, ToolRequest

Request = ModelRequest | ToolRequest

LONGEST_ADVICE = 300.0
"""Seconds. A provider that asks for a longer wait is, for now, down."""

_OFFSET: RunVar[float] = RunVar("enfold.clock")
_RUNNING: ContextVar[tuple[Countdown, ...]] = ContextVar("enfold.countdowns", default=())


def now() -> float:
    """The loop's time, virtual or real, from an origin that is the same on every loop."""
    if (offset := _OFFSET.get(None)) is None:
        _OFFSET.set(offset := time.monotonic() - anyio.current_time())
    return anyio.current_time() + offset


def advised_delay(error: Exception) -> float:
    delay = getattr(error, "retry_after", None)
    return delay if isinstance(delay, int | float) and delay > 0 else 0.0


class Countdown:
    """Cancels `scope` once the call made inside `with countdown` has had its time.

    `is_limit` says that the call is inside the scope too, so that its end fails the call.
    """

    def __init__(self, request: Request, seconds: float, *, is_limit: bool = True) -> None:
        self.is_limit = is_limit
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        self.call = type(request), request.run
        self._left = seconds
        self._stops = 0

    def __enter__(self) -> None:
        self._token = _RUNNING.set((*_RUNNING.get(), self))

    def __exit__(self, *exc_info: object) -> None:
        _RUNNING.reset(self._token)

    def stop(self) -> None:
        self._stops += 1
        if self._stops == 1:
            self._left = self.scope.deadline - anyio.current_time()
            self.scope.deadline = math.inf

    def start(self) -> None:
        self._stops -= 1
        if not self._stops:
            self.scope.deadline = anyio.current_time() + self._left


def countdowns(request: Request) -> list[Countdown]:
    """Those of this very call; not those of a tool, say, inside which it is made."""
    return [one for one in _RUNNING.get() if one.call == (type(request), request.run)]


@contextmanager
def off_the_clock(request: Request) -> Iterator[None]:
    """Time spent in this block does not count against the call's timeout or its hedge delay."""
    stopped = countdowns(request)
    for one in stopped:
        one.stop()
    try:
        yield
    finally:
        for one in stopped:
            one.start()
