"""Connections that runs share, made on first use and closed by their last user."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from contextlib import AsyncExitStack
from typing import Any, Protocol, TypeVar

from .concurrency import run_to_end


class Closeable(Protocol):
    def aclose(self) -> Awaitable[object]: ...


C = TypeVar("C", bound=Closeable)


class Connections:
    """The connection pools of an open agent, or of one run outside the block.

    Counting users across tasks is safe only because nothing here may hold a task group or a
    cancel scope. What does hold one belongs in a `lifespan` hook.
    """

    __slots__ = ("_open", "users")

    def __init__(self) -> None:
        self._open: dict[Hashable, Any] = {}
        self.users = 0

    def get(self, key: Hashable, make: Callable[[], C]) -> C:
        found: C | None = self._open.get(key)
        if found is None:
            found = self._open[key] = make()
        return found

    def leave(self) -> bool:
        """Whether that was the last user, and there is something for it to close."""
        self.users -= 1
        return not self.users and bool(self._open)

    async def close(self) -> None:
        await run_to_end(self._close)  # a cancelled run must not leak its sockets

    async def _close(self) -> None:
        async with AsyncExitStack() as stack:
            for connection in self._open.values():
                stack.push_async_callback(connection.aclose)
            self._open = {}
