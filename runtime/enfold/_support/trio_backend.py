"""The trio back end of the one checkpoint that every model call takes."""

from __future__ import annotations

import sys
from collections.abc import Awaitable


def trio_checkpoint() -> Awaitable[None]:
    """What anyio's checkpoint comes down to on trio, without two more coroutines around it."""
    return sys.modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
