"""The spending cap: whether one more item may start."""

from __future__ import annotations

from typing import Any

from ..messages import Usage
from ..models import Model
from ..tokens import cost_of
from ._items import BatchItem, CapReachedError


def listed_price(model: Model, usage: Usage) -> float | None:
    return cost_of(usage, model)


class SpendingCap:
    """Holds items back near the cap. It never cuts one short, as its cost is not yet known.

    Each item in flight is assumed to cost as much as the most expensive so far, and no more are in
    flight than have succeeded. So a batch exceeds its cap by at most one item, unless items become
    more expensive toward the end.

    With a `batched` model each step up takes hours, so each success allows 30 items in flight.
    """

    def __init__(self, max_cost: float | None, token_budget: int | None, batched: bool) -> None:
        self.cost, self.tokens = 0.0, 0  # spent so far
        self._max_cost, self._token_budget = max_cost, token_budget
        self._most_cost, self._most_tokens = 0.0, 0
        self._succeeded, self._growth = 0, 30 if batched else 1
        self._unpriced = False

    def note(self, item: BatchItem[Any]) -> None:
        cost, tokens = item.cost or 0, item.usage.total_tokens
        self.cost, self.tokens = self.cost + cost, self.tokens + tokens
        self._most_cost = max(self._most_cost, cost)
        self._most_tokens = max(self._most_tokens, tokens)
        self._succeeded += item.error is None
        self._unpriced |= item.cost is None and tokens > 0

    def has_room(self, in_flight: int) -> bool:
        """Whether another item may start now. If none ever may, this raises."""
        max_cost, budget, items = self._max_cost, self._token_budget, in_flight + 1
        if max_cost is not None and self._unpriced:
            raise CapReachedError(
                "A model whose price is unknown was called, so max_cost cannot be kept."
            )
        if max_cost is not None and self.cost >= max_cost:
            raise CapReachedError(f"Stopped at the cap of ${max_cost:g}. To go on, raise max_cost.")
        if budget is not None and self.tokens >= budget:
            raise CapReachedError(
                f"Stopped at the cap of {budget:,} tokens. To go on, raise token_budget."
            )
        return not in_flight or (
            in_flight < self._growth * self._succeeded
            and (max_cost is None or self.cost + items * self._most_cost <= max_cost)
            and (budget is None or self.tokens + items * self._most_tokens <= budget)
        )
