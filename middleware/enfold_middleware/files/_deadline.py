"""Blocking work that stops at a deadline, or when its caller is cancelled."""

from __future__ import annotations

import time
from collections.abc import Callable

import anyio
from anyio.to_thread import current_default_thread_limiter, run_sync

from enfold import Countdown, Run, task_group


class OutOfTime(Exception):
    pass


class Deadline:
    def __init__(self, run: Run, seconds: float) -> None:
        self._run = run
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._at - time.monotonic()

    def tick(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    async def in_thread(self, work: Callable[[], object]) -> None:
        """Run work that calls `tick` often. The thread has always finished when this returns."""
        workers, left = current_default_thread_limiter(), self.left
        with Countdown.stopped(self._run):
            await workers.acquire()
        # Start the clock here, so that the wait for a worker thread does not count.
        self._at = time.monotonic() + left
        try:
            await self._stoppable(work)
        finally:
            workers.release()

    async def _stoppable(self, work: Callable[[], object]) -> None:
        done = anyio.Event()

        async def run() -> None:
            await run_sync(work, limiter=anyio.CapacityLimiter(1))
            done.set()

        async with task_group() as group:
            group.start_soon(run)
            try:
                await done.wait()
            except BaseException:
                self._at = 0  # a thread cannot be cancelled, but it can run out of time
                raise
