"""What the parts of a rate limit pass among themselves."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import anyio

from .._clock import now

if TYPE_CHECKING:
    from ._queue import PermitQueue


@dataclass(frozen=True)
class Limits:
    """Rates are per second, and zero stands for no limit."""

    request_rate: float
    burst: float
    token_rate: float
    token_burst: float
    largest_request: float  # in tokens; what is over `token_burst` is left as a debt
    max_concurrent: int


@dataclass(eq=False, slots=True)
class Permit:
    """One call, from joining the queue to its end."""

    queue: PermitQueue
    target: Hashable  # the model or the tool, which a 429 holds back
    tokens: float
    # The call of the same queue inside which this one is made.
    parent: Permit | None
    # The other queues in which this call holds a slot.
    holding: frozenset[PermitQueue] = frozenset()
    # The enclosing calls that hold those slots.
    ancestors: tuple[Permit, ...] = ()
    run: object = None  # A tool call has a `Run` of its own, which tells it from those around it.
    sequence: int = 0
    woken: anyio.Event | None = None
    has_timer: bool = False
    slot: list[Permit] = field(default_factory=list)  # its owner, then those who borrow it
    charged_to: Meter | None = None
    lease: str = ""  # the slot's name at a shared back end
    started: float = 0.0


class Meter(Protocol):
    """Counts one key's requests and tokens. Its queue lets one caller at a time `take`."""

    async def take(self, permit: Permit) -> None:
        """Wait until the request and its tokens fit, take them, and set `charged_to`.

        If cancelled, take nothing. To have the permit stand aside, set a hold and return.
        """

    async def settle(self, permit: Permit, tokens: float, hold: float) -> None:
        """The call is over, and used `tokens`; `hold` is the wait that a 429 asked for."""

    def delay(self, permit: Permit, ahead: int) -> float:
        """Seconds until the rates allow this call, if `ahead` others go first."""


class Holds:
    """The waits that 429s have asked for."""

    def __init__(self) -> None:
        self._until: dict[Hashable, float] = {}

    def extend(self, target: Hashable, seconds: float) -> None:
        time = now()
        self._until = {other: until for other, until in self._until.items() if until > time}
        self._until[target] = max(self._until.get(target, time), time + seconds)

    def left(self, target: Hashable) -> float:
        until = self._until.get(target) if self._until else None
        left = 0.0 if until is None else until - now()
        return left if left > 1e-6 else 0.0
