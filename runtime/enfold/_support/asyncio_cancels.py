"""The asyncio back end of cancellation: `task.cancel()` fires once, so it can be swallowed.

Cancel scopes need none of this, since they raise again at every checkpoint.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Coroutine
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import anyio.lowlevel

if TYPE_CHECKING:
    from anyio.abc import AsyncBackend

T = TypeVar("T")

# When a child fails, an `asyncio.TaskGroup` cancels its parent task to wake it. Before 3.13 it may
# not take that request back, which then looks like one that was swallowed.
_GROUPS_LEAVE_A_COUNT = sys.version_info < (3, 13)


class NativeCancels:
    """Tells whether a run's code has swallowed a native cancellation of its task."""

    __slots__ = ("_before", "_task", "_thrown", "_work")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task: Any = task  # None once the run has ended
        self._before = task.cancelling()
        self._thrown: tuple[BaseException, ...] = ()

    def of_current_task(self) -> NativeCancels:
        """A hook may call its handler in another task, even after the run's end."""
        task = asyncio.current_task()
        return self if task is None or task is self._task else NativeCancels(task)

    def swallowed(self) -> bool:
        outstanding: int = self._task.cancelling() - self._before
        if outstanding <= 0:
            return False
        return outstanding > sum(map(_ended_in_task_group, self._thrown))

    async def check(self) -> None:
        """Raise any cancellation that is due. A scope's comes first, as it knows only its own."""
        await _anyio_backend().checkpoint_if_cancelled()
        # Seen from another task, a timeout that is yet to reach its `except` looks swallowed too.
        if self._task and self.swallowed() and asyncio.current_task() is self._task:
            raise asyncio.CancelledError

    def watch(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """What to await in place of `work`, so that what is thrown into it is noted."""
        if not _GROUPS_LEAVE_A_COUNT:
            return work
        self._work = work
        return self

    def forget(self) -> None:
        """At the run's end. Through their tracebacks, these hold the run in a cycle."""
        self._task, self._thrown = None, ()

    # `await` calls these four. A generator would do as well, at two more objects for each run.

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        __tracebackhide__ = True
        return self._work.send(None)

    def throw(self, error: Any, *more: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(error, asyncio.CancelledError):
            self._thrown = (*filter(_ended_in_task_group, self._thrown), error)
        try:
            return self._work.throw(error, *more)
        finally:
            del error, more  # its traceback holds this frame: avoid a cycle

    def close(self) -> None:
        self._work.close()


@cache
def _anyio_backend() -> type[AsyncBackend]:
    return anyio.lowlevel.current_token().backend_class


def _ended_in_task_group(error: BaseException) -> bool:
    caught = error.__traceback__
    return caught is not None and caught.tb_frame.f_globals.get("__name__") == "asyncio.taskgroups"
