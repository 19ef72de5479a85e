"""Telling a batch in which most items fail from one with some bad items."""

from __future__ import annotations

from collections import deque

from ._items import BatchStoppedError

_ENOUGH = 20  # fewer outcomes than this say nothing


class Failures:
    """The share of failures among the latest outcomes."""

    def __init__(self, limit: float, concurrency: int) -> None:
        self._limit = limit
        self._latest: deque[bool] = deque(maxlen=max(100, 2 * concurrency))
        self._count = 0
        self._last: Exception | None = None

    def note(self, error: Exception | None) -> None:
        if len(self._latest) == self._latest.maxlen:
            self._count -= self._latest[0]
        self._latest.append(error is not None)
        if error is not None:
            self._count += 1
            self._last = error

    @property
    def too_many(self) -> bool:
        return len(self._latest) >= _ENOUGH and self._count > self._limit * len(self._latest)

    def check(self) -> None:
        if self.too_many:
            raise BatchStoppedError(
                f"Stopped early: {self._count} of the last {len(self._latest)} items failed, "
                f"the latest with {type(self._last).__name__}: {self._last}"
            ) from self._last
