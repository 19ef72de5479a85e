"""Letting other tasks run during long work on the event loop."""

from __future__ import annotations

import threading
from time import perf_counter

from anyio.lowlevel import checkpoint

SLICE = 1024  # characters to work on between two looks at the clock
_TURN = 0.005  # seconds


class _Clock(threading.local):
    """All guards on a loop share it, so that many short texts add up as one long text does."""

    due = 0.0


_clock = _Clock()


async def give_way() -> None:
    if perf_counter() >= _clock.due:
        await checkpoint()
        _clock.due = perf_counter() + _TURN
