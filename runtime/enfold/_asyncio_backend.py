"""The asyncio back end of cancellation: `task.cancel()` fires once, so it can be swallowed.

Cancel scopes need none of this, since they raise again at every checkpoint.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Awaitable, Generator
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import anyio.lowlevel

if TYPE_CHECKING:
    from asyncio import Task

    from anyio.abc import AsyncBackend

T = TypeVar("T")

# When a child fails, an `asyncio.TaskGroup` cancels its parent task to wake it. Before 3.13 it may
# not take that request back, which then looks like one that was swallowed.
GROUPS_LEAVE_A_COUNT = sys.version_info < (3, 13)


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


class NativeCancels:
    """Tells whether a run's code has swallowed a native cancellation of its task."""

    __slots__ = ("_before", "_thrown", "task")

    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self._before = task.cancelling()
        self._thrown: tuple[BaseException, ...] = ()

    def swallowed(self) -> bool:
        if (outstanding := self.task.cancelling() - self._before) <= 0:
            return False
        return outstanding > sum(map(_ended_in_task_group, self._thrown))

    async def check(self) -> None:
        """Raise any cancellation that is due. A scope's comes first, as it knows only its own."""
        await _anyio_backend().checkpoint_if_cancelled()
        if self.swallowed():
            raise sys.modules["asyncio"].CancelledError

    @types.coroutine
    def watch(self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await `work`, and note what is thrown into it. Needed only if `GROUPS_LEAVE_A_COUNT`."""
        __tracebackhide__ = True
        steps, error = work.__await__(), None
        try:
            while True:
                waiting_on = steps.send(None) if error is None else steps.throw(error)
                try:
                    error = None
                    yield waiting_on
                except BaseException as thrown:
                    error = thrown
                    if isinstance(error, sys.modules["asyncio"].CancelledError):
                        self._thrown = (*filter(_ended_in_task_group, self._thrown), error)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            error, self._thrown = None, ()  # their tracebacks hold this frame: avoid a cycle


@cache
def _anyio_backend() -> type[AsyncBackend]:
    return anyio.lowlevel.current_token().backend_class


def _ended_in_task_group(error: BaseException) -> bool:
    caught = error.__traceback__
    return caught is not None and caught.tb_frame.f_globals.get("__name__") == "asyncio.taskgroups"


@types.coroutine
def native_checkpoint() -> Generator[None, None, None]:
    """What anyio's checkpoint comes down to on asyncio, without finding out which loop runs."""
    yield
