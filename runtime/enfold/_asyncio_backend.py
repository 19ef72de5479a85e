"""The asyncio back end of cancellation: `task.cancel()` fires once, so it can be swallowed.

Cancel scopes need none of this, since they raise again at every checkpoint.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import Task


def native_task() -> Task[Any] | None:
    """The current asyncio task. Always None on trio."""
    asyncio = sys.modules.get("asyncio")  # a trio program need not pay for importing it
    if asyncio is None or (loop := asyncio._get_running_loop()) is None:
        return None
    return asyncio.current_task(loop)  # type: ignore[no-any-return]


def cancel_requests() -> int:
    """How many native cancellations of this task are outstanding."""
    task = native_task()
    return 0 if task is None else task.cancelling()


def raise_if_cancelled(task: Task[Any] | None, requests: int) -> None:
    """Raise a native cancellation that arrived after `requests` was read, and was swallowed."""
    if task is not None and task.cancelling() > requests:
        raise sys.modules["asyncio"].CancelledError


@types.coroutine
def native_checkpoint() -> Generator[None, None, None]:
    """What anyio's checkpoint comes down to on asyncio, without finding out which loop runs."""
    yield
