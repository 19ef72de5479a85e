"""What a child run finds in the runs around it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from enfold import Run


def top_of(run: Run) -> Run:
    while run.parent is not None:
        run = run.parent
    return run


def inherited(run: Run | None, key: Hashable) -> Any:
    """What the nearest run, from this one outwards, has under `key` in its locals; or None."""
    while run is not None and key not in run.locals:
        run = run.parent
    return None if run is None else run.locals[key]
