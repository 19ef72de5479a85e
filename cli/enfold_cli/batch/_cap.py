"""The spending cap: whether one more row may start."""

from __future__ import annotations

from ._results import Result, Totals


class SpendingCap:
    """Holds rows back near the cap. It never cuts one short, as its cost is not yet known.

    Each row in flight is assumed to cost as much as the most expensive so far, and no more are in
    flight than have succeeded. So a job exceeds its cap by at most one row, unless rows become more
    expensive toward the end.
    """

    def __init__(self, totals: Totals, cost: float | None, tokens: int | None) -> None:
        self._totals = totals
        self._cost, self._tokens = cost, tokens
        self._most_cost, self._most_tokens = 0.0, 0
        self._succeeded = 0
        self._unpriced = totals.unpriced

    def note(self, result: Result) -> None:
        self._most_cost = max(self._most_cost, result.cost or 0)
        self._most_tokens = max(self._most_tokens, result.tokens)
        self._succeeded += result.error is None

    def reached(self) -> str | None:
        """Why no further row may start."""
        totals = self._totals
        if self._cost is not None and totals.unpriced > self._unpriced:
            return "A row called a model whose price is unknown, so --max-cost cannot be kept."
        if self._cost is not None and totals.cost >= self._cost:
            return f"Stopped at the cap of ${self._cost:g}. To go on, raise --max-cost."
        if self._tokens is not None and totals.tokens >= self._tokens:
            return f"Stopped at the cap of {self._tokens:,} tokens. To go on, raise --token-budget."
        return None

    def has_room(self, in_flight: int) -> bool:
        totals, rows = self._totals, in_flight + 1
        return not in_flight or (
            in_flight < self._succeeded
            and (self._cost is None or totals.cost + rows * self._most_cost <= self._cost)
            and (self._tokens is None or totals.tokens + rows * self._most_tokens <= self._tokens)
        )
