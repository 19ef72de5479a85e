"""The asyncio back end of cancellation: `task.cancel()` fires once, so it can be swallowed.

Cancel scopes need none of this, since they raise again at every checkpoint.
"""

from __future__ import annotations

import sys


def cancel_requests() -> int:
    """How many native cancellations of this task are outstanding. Always 0 on trio."""
    asyncio = sys.modules.get("asyncio")  # a trio program need not pay for importing it
    if asyncio is None or (loop := asyncio._get_running_loop()) is None:
        return 0
    task = asyncio.current_task(loop)
    return 0 if task is None else task.cancelling()


def raise_if_cancelled_since(requests: int) -> None:
    """Raise a native cancellation that arrived after `requests` was read, and was swallowed."""
    if cancel_requests() > requests:
        raise sys.modules["asyncio"].CancelledError
