"""The trio back end of waiting for another task, and of the checkpoint before a model call."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Generator
from typing import Any


class TrioWakeup:
    """A trio event that looks like an asyncio future."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = sys.modules["trio"].Event()

    def done(self) -> bool:
        return self._event.is_set()  # type: ignore[no-any-return]

    def set_result(self, result: None, /) -> None:
        self._event.set()

    def __await__(self) -> Generator[Any, None, None]:
        return self._event.wait().__await__()  # type: ignore[no-any-return]


def trio_checkpoint() -> Awaitable[None]:
    """What anyio's checkpoint comes down to on trio, without two more coroutines around it."""
    return sys.modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
