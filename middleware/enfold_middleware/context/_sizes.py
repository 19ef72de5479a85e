"""Sizes of a history, and the places where it may be cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from enfold import Message, MiddlewareError, Model, SystemMessage, ToolMessage

Unit = Literal["tokens", "messages", "fraction"]
Size = tuple[Unit, float]
TokenCounter = Callable[[Sequence[Message]], int]


def checked_size(size: object, option: str) -> Size:
    match size:
        case ("tokens" | "messages" as unit, int(count)) if count > 0:
            return unit, count
        case ("fraction", int(share) | float(share)) if 0 < share <= 1:
            return "fraction", share
    raise ValueError(
        f'{option} is ("tokens", n) or ("messages", n) with a whole n above 0, or ("fraction", f) '
        f"with f above 0 and at most 1; not {size!r}."
    )


def absolute(size: Size, model: Model) -> Size:
    """A size in tokens or messages."""
    unit, amount = size
    if unit != "fraction":
        return size
    if model.context_window is None:
        raise MiddlewareError(
            f"The window of {model.id} is not known, so neither is a fraction of it. Give the "
            'model a context_window, or use ("tokens", n).'
        )
    return "tokens", max(1, int(amount * model.context_window))


def preamble(messages: Sequence[Message]) -> int:
    """How many system messages the history starts with."""
    others = (at for at, one in enumerate(messages) if not isinstance(one, SystemMessage))
    return next(others, len(messages))


def group_start(messages: Sequence[Message], at: int) -> int:
    """The index itself or, if a tool result is there, that of the reply that called for it."""
    while at > 0 and isinstance(messages[at], ToolMessage):
        at -= 1
    return at
