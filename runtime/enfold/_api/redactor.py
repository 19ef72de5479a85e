"""Keeping the values that a guard hides out of stored pauses."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .run import Run


class Redactor(ABC):
    """Set as the `redactor` of a guard that gives tools values which the store must not have.

    A pause stores a question, a hash of its key and then an answer, and the hooks and the tool
    inside the guard can put such a value into any of them. By default, questions and answers are
    stored with placeholders. Override `store_answer` and `read_answer` to encrypt answers instead.
    """

    @abstractmethod
    def values(self, run: Run) -> Mapping[str, str]:
        """The hidden values, by the placeholder that stands for each."""

    @abstractmethod
    def store_key(self, key: str, run: Run) -> str:
        """A keyed hash of `key`, such as an HMAC, that is the same in every process.

        A plain hash would not do: for a short value, it is reversed by trying every candidate.
        """

    async def store_question(self, data: Any, run: Run) -> Any:
        """What to store of the payload, or the error, with which a tool call pauses."""
        return _replaced(data, {value: name for name, value in self.values(run).items()})

    async def store_answer(self, answer: Any, run: Run) -> Any:
        """What to store of an answer. `read_answer` must undo it."""
        return _replaced(answer, {value: name for name, value in self.values(run).items()})

    def read_answer(self, stored: Any, run: Run) -> Any:
        """The answer that the hook or the tool gets, from what `store_answer` returned."""
        return _replaced(stored, self.values(run))


def _replaced(data: Any, texts: Mapping[str, str]) -> Any:
    """JSON data with each key of `texts` replaced by its value, the longest first."""
    if not any(texts):
        return data
    pattern = re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len)[::-1])))

    def replace(part: Any) -> Any:
        if isinstance(part, str):
            return pattern.sub(lambda match: texts[match[0]], part)
        if isinstance(part, list | tuple):
            return [replace(item) for item in part]
        if isinstance(part, dict):
            return {replace(key): replace(value) for key, value in part.items()}
        return part

    return replace(data)
