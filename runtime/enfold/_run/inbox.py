"""What reaches a run from outside while it goes on: steered messages, and a request to stop."""

from __future__ import annotations

from abc import ABC, abstractmethod

from .spec import RunSpec


class Inbox(ABC):
    def __init__(self) -> None:
        self._all: list[RunSpec] = []
        self._taken = 0

    @abstractmethod
    async def fetch(self) -> list[RunSpec]:
        """The messages that have arrived since the last call."""

    @abstractmethod
    async def between_steps(self) -> None:
        """All that the run has done is recorded, so it can be cancelled here at no loss."""

    async def take(self) -> list[RunSpec]:
        self._all += await self.fetch()
        new, self._taken = self._all[self._taken :], len(self._all)
        return new

    def rewind(self) -> None:
        """The run starts over, which takes the steered messages out of its history."""
        self._taken = 0
