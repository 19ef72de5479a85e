"""Moving tool results out of the history, into files that only their thread has."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from hashlib import sha256

from enfold import AssistantMessage, Message, Run, ToolMessage
from enfold.tokens import cut, fair_share, split_text

from ..context import estimate_tokens
from ._moved import FOLDER
from ._paths import Refused
from ._storage import InState, OnDisk
from ._text import encoded

logger = logging.getLogger("enfold.files")

_MOVED = "[This result was too large to show."
_PREVIEW_TOKENS = 100  # to move a result of this size would save nothing


class Evictor:
    def __init__(self, storage: InState | OnDisk, limit: int, max_bytes: int) -> None:
        self._storage, self._limit, self._max_bytes = storage, limit, max_bytes

    def of_newest(self, run: Run, messages: Sequence[Message]) -> dict[int, ToolMessage]:
        """Move the newest results that are over the limit, or together over half the window."""
        results: dict[int, ToolMessage] = {}
        for index in reversed(range(len(messages))):
            if isinstance(message := messages[index], AssistantMessage):
                break
            if isinstance(message, ToolMessage) and _can_move(message):
                results[index] = message
        sizes = {index: estimate_tokens(split_text(one)[0]) for index, one in results.items()}
        limit = self._limit
        if window := run.agent and run.agent.model.context_window:
            staying = [size for size in sizes.values() if size <= limit]
            if sum(staying) > window // 2:
                limit = min(limit, max(_PREVIEW_TOKENS, fair_share(staying, window // 2)))
        large = (index for index, size in sizes.items() if size > limit)
        return {n: moved for n in large if (moved := self._move(run, results[n], limit))}

    def after_overflow(self, run: Run) -> Callable[[ToolMessage, int], ToolMessage]:
        """A function that shortens a result for one request. A move changes the history too."""
        moved: dict[int, ToolMessage] = {}

        def shorten(result: ToolMessage, tokens: int) -> ToolMessage:
            history = run.state["messages"]
            # A hook may have changed the request's copy, and that must not enter the history.
            is_movable = tokens >= _PREVIEW_TOKENS and _can_move(result) and result in history
            if is_movable and (preview := self._move(run, result, tokens)):
                run.update(messages=[preview if one == result else one for one in history])
                moved[id(result)] = preview
            return cut(moved.get(id(result), result), tokens)

        return shorten

    def _move(self, run: Run, result: ToolMessage, limit: int) -> ToolMessage | None:
        text, others = split_text(result)
        try:
            data = encoded(text, self._max_bytes)
            path = f"{FOLDER}/{sha256(data).hexdigest()[:16]}.txt"
            self._storage.write_private(run, path, data)
        except Refused as error:
            logger.warning("A result of %s stays in the history: %s", result.name, error)
            return None
        size = min(1000, limit // 4 + 1)
        preview = (
            f"{_MOVED} All {len(text):,} characters are in the file {path}: use read_file. "
            f"Its start and its end follow.]\n{text[:size]}\n[...]\n{text[-size:]}"
        )
        return result.replace(content=[preview, *others] if others else preview)


def _can_move(result: ToolMessage) -> bool:
    return result.name != "read_file" and not result.text.startswith(_MOVED)
