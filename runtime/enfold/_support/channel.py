"""The queue that carries a stream's events.

anyio's memory streams would cost as much as all else that happens to a delta.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

import anyio

from .notifier import Notifier

T = TypeVar("T")
BUFFER = 128


class Channel(Generic[T]):
    """Bounded, and a checkpoint only when one side must wait for the other.

    The reader takes from `items` for as long as there are any, and then awaits `refill`.
    """

    __slots__ = ("_closed", "_drained", "_filled", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._closed = False
        self._filled, self._drained = Notifier(), Notifier()

    def offer(self, item: T) -> bool:
        """Add an item if that needs no waiting."""
        if len(self.items) >= BUFFER or self._closed:
            return False
        self.items.append(item)
        self._filled.notify()
        return True

    async def put(self, item: T) -> None:
        """Add an item once there is room. A closed channel drops it."""
        while not self.offer(item):
            if self._closed:
                return await anyio.lowlevel.checkpoint()
            await self._drained.wait()
        return None

    async def refill(self) -> bool:
        """Wait until there are items. False if none will come."""
        while not self.items and not self._closed:
            self._drained.notify()
            await self._filled.wait()
        return bool(self.items)

    def close(self) -> None:
        self._closed = True
        self._filled.notify()
        self._drained.notify()
