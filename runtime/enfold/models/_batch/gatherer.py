"""Letting the waiting calls take turns at the work, so that no task has to outlive a run."""

from __future__ import annotations

from .calls import Call
from .sender import Sender


class Gatherer:
    """One of the waiting calls leads: it runs the sender for all. When it leaves, another does."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._calls: dict[Call, None] = {}
        self._leader: Call | None = None

    @property
    def is_idle(self) -> bool:
        return not self._calls

    async def wait(self, call: Call) -> None:
        """Return once the call has its result. If it is cancelled, its batch goes on."""
        self._calls[call] = None
        self._leader = self._leader or call
        self._sender.add(call)
        try:
            while call.is_waiting:
                await (self._lead() if self._leader is call else call.changed.wait())
        finally:
            call.is_waiting = False
            del self._calls[call]
            self._sender.remove(call)
            if self._leader is call:
                # The newest call is likely to stay the longest.
                self._leader = next(reversed(self._calls), None)
                if self._leader is None:
                    self._sender.close()
                else:
                    self._leader.changed.notify()

    async def _lead(self) -> None:
        try:
            await self._sender.step()
        except Exception as error:
            # The record cannot be used, so each call that took over would fail in the same way.
            for call in self._calls:
                if call.is_waiting:
                    call.finish(error)
