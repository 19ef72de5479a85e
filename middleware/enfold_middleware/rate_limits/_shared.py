"""The back end across processes: counts that live in Redis or Valkey."""

from __future__ import annotations

import os
import random
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from hashlib import sha256

import anyio
import msgspec
from anyio.lowlevel import checkpoint_if_cancelled

from enfold import run_to_end

from . import _scripts
from ._errors import LimiterUnavailableError
from ._holds import Holds
from ._permit import Limits, Permit
from ._redis import Connection, Refused

_SLOT_POLL = 0.01, 0.03  # seconds between looks for a free slot
_LONGEST_SLEEP = 0.25  # another process may refund tokens at any time
_PATIENCE = 1.0  # how long the server keeps the place of a waiter that does not ask again


class SharedMeter:
    def __init__(self, connection: Connection, limits: Limits, key: Hashable, holds: Holds) -> None:
        self._connection, self._limits, self._holds = connection, limits, holds
        self._prefix = f"enfold:limit:{connection.backend.name}"
        self._key = _digest(key)

    async def take(self, permit: Permit) -> None:
        try:
            while (seconds := await self._try(permit)) > 0:  # noqa: ASYNC110 - the count is remote
                await anyio.sleep(min(seconds, _LONGEST_SLEEP))
        except LimiterUnavailableError as error:
            if self._connection.backend.on_outage == "error" or isinstance(error, Refused):
                raise
            await permit.lane.meter.take(permit)

    async def settle(self, permit: Permit, tokens: float, hold: float) -> None:
        await self._adjust(permit, 0, tokens - permit.tokens, hold)

    async def _try(self, permit: Permit) -> float:
        try:
            # To the end, or a cancelled caller would not know what it has to give back.
            seconds = await run_to_end(self._ask, permit)
            await checkpoint_if_cancelled()
        except BaseException:
            if permit.paid_to is self:
                permit.paid_to = None
                await self._adjust(permit, -1, -permit.tokens, 0)
            raise
        return seconds

    async def _ask(self, permit: Permit) -> float:
        """Take the permit or set a hold; or else say how long to wait."""
        connection, keys = self._connection, self._keys(permit)
        owns_slot = self._limits.max_concurrent and permit.slot[0] is permit
        lease = os.urandom(8).hex() if owns_slot else ""
        needs, microseconds = await connection.run(
            _scripts.TAKE,
            keys,
            **vars(self._limits),
            tokens=permit.tokens,
            lease=lease,
            lease_time=connection.backend.lease,
            waiter=f"{connection.identity}:{id(permit.lane)}",
            patience=_PATIENCE,
        )
        if needs == "rate":
            return float(microseconds / 1e6)
        if needs == "hold":
            self._holds.extend(permit.target, microseconds / 1e6)
        elif needs == "slot":
            self._holds.extend(permit.lane, random.uniform(*_SLOT_POLL))
        else:
            permit.paid_to, permit.lease = self, lease
            if lease:
                connection.leases[lease] = keys
        return 0.0

    async def _adjust(self, permit: Permit, requests: int, tokens: float, hold: float) -> None:
        lease, permit.lease = permit.lease, ""
        self._connection.leases.pop(lease, None)
        tokens = tokens if self._limits.token_rate else 0
        if not (requests or tokens or lease or hold):
            return
        changes = {"requests": requests, "tokens": tokens, "lease": lease, "hold": hold}
        script = partial(
            self._connection.run,
            _scripts.SETTLE,
            self._keys(permit),
            **vars(self._limits),
            **changes,
        )
        with suppress(LimiterUnavailableError):  # the reply stands, and the lease will expire
            await run_to_end(script)  # a cancelled call must still give its slot back

    def _keys(self, permit: Permit) -> tuple[str, ...]:
        own = [f"{self._prefix}:{self._key}:{part}" for part in ("buckets", "slots", "waiters")]
        return (*own, f"{self._prefix}:{_digest(permit.target_name)}:hold")


def _digest(key: Hashable) -> str:
    try:
        return sha256(msgspec.json.encode(key, order="deterministic")).hexdigest()[:32]
    except TypeError:
        raise TypeError(
            f"A shared limit's key must be the same in every process, which a "
            f"{type(key).__name__} is not. Return a string, a number or a tuple of those."
        ) from None
