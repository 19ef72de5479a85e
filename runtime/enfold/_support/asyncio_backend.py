"""The way into the asyncio back end. It is safe on trio, whose programs need not import asyncio."""

from __future__ import annotations

import sys
import types
from collections.abc import Generator
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from .trio_backend import TrioWakeup

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Event, Task

    from .asyncio_cancels import NativeCancels


def native_task() -> Task[Any] | None:
    """The current asyncio task. Always None on trio."""
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    try:
        return asyncio.current_task()  # type: ignore[no-any-return]
    except RuntimeError:  # no asyncio loop is running
        return None


def native_event() -> tuple[Event, AbstractEventLoop] | None:
    """A new event and its loop, at a fraction of the cost of anyio's. None on trio."""
    task = native_task()
    return None if task is None else (sys.modules["asyncio"].Event(), task.get_loop())


class Wakeup(Protocol):
    """What one task awaits once. These are the names of an asyncio future."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, None, None]: ...


def new_wakeup() -> Wakeup:
    """On asyncio it is a bare future. An event around one would double the cost of a wait."""
    task = native_task()
    return TrioWakeup() if task is None else task.get_loop().create_future()


def cancel_requests() -> int:
    """How many native cancellations of this task are outstanding."""
    task = native_task()
    return 0 if task is None else task.cancelling()


def watch_native_cancels() -> NativeCancels | None:
    """What tells whether this task's native cancellation gets swallowed. None on trio."""
    return None if (task := native_task()) is None else _native_cancels()(task)


@cache
def _native_cancels() -> type[NativeCancels]:
    from .asyncio_cancels import NativeCancels

    return NativeCancels


@types.coroutine
def native_checkpoint() -> Generator[None, None, None]:
    """What anyio's checkpoint comes down to on asyncio, without finding out which loop runs."""
    yield
