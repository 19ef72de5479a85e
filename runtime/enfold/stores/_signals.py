"""How a worker thread wakes the tasks that wait for it, on any number of loops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import anyio
import anyio.lowlevel

from .._support.asyncio_backend import native_event


class Signal:
    """An event that a task waits for and a worker thread sets."""

    __slots__ = ("event", "loop")

    def __init__(self) -> None:
        self.event: Any
        self.loop: Any
        self.event, self.loop = native_event() or (
            anyio.Event(),
            anyio.lowlevel.current_token().native_token,
        )

    def call_soon(self, function: Callable[[Any], None]) -> None:
        """Call it with the loop, on the loop, after the tasks that are ready now."""
        (getattr(self.loop, "call_soon", None) or self.loop.run_sync_soon)(function, self.loop)

    async def wait_to_end(self, seconds: float = math.inf) -> None:
        """Wait through any cancellation, `seconds` at most. A native one is raised afterwards."""
        cancelled = None
        deadline = seconds if seconds == math.inf else anyio.current_time() + seconds
        while not self.event.is_set() and (deadline == math.inf or anyio.current_time() < deadline):
            try:
                # Shields the wait for a commit: the caller must learn whether it happened.
                with anyio.CancelScope(deadline=deadline, shield=True):
                    await self.event.wait()
            except anyio.get_cancelled_exc_class() as error:  # task.cancel() pierces a shield
                cancelled = error
        if cancelled is not None:
            try:
                raise cancelled
            finally:
                del cancelled  # the traceback holds this frame: avoid a cycle


def send(signals: Iterable[Signal]) -> None:
    """Set signals, waking each loop once. `anyio.from_thread` would wait for the loop."""
    by_loop: dict[Any, list[anyio.Event]] = {}
    for signal in signals:
        by_loop.setdefault(signal.loop, []).append(signal.event)
    for loop, events in by_loop.items():
        call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        with contextlib.suppress(RuntimeError):  # the loop has ended, so nobody is waiting
            call_soon(_set_all, events)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()
