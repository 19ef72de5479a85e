"""The back ends within one process: aiolimiter for requests on asyncio, else an anyio bucket."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import anyio

from .._clock import now
from ._permit import Limits, Permit

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

_TICK = 1e-6  # a shorter wait is rounding, and a clock might not move by so little


class Bucket:
    """Refills evenly, and starts full. Unlike aiolimiter's, it takes refunds and allows debt."""

    def __init__(self, rate: float, size: float) -> None:
        self._rate, self.size = rate, size
        self._level, self._updated = size, now()
        self._refunded: anyio.Event | None = None

    def add(self, amount: float, time: float) -> None:
        level = self._level
        if time > self._updated:
            level = min(self.size, level + (time - self._updated) * self._rate)
            self._updated = time
        self._level = level + amount if amount < 0 else min(self.size, level + amount)
        if amount > 0 and self._refunded is not None:
            self._refunded.set()

    def seconds_until(self, amount: float) -> float:
        self.add(0, now())
        return (amount - self._level) / self._rate

    def has(self, amount: float) -> bool:
        """Time only fills a bucket, so one that had enough needs no look at the clock."""
        return self._level >= amount or self.seconds_until(amount) <= _TICK

    async def wait_for(self, amount: float) -> None:
        """For one waiter at a time."""
        while not self.has(amount):
            self._refunded = anyio.Event()
            try:
                with anyio.move_on_after(self.seconds_until(amount)):
                    await self._refunded.wait()
            finally:
                self._refunded = None

    def drain(self, amount: float, *, allow_debt: bool) -> None:
        self.add(0, time := now())
        self.add(-amount if allow_debt else -min(amount, max(0.0, self._level)), time)


class LocalMeter:
    def __init__(self, limits: Limits, limiter: AsyncLimiter | None = None) -> None:
        self._given = limiter
        self._requests = Bucket(limits.request_rate, limits.burst) if limits.request_rate else None
        self.tokens = Bucket(limits.token_rate, limits.token_burst) if limits.token_rate else None
        self._loop = _asyncio_loop()
        self._own: AsyncLimiter | None = None
        if self._loop and limits.request_rate:
            from aiolimiter import AsyncLimiter

            # Its first argument is also its burst, so the period is scaled to fit.
            self._own = AsyncLimiter(limits.burst, limits.burst / limits.request_rate)

    def has_room(self, permit: Permit) -> bool:
        """Whether `take` is sure not to wait."""
        if self._given is not None or (self.tokens and not self.tokens.has(permit.tokens)):
            return False
        if not self._requests or self._requests.has(2):  # enough, however aiolimiter rounds
            return True
        limiter = self._own_limiter()
        return self._requests.has(1) if limiter is None else limiter.has_capacity()

    def _own_limiter(self) -> AsyncLimiter | None:
        # An AsyncLimiter is tied to one loop. The bucket counts the same requests, so it can take
        # over if the limit is later used on another loop.
        if self._own is not None and self._loop is not _asyncio_loop():
            self._own = self._loop = None
        return self._own

    async def take(self, permit: Permit) -> None:
        if self.tokens and not self.tokens.has(permit.tokens):
            await self.tokens.wait_for(permit.tokens)
        # Take the request last, since aiolimiter cannot give back what it has granted.
        if self._given is not None and _asyncio_loop() is None:
            raise RuntimeError(
                "An AsyncLimiter works on asyncio only. On trio, give requests_per_minute."
            )
        if limiter := self._given or self._own_limiter():
            await limiter.acquire()
        elif self._requests:
            await self._requests.wait_for(1)
        permit.started, permit.charged_to = now(), self
        if self._requests:
            self._requests.add(-1, permit.started)
        if self.tokens:
            self.tokens.add(-permit.tokens, permit.started)

    async def settle(self, permit: Permit, tokens: float, hold: float) -> None:
        if self.tokens:
            # A refund comes to the same whenever it is counted, so it needs no look at the clock.
            time = now() if tokens > permit.tokens else permit.started
            self.tokens.add(permit.tokens - tokens, time)

    def delay(self, permit: Permit, ahead: int) -> float:
        needs = (self._requests, 1 + ahead), (self.tokens, permit.tokens * (1 + ahead))
        return max((bucket.seconds_until(n) for bucket, n in needs if bucket), default=0.0)

    def take_share(self, permit: Permit, members: int) -> float:
        """Take the permit as one of `members` that split the limits; or else say how long to wait.

        Each call costs that many times as much, and what no bucket holds is left as a debt.
        """
        needs = (self._requests, members), (self.tokens, members * permit.tokens)
        costs = [(bucket, cost) for bucket, cost in needs if bucket]
        waits = (bucket.seconds_until(min(cost, bucket.size)) for bucket, cost in costs)
        if (seconds := max(waits, default=0.0)) > _TICK:
            return seconds
        for bucket, cost in costs:
            bucket.add(-cost, now())
        return 0.0

    def is_full(self) -> bool:
        return all(bucket.has(bucket.size) for bucket in (self._requests, self.tokens) if bucket)


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    return loop if asyncio.current_task(loop) else None
