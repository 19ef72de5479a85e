"""Cancelling a thread's runs where there are no actors, because the app's lifespan is not run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
from anyio.lowlevel import current_token

from ..actors import TurnCancelledError


class _Running:
    def __init__(self, key: str) -> None:
        self.key, self.loop = key, current_token()
        self.scope, self.ended = anyio.CancelScope(), anyio.Event()

    async def stop(self) -> None:
        self.scope.cancel()
        await self.ended.wait()


class Cancellable:
    """The runs on threads that are under way, each in its own request's task."""

    def __init__(self) -> None:
        self._runs: dict[_Running, None] = {}  # a set, in order

    @contextmanager
    def run_on(self, key: str) -> Iterator[None]:
        run = _Running(key)
        self._runs[run] = None
        try:
            with run.scope:
                yield
                return
        finally:
            del self._runs[run]
            run.ended.set()
        raise TurnCancelledError(f"A turn on thread {key!r} was cancelled.")

    async def cancel(self, key: str) -> bool:
        runs = [run for run in self._runs.copy() if run.key == key]
        # Cancel the newest first. Otherwise a waiting run would start as the one before it stops.
        for run in reversed(runs):
            # Starlette's TestClient gives each request an event loop of its own.
            stop = partial(anyio.from_thread.run, run.stop, token=run.loop)
            with suppress(anyio.RunFinishedError):
                await anyio.to_thread.run_sync(stop)
        return bool(runs)
