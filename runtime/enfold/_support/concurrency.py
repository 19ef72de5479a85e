"""Small tools for structured concurrency that behave alike on asyncio and trio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NoReturn, TypeVar, TypeVarTuple

import anyio
import anyio.abc

from .asyncio_backend import native_task
from .pause import Pause

T = TypeVar("T")
Args = TypeVarTuple("Args")


def unwrap(error: BaseException) -> BaseException:
    """What a group stands for: its only member at any depth, or all its pauses as one."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    if not isinstance(error, Exception) and native_task() is None:
        # trio adds its cancellation to a task's error, which hides that from `except Exception`.
        # The cancellation is raised again at the next checkpoint.
        error = error.split(anyio.get_cancelled_exc_class())[1] or error
    members = [unwrap(member) for member in error.exceptions]
    pauses = [member for member in members if isinstance(member, Pause)]
    if len(members) > 1 and len(pauses) == len(members):
        return Pause([*{one.id: one for pause in pauses for one in pause.interrupts}.values()])
    return members[0] if len(members) == 1 else error


def reraise(error: BaseException) -> NoReturn:
    """Raise `error` with the context that it already has."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context  # the traceback holds this frame: avoid a cycle


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group that raises a lone exception as itself, not wrapped in a group."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        reraise(unwrap(errors))


async def run_to_end(function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await work that must not be interrupted, such as a commit or a clean-up.

    A shield alone is not enough, because asyncio's `task.cancel()` pierces it; so the work
    runs in a child task. A cancelled scope takes effect at the caller's next checkpoint. A
    native cancellation is raised here, once the work is done, in place of its result.
    """
    results: list[T] = []
    errors: list[Exception] = []

    async def work() -> None:
        # Shields the work from the group, which is cancelled when its host task is.
        with anyio.CancelScope(shield=True):
            try:
                results.append(await function(*args))
            except Exception as error:
                errors.append(error)

    # Shields the wait, so that a cancelled scope does not cost the caller the result.
    with anyio.CancelScope(shield=True):
        async with task_group() as group:
            group.start_soon(work)
    if errors:
        reraise(errors.pop())
    return results[0]
