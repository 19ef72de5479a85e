"""An event that can be waited for again and again."""

from __future__ import annotations

import anyio


class Notifier:
    """Wakes whoever waits for a change. Notifying nobody costs next to nothing."""

    _event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()
