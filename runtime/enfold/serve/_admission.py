"""Counting the runs under way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._support.notifier import Notifier
from ._errors import too_busy


class Admission:
    """Lets in runs up to a limit, and refuses the rest at once: nothing queues here."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._running = 0
        self._idle = Notifier()

    @contextmanager
    def of(self, runs: int) -> Iterator[None]:
        if self._running + runs > self._limit:
            raise too_busy("Too many runs are under way.")
        self._running += runs
        try:
            yield
        finally:
            self._running -= runs
            if not self._running:
                self._idle.notify()

    async def wait_until_idle(self) -> None:
        while self._running:
            await self._idle.wait()
