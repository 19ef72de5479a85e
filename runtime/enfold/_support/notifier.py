"""An event that can be waited for again and again."""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from .asyncio_backend import native_event

if TYPE_CHECKING:
    import asyncio


class Notifier:
    """Wakes whoever waits for a change. Notifying nobody costs next to nothing."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | asyncio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            native = native_event()
            self._event = anyio.Event() if native is None else native[0]
        await self._event.wait()
