"""Who sent a request, and making that known to the runs that it starts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from .._api.run import CALLER
from ._errors import Refusal, as_refusal


def checked_identity(value: Any) -> str:
    if value is None or value == "":
        raise Refusal(401, "Not authenticated.")
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        # The text of any other object may be the same for two callers, or change for one.
        problem = f"`identity` gave a {type(value).__name__}. Return the caller's id, as a string."
        raise as_refusal(TypeError(problem))
    return str(value)


@contextmanager
def called_by(identity: str | None) -> Iterator[None]:
    """Set `run.caller` for a block, and no longer: one task may serve many requests."""
    token = CALLER.set(identity)
    try:
        yield
    finally:
        CALLER.reset(token)
