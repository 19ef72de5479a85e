"""What the simulated provider does with a request: its limits, its faults and its counts."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from ._models import Answer

Fault = int | str
_NAMED_FAULTS = ("stall", "cut", "refusal")
_LIMITS = ("requests_per_minute", "tokens_per_minute", "max_concurrent", "burst", "token_burst")


class Behaviour(Struct, frozen=True, kw_only=True):
    reply: str | Callable[[dict[str, Any]], Answer] | None = None
    latency: float | Sequence[float] = 0.0
    chunk_delay: float = 0.0
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_concurrent: int | None = None
    burst: float | None = None
    token_burst: float | None = None
    retry_after: bool | float = True
    faults: Mapping[Fault, float] | Sequence[Fault | None] = ()
    seed: int = 0
    batch_seconds: float = 0.0
    batch_expiry: float = 24 * 3600
    batch_queue: int | None = None
    batch_faults: Sequence[Fault | None] = ()

    def __post_init__(self) -> None:
        if not (0 <= self.batch_seconds < math.inf and 0 < self.batch_expiry < 1e9):
            raise ValueError("batch_seconds is from zero up, and batch_expiry is above zero.")
        for name in (*_LIMITS, "batch_queue"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} is {value!r}. Give a number above zero, or None.")
        delays = (*self.latency_range, self.chunk_delay, self.retry_after)
        if len(delays) != 4 or not all(0 <= delay < math.inf for delay in delays):
            raise ValueError(
                "latency, chunk_delay and retry_after are seconds, from zero up. "
                "latency may also be a pair: the least and the most."
            )
        if "refusal" in self.batch_faults:
            raise ValueError('Only a request can be refused. Put "refusal" in faults.')
        for fault in (*self.faults, *self.batch_faults):
            if fault not in (None, *_NAMED_FAULTS) and fault not in range(400, 600):
                raise ValueError(
                    f"Unknown fault {fault!r}. Give an HTTP status from 400 to 599, or one of: "
                    f"{', '.join(_NAMED_FAULTS)}."
                )
        shares = self.faults.values() if isinstance(self.faults, Mapping) else ()
        if not all(share >= 0 for share in shares) or math.fsum(shares) > 1 + 1e-9:
            raise ValueError("The faults' shares are fractions of all requests: 1 at most in all.")

    @property
    def latency_range(self) -> Sequence[float]:
        return self.latency if isinstance(self.latency, Sequence) else (self.latency,) * 2


class Stats(Struct):
    """What the provider has seen so far."""

    requests: int = 0
    answered: int = 0
    throttled: int = 0
    """Requests that were over a limit. An injected 429 is among the `faults` instead."""
    faults: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    connections: int = 0
    seconds: float = 0.0
    """From the first request to the latest one that was within the limits."""
    batches: int = 0
    """Batches that were accepted. Their requests are in none of the counts above but `faults`."""
    batched: int = 0
    """Requests in batches that have been answered, and so billed."""
    batched_again: int = 0
    """Those of them that are equal to an earlier one."""


class _Allowance:
    """Refills evenly up to its size, and starts full."""

    def __init__(self, per_minute: float, size: float) -> None:
        self.size = self.left = size
        self._rate = per_minute / 60
        self._updated = time.monotonic()

    def seconds_until(self, amount: float, now: float) -> float:
        self.left = min(self.size, self.left + (now - self._updated) * self._rate)
        self._updated = now
        return (amount - self.left) / self._rate


class Meter:
    """The provider's side of the limits. It shares no code with `RateLimit`, which it checks."""

    def __init__(self, behaviour: Behaviour) -> None:
        self.stats = Stats()
        self._behaviour = behaviour
        self._random = random.Random(behaviour.seed)
        self._script = iter(behaviour.faults)
        self._started = 0.0
        self._allowances: dict[str, _Allowance] = {}
        if rate := behaviour.requests_per_minute:
            self._allowances["requests"] = _Allowance(rate, max(1, behaviour.burst or rate / 60))
        if rate := behaviour.tokens_per_minute:
            self._allowances["tokens"] = _Allowance(rate, behaviour.token_burst or rate)

    def never_fits(self, tokens: int) -> bool:
        return "tokens" in self._allowances and tokens > self._allowances["tokens"].size

    def admit(self, tokens: int) -> tuple[str, float] | None:
        """Charge a request, or else give the limit that it is over and the seconds to wait."""
        stats, now = self.stats, time.monotonic()
        self._started = self._started or now
        costs = {"requests": 1, "tokens": tokens}
        waits = {
            name: one.seconds_until(costs[name], now) for name, one in self._allowances.items()
        }
        if stats.in_flight >= (self._behaviour.max_concurrent or math.inf):
            waits["concurrent requests"] = max(0.001, *self._behaviour.latency_range)
        if waits and (worst := max(waits.items(), key=lambda item: item[1]))[1] > 0:
            stats.throttled += 1
            return worst
        for name, one in self._allowances.items():
            one.left -= costs[name]
        stats.tokens += tokens
        stats.seconds = now - self._started
        return None

    def next_latency(self) -> float:
        return self._random.uniform(*self._behaviour.latency_range)

    def next_fault(self) -> Fault | None:
        faults = self._behaviour.faults
        if isinstance(faults, Mapping):
            shares = [*faults.values(), max(0.0, 1 - sum(faults.values()))]
            fault = self._random.choices([*faults, None], shares)[0]
        else:
            fault = next(self._script, None)
        if fault is not None:
            self.stats.faults[str(fault)] = self.stats.faults.get(str(fault), 0) + 1
        return fault
