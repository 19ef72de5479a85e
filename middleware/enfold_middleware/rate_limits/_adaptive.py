"""Finding an unknown concurrency limit as TCP does: increase until refused, then decrease."""

from __future__ import annotations

import math

import anyio

from .._clock import now

_START = 4.0
_SMALLEST = 1e-3
_FASTEST_DOUBLING = 0.2  # seconds; a provider's burst allowance hides an overshoot for a while
_CUTS = (0.9, 0.8, 0.65, 0.5)  # deeper for each 429 that follows closely on the last
_MIN_PROBE_INTERVAL = 120  # the fewest calls between two probes of the limit
_CALLS_PER_429 = 30
_PACE = 1.15  # above one, so that uneven calls leave no slot idle


class AdaptiveLimit:
    """How many calls may be in flight. Their starts are spread over the time that one takes.

    The size may be under one: quick calls can exceed a rate even one at a time.
    """

    def __init__(self, most: float) -> None:
        self._most = most
        self._size = min(_START, most)
        self._latency = 0.0
        self._samples = 0
        self._due = -math.inf
        self._cut_at = -math.inf
        self._streak = 0
        self._successes = 0  # since the last cut
        self._period = 0.0  # successes in which to grow back from a shallow cut

    @property
    def slots(self) -> int:
        return max(1, round(self._size))

    async def pace(self) -> None:
        catch_up = min(max(self._latency / 4, 0.02), 0.25)  # for starts that came late
        due = max(self._due + self._latency / self._size / _PACE, now() - catch_up)
        if (wait := due - now()) > 0:
            await anyio.sleep(wait)
        self._due = due

    def succeeded(self, started: float, *, in_demand: bool) -> None:
        self._samples = min(self._samples + 1, 50)
        self._latency += (max(now() - started, 1e-3) - self._latency) / self._samples
        self._successes += started > self._cut_at
        if not in_demand:
            # With no call waiting, a success says nothing about a larger size.
            return
        step = min(1.0, self._latency / _FASTEST_DOUBLING)
        # Grow slowly near the last limit, and faster the longer no 429 arrives.
        if self._period:
            speedup = max(1.0, self._successes / self._period) ** 3
            step = min(step, self._size * (1 - _CUTS[self._streak]) * speedup / self._period)
        self._size = min(self._size + step, self._most)

    def throttled(self, started: float, hold: float, in_flight: int) -> None:
        if started <= self._cut_at:
            # This call started before the last cut, so it calls for no further one. It does show
            # that a probe costs several 429s, so probe less often.
            self._period += _CALLS_PER_429
            return
        too_soon = self._successes < min(self._period / 4, _MIN_PROBE_INTERVAL)
        self._streak = min(self._streak + 1, len(_CUTS) - 1) if too_soon else 0
        self._size = max(_SMALLEST, min(self._size, in_flight) * _CUTS[self._streak])
        # Each probe costs a hold, so the longer that is, the rarer they should be.
        calls_in_hold = hold * self._size / self._latency if self._latency else 0
        self._period = max(_MIN_PROBE_INTERVAL, 4 * self._size, 15 * calls_in_hold)
        self._cut_at, self._successes = now(), 0
