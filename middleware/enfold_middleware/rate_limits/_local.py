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
        self._rate, self._size = rate, size
        self._level, self._updated = size, now()
        self._refunded: anyio.Event | None = None

    def add(self, amount: float) -> None:
        elapsed = max(0.0, now() - self._updated)
        self._updated += elapsed
        self._level = min(self._size, min(self._size, self._level + elapsed * self._rate) + amount)
        if amount > 0 and self._refunded is not None:
            self._refunded.set()

    def seconds_until(self, amount: float) -> float:
        self.add(0)
        return (amount - self._level) / self._rate

    async def wait_for(self, amount: float) -> None:
        """For one waiter at a time."""
        while (seconds := self.seconds_until(amount)) > _TICK:
            self._refunded = anyio.Event()
            try:
                with anyio.move_on_after(seconds):
                    await self._refunded.wait()
            finally:
                self._refunded = None

    def drain(self, amount: float) -> None:
        """Take up to `amount`, without going into debt."""
        self.add(0)
        self.add(-min(amount, max(0.0, self._level)))

    def is_full(self) -> bool:
        return self.seconds_until(self._size) <= _TICK


class LocalMeter:
    def __init__(self, limits: Limits, limiter: AsyncLimiter | None = None) -> None:
        self._limits, self._given = limits, limiter
        self._requests = Bucket(limits.request_rate, limits.burst) if limits.request_rate else None
        self._tokens = Bucket(limits.token_rate, limits.token_burst) if limits.token_rate else None
        self._loop = _asyncio_loop()
        self._own: AsyncLimiter | None = None
        if self._loop and limits.request_rate:
            from aiolimiter import AsyncLimiter

            # Its first argument is also its burst, so the period is scaled to fit.
            self._own = AsyncLimiter(limits.burst, limits.burst / limits.request_rate)

    async def take(self, permit: Permit) -> None:
        if self._tokens:
            await self._tokens.wait_for(permit.tokens)
        # Take the request last, since aiolimiter cannot give back what it has granted.
        await self._pace()
        if self._tokens:
            self._tokens.add(-permit.tokens)
        permit.charged_to = self

    async def _pace(self) -> None:
        if self._given is not None:
            if _asyncio_loop() is None:
                raise RuntimeError(
                    "An AsyncLimiter works on asyncio only. On trio, give requests_per_minute."
                )
            await self._given.acquire()
        elif self._requests:
            # An AsyncLimiter is tied to one loop. The bucket counts the same requests, so it can
            # take over if the limit is later used on another loop.
            if self._own is not None and self._loop is _asyncio_loop():
                await self._own.acquire()
            else:
                self._own = self._loop = None
                await self._requests.wait_for(1)
            self._requests.add(-1)

    async def settle(self, permit: Permit, tokens: float, hold: float) -> None:
        if self._tokens:
            self._tokens.add(permit.tokens - tokens)

    def delay(self, permit: Permit, ahead: int) -> float:
        needs = (self._requests, 1 + ahead), (self._tokens, permit.tokens * (1 + ahead))
        return max((bucket.seconds_until(n) for bucket, n in needs if bucket), default=0.0)

    def take_share(self, permit: Permit, members: int) -> float:
        """Take the permit as one of `members` that split the limits; or else say how long to wait.

        Each call costs that many times as much, and what no bucket holds is left as a debt.
        """
        limits = self._limits
        costs = [
            (self._requests, members, limits.burst),
            (self._tokens, members * permit.tokens, limits.token_burst),
        ]
        waits = (bucket.seconds_until(min(cost, size)) for bucket, cost, size in costs if bucket)
        if (seconds := max(waits, default=0.0)) > _TICK:
            return seconds
        for bucket, cost, _ in costs:
            if bucket:
                bucket.add(-cost)
        return 0.0

    def charge(self, tokens: float, *, allow_debt: bool) -> None:
        if self._tokens and allow_debt:
            self._tokens.add(-tokens)
        elif self._tokens:
            self._tokens.drain(tokens)

    def is_full(self) -> bool:
        return all(bucket.is_full() for bucket in (self._requests, self._tokens) if bucket)


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return task.get_loop() if task else None
