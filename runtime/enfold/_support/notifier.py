"""An event that can be waited for again and again."""

from __future__ import annotations

from .asyncio_backend import Wakeup, new_wakeup


class Notifier:
    """Wakes whoever waits for a change. Notifying nobody costs next to nothing."""

    __slots__ = ("_waiting",)

    def __init__(self) -> None:
        self._waiting: dict[Wakeup, None] = {}

    def notify(self) -> None:
        if self._waiting:
            for wakeup in self._waiting:
                if not wakeup.done():  # Cancelling a task has ended its future already.
                    wakeup.set_result(None)
            self._waiting.clear()

    async def wait(self) -> None:
        wakeup = new_wakeup()
        self._waiting[wakeup] = None
        try:
            await wakeup
        except BaseException:
            self._waiting.pop(wakeup, None)
            raise
