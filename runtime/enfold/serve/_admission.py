"""Counting the runs under way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from ._errors import too_busy


class Admission:
    """Lets in runs up to a limit, and refuses the rest at once: nothing queues here."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._running = 0
        self._idle: anyio.Event | None = None

    @contextmanager
    def of(self, runs: int) -> Iterator[None]:
        if self._running + runs > self._limit:
            raise too_busy("Too many runs are under way.")
        self._running += runs
        try:
            yield
        finally:
            self._running -= runs
            if self._idle is not None and not self._running:
                self._idle.set()

    async def wait_until_idle(self) -> None:
        if self._running:
            self._idle = anyio.Event()
            try:
                await self._idle.wait()
            finally:
                self._idle = None
