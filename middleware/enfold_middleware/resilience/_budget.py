"""A bound on retries that many calls share."""

from __future__ import annotations

import math

from .._clock import now
from .._options import check_numbers


class RetryBudget:
    """Lets recent retries number `minimum`, plus `ratio` of the recent calls.

    Pass one as `budget=` to several middleware or agents. In an outage the load then grows by
    `ratio`, where it would grow by `max_retries` times. Counts fade over about `window` seconds.
    """

    def __init__(self, ratio: float = 0.2, *, minimum: float = 10, window: float = 10.0) -> None:
        check_numbers(ratio=ratio, minimum=minimum, zero=True, none=False)
        check_numbers(window=window, none=False)
        self._ratio, self._minimum, self._window = ratio, minimum, window
        self._balance = 0.0
        self._updated = 0.0

    def __getstate__(self) -> dict[str, float]:
        """A copy starts afresh: another machine has another clock."""
        return vars(self) | {"_balance": 0.0, "_updated": 0.0}

    def deposit(self) -> None:
        """Count a call that is not a retry."""
        self._decay()
        self._balance += self._ratio

    def withdraw(self) -> bool:
        """Count a retry, if the budget has room for one."""
        self._decay()
        allowed = self._minimum + self._balance >= 1 - 1e-9
        self._balance -= allowed
        return allowed

    def _decay(self) -> None:
        elapsed = max(0.0, now() - self._updated)
        self._balance *= math.exp(-elapsed / self._window)
        self._updated += elapsed


def check_budget(budget: object) -> None:
    if not isinstance(budget, RetryBudget | None):
        raise TypeError(f"budget is {budget!r}. Give a RetryBudget.")
