"""Shortening tool results that fit one by one, and overflow the model's window together."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence

from .._api.requests import ModelRequest
from ..errors import ContextOverflowError
from ..messages import Message, ToolMessage
from ._estimates import estimate_tokens, fitting, split_text

logger = logging.getLogger("enfold.context")

_NOTE = "\n[{} characters left out here. To see them, ask for less.]\n"
_TRIED = "The request was too long even with its tool results shortened."
_FEWEST_TOKENS = 50  # for each result; less would be only the note
_MOST_TRIES = 6


def cut(result: ToolMessage, max_tokens: int) -> ToolMessage:
    """The result without the middle of its text, and with a note in its place."""
    text, others = split_text(result)
    if estimate_tokens(text) <= max_tokens:
        return result
    room = max_tokens - estimate_tokens(_NOTE.format(len(text)))
    head = fitting(text, room - room // 3)
    tail = fitting(text[-4 * room :][::-1], room // 3)
    text = text[:head] + _NOTE.format(len(text) - head - tail) + text[len(text) - tail :]
    return result.replace(content=(text, *others) if others else text)


def fair_share(sizes: Sequence[int], room: int) -> int:
    """The highest limit on each size that brings their sum within `room`."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return max(sizes, default=0)


class Shortener:
    """After each overflow of a request, call it for one whose tool results are shorter.

    It raises the error if they are not the cause, or cannot be shorter. `shorten` gets a result
    and the tokens that it may keep.
    """

    def __init__(
        self,
        request: ModelRequest,
        shorten: Callable[[ToolMessage, int], ToolMessage] = cut,
    ) -> None:
        self._has_tried = False
        self._requests = _ever_shorter(request, shorten)

    def __call__(self, error: ContextOverflowError) -> ModelRequest:
        # A middleware further in may have tried already, and the tries must not multiply.
        if _TRIED not in getattr(error, "__notes__", ()):
            if shorter := next(self._requests, None):
                self._has_tried = True
                return shorter
            if self._has_tried:
                error.add_note(_TRIED)
        raise error


def _ever_shorter(
    request: ModelRequest, shorten: Callable[[ToolMessage, int], ToolMessage]
) -> Iterator[ModelRequest]:
    results = _bulky_results(request.messages)
    sizes = {at: estimate_tokens(split_text(result)[0]) for at, result in results.items()}
    room = sum(sizes.values())
    room = min(room, request.model.context_window or room)
    for tries in range(_MOST_TRIES):
        room //= 2
        if (share := fair_share([*sizes.values()], room)) < _FEWEST_TOKENS:
            return
        if not tries:
            logger.warning(
                "The request was too long for %s, so the results of %s are shortened in it.",
                request.model.id,
                ", ".join(sorted({one.name for at, one in results.items() if sizes[at] > share})),
            )
        messages = [*request.messages]
        for at, result in results.items():
            messages[at] = shorten(result, share) if sizes[at] > share else result
        yield request.replace(messages=messages)


def _bulky_results(messages: Sequence[Message]) -> dict[int, ToolMessage]:
    """The results of each reply that has a fifth or more of all tokens, by index.

    A history that has only grown long has none. It needs a summary, and not cuts everywhere.
    """
    least, start = estimate_tokens(messages) / 5, 0
    found: dict[int, ToolMessage] = {}
    while start < len(messages):
        group = enumerate(messages[start : (end := group_end(messages, start))], start)
        results = {at: one for at, one in group if isinstance(one, ToolMessage)}
        if estimate_tokens(results.values()) >= least:
            found |= results
        start = end
    return found


def group_end(messages: Sequence[Message], at: int) -> int:
    """The index after a message and the tool results that follow it."""
    at += 1
    while at < len(messages) and isinstance(messages[at], ToolMessage):
        at += 1
    return at
