"""The waits that 429s have asked for."""

from __future__ import annotations

from collections.abc import Hashable

from .._clock import now


class Holds:
    def __init__(self) -> None:
        self._until: dict[Hashable, float] = {}

    def extend(self, target: Hashable, seconds: float) -> None:
        time = now()
        self._until = {other: until for other, until in self._until.items() if until > time}
        self._until[target] = max(self._until.get(target, time), time + seconds)

    def left(self, target: Hashable) -> float:
        until = self._until.get(target)
        left = 0.0 if until is None else until - now()
        return left if left > 1e-6 else 0.0
