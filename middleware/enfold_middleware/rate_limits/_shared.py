"""The back end across processes: counts that live in Redis or Valkey."""

from __future__ import annotations

import os
import random
from collections.abc import Hashable
from hashlib import sha256

import anyio
import msgspec
from anyio.lowlevel import checkpoint_if_cancelled

from enfold import run_to_end

from .._clock import now
from . import _scripts
from ._errors import LimiterUnavailableError
from ._permit import Holds, Limits, Permit
from ._redis import Connection, CredentialsError

_SLOT_POLL = 0.01, 0.03  # seconds between looks for a free slot
_LONGEST_SLEEP = 0.25  # another process may refund tokens at any time
_WAITER_TTL = 1.0  # how long the server keeps the place of a waiter that does not ask again


class SharedMeter:
    def __init__(
        self, connection: Connection, limits: Limits, key: Hashable, target: str, holds: Holds
    ) -> None:
        self._connection, self._limits, self._holds = connection, limits, holds
        prefix, digest = connection.prefix, _digest(key)
        own = [f"{prefix}:{digest}:{part}" for part in ("buckets", "slots", "waiters")]
        self._keys = (*own, f"{prefix}:{_digest(target)}:hold", f"{prefix}:members")
        self._in_outage = False  # whether the permit was taken without the server

    async def take(self, permit: Permit) -> None:
        while (seconds := await self._try(permit)) > 0:
            permit.queue.ready_at = now() + seconds
            await anyio.sleep(min(seconds, _LONGEST_SLEEP))

    async def settle(self, permit: Permit, tokens: float, hold: float) -> None:
        # The local bucket keeps count all along, or an outage would grant a minute's tokens anew.
        owed = tokens - permit.tokens if self._in_outage else tokens
        if bucket := permit.queue.meter.tokens:
            bucket.drain(owed * self._members(), allow_debt=self._in_outage)
        await self._adjust(permit, 0, tokens - permit.tokens, hold)

    def delay(self, permit: Permit, ahead: int) -> float:
        rate = self._limits.request_rate
        return permit.queue.ready_at - now() + (ahead / rate if rate else 0)

    async def _try(self, permit: Permit) -> float:
        try:
            # Finish the request even if cancelled, or we would not know what to give back.
            seconds = await run_to_end(self._ask, permit)
            await checkpoint_if_cancelled()
        except BaseException:
            if permit.charged_to is self:
                permit.charged_to = None
                await self._adjust(permit, -1, -permit.tokens, 0)
            raise
        return seconds

    async def _ask(self, permit: Permit) -> float:
        """Take the permit or set a hold; or else say how long to wait."""
        connection, keys = self._connection, self._keys
        owns_slot = self._limits.max_concurrent and permit.slot[0] is permit
        lease = os.urandom(8).hex() if owns_slot else ""
        try:
            needs, microseconds = await connection.ask(
                _scripts.TAKE,
                keys,
                **vars(self._limits),
                tokens=permit.tokens,
                lease=lease,
                waiter=f"{connection.member.identity}:{id(permit.queue)}",
                patience=_WAITER_TTL,
            )
            self._in_outage = False
        except LimiterUnavailableError as error:
            if lease and error.__cause__ is not None:  # It was sent, and may have been granted.
                connection.end_later(lease, keys[1])
            if connection.backend.on_outage == "error" or isinstance(error, CredentialsError):
                raise
            lease = lease and os.urandom(8).hex()
            needs, microseconds = self._ask_locally(permit, bool(lease))
            self._in_outage = True
        if needs == "late":
            return _SLOT_POLL[0]
        if needs == "rate":
            return float(microseconds / 1e6)
        if needs == "hold":
            self._holds.extend(permit.target, microseconds / 1e6)
        elif needs == "slot":
            self._holds.extend(permit.queue, random.uniform(*_SLOT_POLL))
        else:
            permit.charged_to, permit.lease = self, lease
            if lease:
                connection.leases[lease] = keys[1]
        return 0.0

    def _ask_locally(self, permit: Permit, needs_slot: bool) -> tuple[str, float]:
        """Answer as the server would, from this process's share of the limits."""
        members = self._members()
        if needs_slot and permit.queue.busy_slots > max(1, self._limits.max_concurrent // members):
            return "slot", 0
        seconds = permit.queue.meter.take_share(permit, members)
        return "rate" if seconds else "", seconds * 1e6

    def _members(self) -> int:
        return max(1, self._connection.member.members)

    async def _adjust(self, permit: Permit, requests: int, tokens: float, hold: float) -> None:
        lease, permit.lease = permit.lease, ""
        self._connection.leases.pop(lease, None)
        if self._in_outage:  # The server was not charged, so it has nothing to refund.
            requests, tokens = 0, max(0.0, tokens)
        tokens = tokens if self._limits.token_rate else 0
        if not (requests or tokens or lease or hold):
            return
        changes = {"requests": requests, "tokens": tokens, "lease": lease, "hold": hold}
        keys = self._keys

        async def send() -> None:
            try:
                await self._connection.run(_scripts.SETTLE, keys, **vars(self._limits), **changes)
            except LimiterUnavailableError:  # The reply stands.
                if lease:
                    self._connection.end_later(lease, keys[1])

        await run_to_end(send)  # a cancelled call must still give its slot back


def _digest(key: Hashable) -> str:
    try:
        return sha256(msgspec.json.encode(key, order="deterministic")).hexdigest()[:32]
    except TypeError:
        raise TypeError(
            f"A shared limit's key must be the same in every process, which a "
            f"{type(key).__name__} is not. Return a string, a number or a tuple of those."
        ) from None
