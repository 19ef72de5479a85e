"""Finding a limit that nobody has stated, as TCP does: grow until refused, then give way."""

from __future__ import annotations

import math

import anyio

from ..resilience._clock import now

_START = 4.0
_SMALLEST = 1e-3
_GIVE_WAY = 0.88
_CALM_CALLS = 150  # the fewest calls between two probes of the limit


class Window:
    """How many calls may be in flight. Their starts are spread over the time that one takes.

    The size may be under one: quick calls can exceed a rate even one at a time.
    """

    def __init__(self, most: float) -> None:
        self._most = most
        self._size = min(_START, most)
        self._latency = 0.0
        self._due = -math.inf
        self._cut_at = -math.inf
        self._successes = 0  # of calls that started since the last cut
        self._period = 0.0  # successes in which to grow back to where the last 429 came

    @property
    def slots(self) -> int:
        return max(1, round(self._size))

    async def pace(self) -> None:
        gap = self._latency / self._size
        self._due = max(self._due + gap, now() - gap)  # a late start is made up for, once
        if (wait := self._due - now()) > 0:
            try:
                await anyio.sleep(wait)
            except BaseException:
                self._due -= gap
                raise

    def succeeded(self, started: float, *, in_demand: bool) -> None:
        took = max(now() - started, 1e-4)
        self._latency += (took - self._latency) * (0.05 if self._latency else 1)
        self._successes += started >= self._cut_at
        if not in_demand:
            return  # a size that is not used has not been proved
        if not self._period:
            self._size += 0.5
        else:  # slowly near the last limit, and ever faster once that seems to be gone
            haste = max(1.0, self._successes / self._period) ** 3
            self._size += min(0.5, self._size * (1 - _GIVE_WAY) * haste / self._period)
        self._size = min(self._size, self._most)

    def throttled(self, started: float, hold: float, in_flight: int) -> None:
        if started <= self._cut_at:
            return  # it left before the last cut, so it is old news
        size = min(self._size, in_flight)
        if self._period and self._latency:
            # Little's law: what the provider has accepted since the last cut, as a size.
            accepted = self._successes + in_flight - 1
            size = min(size, max(size / 2, accepted * self._latency / (now() - self._cut_at)))
        self._size = max(_SMALLEST, size * _GIVE_WAY)
        # Each probe costs a hold, so the longer that is, the rarer they should be.
        calls_in_hold = hold * self._size / self._latency if self._latency else 0
        self._period = max(_CALM_CALLS, 5 * self._size, 10 * calls_in_hold)
        self._cut_at, self._successes = now(), 0
