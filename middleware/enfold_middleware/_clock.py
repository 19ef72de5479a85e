"""A clock whose readings stay valid across event loops, and the waits that errors advise."""

from __future__ import annotations

import time
from weakref import WeakKeyDictionary

from anyio.lowlevel import current_token

from enfold import ModelRequest, ToolRequest

Request = ModelRequest | ToolRequest

LONGEST_ADVICE = 300.0
"""Seconds. A provider that asks for a longer wait is, for now, down."""

_OFFSETS: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by the loop


def now() -> float:
    """The loop's time, virtual or real, from an origin that is the same on every loop."""
    loop = current_token()
    on_loop = loop.backend_class.current_time()
    if (offset := _OFFSETS.get(loop.native_token)) is None:
        offset = _OFFSETS[loop.native_token] = time.monotonic() - on_loop
    return on_loop + offset


def advised_delay(error: Exception) -> float:
    delay = getattr(error, "retry_after", None)
    return delay if isinstance(delay, int | float) and delay > 0 else 0.0
