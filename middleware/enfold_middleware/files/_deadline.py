"""Blocking work that stops at a deadline, or when its caller is cancelled."""

from __future__ import annotations

import time
from collections.abc import Callable

import anyio
from anyio.to_thread import run_sync

from enfold import task_group


class OutOfTime(Exception):
    pass


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._at - time.monotonic()

    def tick(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    async def in_thread(self, work: Callable[[], object]) -> None:
        """Run work that calls `tick` often. The thread has always finished when this returns."""
        done = anyio.Event()

        async def run() -> None:
            await run_sync(work)
            done.set()

        async with task_group() as group:
            group.start_soon(run)
            try:
                await done.wait()
            except BaseException:
                self._at = 0  # a thread cannot be cancelled, but it can run out of time
                raise
