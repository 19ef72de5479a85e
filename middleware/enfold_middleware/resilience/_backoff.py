"""Whether to try again, and after how long."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio

from .._clock import advised_delay
from .._options import check_count, check_numbers
from ._budget import RetryBudget, check_budget
from ._matching import Matcher, error_types, is_one_of, is_transient, matcher

_random = random.SystemRandom()  # seeded or forked workers must not retry in step


@dataclass(frozen=True)
class Backoff:
    max_retries: int
    initial_delay: float
    backoff_factor: float
    max_delay: float
    jitter: bool
    max_retry_after: float
    budget: RetryBudget | None

    def __post_init__(self) -> None:
        check_count("max_retries", self.max_retries, 0)
        delays = ("initial_delay", "backoff_factor", "max_delay", "max_retry_after")
        check_numbers(zero=True, none=False, **{name: getattr(self, name) for name in delays})
        check_budget(self.budget)

    def count_call(self) -> None:
        if self.budget is not None:
            self.budget.deposit()

    def delay(self, attempts: int, error: Exception) -> float | None:
        """Seconds until the next attempt. None means give up, and a note on `error` says why."""
        advised = advised_delay(error)
        try:
            delay = self.initial_delay * float(self.backoff_factor or 1) ** (attempts - 1)
        except OverflowError:
            delay = self.initial_delay and self.max_delay
        delay = min(delay, self.max_delay)
        if self.jitter:
            delay = _random.uniform(0.75 * delay, min(1.25 * delay, self.max_delay))
            delay = max(delay, advised * _random.uniform(1, 1.25))
        delay = max(delay, advised)
        if attempts > self.max_retries:
            reason = "max_retries allows no more"
        elif advised > self.max_retry_after:
            reason = f"the advised wait of {advised:g} s is over max_retry_after"
        elif anyio.current_time() + delay >= anyio.current_effective_deadline():
            reason = "the next would start after the deadline"
        elif self.budget is not None and not self.budget.withdraw():
            reason = "the retry budget is spent"
        else:
            return delay
        error.add_note(f"Gave up after {attempts} attempt(s): {reason}.")
        return None


def read_retry_on(given: Matcher | None) -> Callable[[Exception], bool]:
    if given is None:
        return is_transient
    if (types := error_types("retry_on", given)) is None:
        return matcher("retry_on", given)
    return partial(_is_named, types)


def _is_named(types: tuple[type[Exception], ...], error: Exception) -> bool:
    """Whether `retry_on` covers the error. One that is not retryable must be named exactly.

    So naming ModelError does not retry a wrong key, but naming AuthError does.
    """
    return is_one_of(types, error) and (type(error) in types or getattr(error, "retryable", True))
