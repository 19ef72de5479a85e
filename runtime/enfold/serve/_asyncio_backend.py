"""asyncio's own way to run a watcher beside some work.

Starting and cancelling a task through anyio costs more than a whole run of a small agent.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any


class Beside:
    """Runs `watcher` during an `async with` block, and has ended it when the block exits."""

    def __init__(self, watcher: Coroutine[Any, Any, None]) -> None:
        self._watcher = watcher

    async def __aenter__(self) -> None:
        self._task = asyncio.create_task(self._watcher)

    async def __aexit__(self, *exc_info: object) -> None:
        task = self._task
        if task.cancel():
            await asyncio.sleep(0)  # nearly always enough, and far cheaper than `wait`
            if not task.done():
                await asyncio.wait([task])
        if not task.cancelled():
            task.result()
