"""A clock whose readings stay valid across event loops, and the waits that errors advise."""

from __future__ import annotations

import time

import anyio
from anyio.lowlevel import RunVar

from enfold import ModelRequest, ToolRequest

Request = ModelRequest | ToolRequest

LONGEST_ADVICE = 300.0
"""Seconds. A provider that asks for a longer wait is, for now, down."""

_OFFSET: RunVar[float] = RunVar("enfold.clock")


def now() -> float:
    """The loop's time, virtual or real, from an origin that is the same on every loop."""
    if (offset := _OFFSET.get(None)) is None:
        _OFFSET.set(offset := time.monotonic() - anyio.current_time())
    return anyio.current_time() + offset


def advised_delay(error: Exception) -> float:
    delay = getattr(error, "retry_after", None)
    return delay if isinstance(delay, int | float) and delay > 0 else 0.0
