"""Calling into a limit's event loop from a subagent that a sync tool runs on another loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from enfold import Run, run_to_end


class OwnerLoop:
    """The event loop of a run that is calling a tool."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._thread = threading.get_ident()
        self._token = anyio.lowlevel.current_token()

    def is_on_another_thread(self) -> bool:
        return self._thread != threading.get_ident()

    async def call(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Await the function on that loop. This waits to the end, so that no slot is lost."""
        # Use a plain thread: a call from one of anyio's worker threads would carry this loop's
        # cancel scope over to the other loop.
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(lambda: anyio.from_thread.run(function, token=self._token))
            wait = partial(anyio.to_thread.run_sync, done.result, limiter=anyio.CapacityLimiter(1))
            await run_to_end(wait)
