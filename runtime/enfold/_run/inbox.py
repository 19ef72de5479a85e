"""Messages that are steered into a run while it goes on."""

from __future__ import annotations

from collections.abc import Callable

from ..messages import Message


class Inbox:
    """`fetch` gives the messages that have arrived since it was last called."""

    def __init__(self, fetch: Callable[[], list[Message]]) -> None:
        self._fetch = fetch
        self._all: list[Message] = []
        self._taken = 0

    def take(self) -> list[Message]:
        self._all += self._fetch()
        new, self._taken = self._all[self._taken :], len(self._all)
        return new

    def rewind(self) -> None:
        """The run starts over, which takes the steered messages out of its history."""
        self._taken = 0
