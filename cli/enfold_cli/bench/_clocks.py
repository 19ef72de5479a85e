"""Event loops that skip ahead when all tasks are asleep, so that a rate limit costs no waiting."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import anyio

from enfold import needs_extra

T = TypeVar("T")


class Clock(Protocol):
    """After `autojump_threshold` real seconds with nothing to do, it jumps to the next timer."""

    autojump_threshold: float

    def jump(self, seconds: float) -> None: ...


def run_skipping(loop: str, function: Callable[[Clock], Awaitable[T]]) -> T:
    if loop == "trio":
        with needs_extra("trio"):
            from trio.testing import MockClock
        mock = MockClock(rate=1)
        return anyio.run(function, mock, backend=loop, backend_options={"clock": mock})
    clock = _Selector()
    return anyio.run(function, clock, backend_options={"loop_factory": lambda: _Loop(clock)})


class _Selector(selectors.DefaultSelector):
    """The asyncio back end: the loop waits here, for as long as its next timer allows."""

    autojump_threshold = float("inf")
    skipped = 0.0

    def jump(self, seconds: float) -> None:
        self.skipped += seconds

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None or timeout <= self.autojump_threshold:
            return super().select(timeout)
        if not (events := super().select(self.autojump_threshold)):
            self.jump(timeout - self.autojump_threshold)
        return events


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock: _Selector) -> None:
        self._clock = clock
        super().__init__(clock)

    def time(self) -> float:
        return super().time() + self._clock.skipped
