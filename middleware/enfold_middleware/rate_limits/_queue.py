"""The queue of one key: who goes next, and how many go at once."""

from __future__ import annotations

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import count

import anyio

from .._clock import now
from ._adaptive import AdaptiveLimit
from ._errors import RateLimitWaitError
from ._local import LocalMeter
from ._permit import Holds, Meter, Permit


class PermitQueue:
    """Admits calls in order of arrival, and skips those that cannot start yet.

    Waiting calls are grouped by model and enclosing call. All calls of a group wait for the same
    things, so only the first of each has to be checked.

    A call that is made inside another may borrow the outer call's slot, so nesting cannot deadlock.
    Two queues could still deadlock: a subagent waits for a slot of queue B while its parent holds
    one of queue A, and the holder of B's slot waits for A. So that holder may borrow the parent's
    slot.
    """

    def __init__(
        self, meter: LocalMeter, holds: Holds, cap: float, adaptive: AdaptiveLimit | None
    ) -> None:
        self.meter = meter
        self._holds, self._cap, self._adaptive_limit = holds, cap, adaptive
        self._groups: dict[Hashable, OrderedDict[Permit, None]] = {}
        self._sequence = count()
        # Calls that may lend their slot, keyed by the queue in which a call inside them waits.
        self._offers: dict[PermitQueue, Counter[Permit]] = {}
        self.ready_at = 0.0
        """When a shared limit's rates will allow the next call, as far as this process knows."""
        self.busy_slots = 0
        self._at_meter = False
        self._thread = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._groups.values()))

    def is_local(self) -> bool:
        return self._thread == threading.get_ident()

    def is_idle(self) -> bool:
        return not self._groups and not self.busy_slots

    def is_free(self, permit: Permit) -> bool:
        """Whether the call has nothing to wait for, so that it may `take` without queueing."""
        self._check_thread()
        if self._groups or self._adaptive_limit or self.busy_slots >= self._cap:
            return False
        return not self._holds.left(permit.target) and self.meter.has_room(permit)

    async def enter(self, permit: Permit, meter: Meter, longest_hold: float) -> None:
        """Wait for the permit's turn, a slot and the meter. If this raises, nothing was taken."""
        self._check_thread()
        permit.sequence = next(self._sequence)
        place = permit.target, permit.parent, permit.holding
        group = self._groups.setdefault(place, OrderedDict())
        group[permit] = None
        for ancestor in permit.ancestors:
            ancestor.queue._offer(ancestor, self)
        try:
            while True:
                await self._wait_until_next(permit, group, longest_hold)
                await self.take(permit, meter)
                if permit.charged_to is not None and not self._holds.left(permit.target):
                    break
                await self.leave(permit)  # A 429 came meanwhile: give back, and keep the place.
            permit.started = now()
        finally:
            for ancestor in permit.ancestors:
                ancestor.queue._withdraw(ancestor, self)
            del group[permit]
            if not group:
                del self._groups[place]
            self._wake()

    async def leave(
        self, permit: Permit, tokens: float = 0, hold: float | None = None, succeeded: bool = False
    ) -> None:
        """`tokens` is what the call used, and `hold` the wait that its 429 asked for."""
        if hold is not None:
            self._holds.extend(permit.target, hold)
        if self._adaptive_limit is not None and hold is not None:
            self._adaptive_limit.throttled(permit.started, hold, self.busy_slots)
        elif self._adaptive_limit is not None and succeeded:
            self._adaptive_limit.succeeded(permit.started, in_demand=bool(self._groups))
        meter, permit.charged_to = permit.charged_to, None
        try:
            if meter is not None:
                await meter.settle(permit, tokens, hold or 0.0)
        finally:
            self._release_slot(permit)
            self._wake()

    async def _wait_until_next(
        self, permit: Permit, group: OrderedDict[Permit, None], longest: float
    ) -> None:
        while True:
            if (hold := self._holds.left(permit.target)) > longest:
                raise RateLimitWaitError(
                    f"Not called: after a 429, its calls are held back for {hold:.3g} s more.",
                    retry_after=hold,
                )
            # Read the hold before calling `_next`, so that a timer is still set for one that ends
            # in between.
            is_head, hold = next(iter(group)) is permit, self._held(permit)
            if is_head and not self._at_meter and self._next() is permit:
                return
            # No event marks the end of a hold, so the first call of a held group sets a timer.
            permit.woken, permit.has_timer = anyio.Event(), bool(is_head and hold)
            if is_head:
                # Another group may have been waiting for this call to go first.
                self._wake()
            if permit.has_timer:
                with anyio.move_on_after(hold):
                    await permit.woken.wait()
            else:
                await permit.woken.wait()

    async def take(self, permit: Permit, meter: Meter) -> None:
        """Take a slot and pass the meter, once it is the permit's turn."""
        lender = self._lender(permit)
        if lender is not None and (
            lender is permit.parent or self.busy_slots >= self._slots() or self._holds.left(self)
        ):
            permit.slot = lender.slot
        else:
            self.busy_slots += 1
        permit.slot.append(permit)
        self._at_meter = True
        try:
            if self._adaptive_limit is not None:
                await self._adaptive_limit.pace()
            await meter.take(permit)
        except BaseException:
            self._release_slot(permit)
            raise
        finally:
            self._at_meter = False

    def _release_slot(self, permit: Permit) -> None:
        slot, permit.slot = permit.slot, []
        slot.remove(permit)
        self.busy_slots -= not slot

    def _slots(self) -> float:
        return min(self._cap, self._adaptive_limit.slots if self._adaptive_limit else math.inf)

    def _lender(self, permit: Permit) -> Permit | None:
        if permit.parent is not None and _can_lend(permit.parent):
            return permit.parent
        for queue in permit.holding:
            for lender in self._offers.get(queue, ()):
                if _can_lend(lender):
                    return lender
        return None

    def _offer(self, lender: Permit, waiting_in: PermitQueue) -> None:
        self._offers.setdefault(waiting_in, Counter())[lender] += 1
        self._wake()

    def _withdraw(self, lender: Permit, waiting_in: PermitQueue) -> None:
        lenders = self._offers[waiting_in]
        lenders[lender] -= 1
        if not lenders[lender]:
            del lenders[lender]
        if not lenders:
            del self._offers[waiting_in]
        self._wake()

    def _held(self, permit: Permit) -> float:
        """Seconds to wait. The queue itself is held while other processes have its slots."""
        no_slot = 0.0 if self._lender(permit) else self._holds.left(self)
        return max(no_slot, self._holds.left(permit.target))

    def _heads(self) -> list[Permit]:
        return [next(iter(group)) for group in self._groups.values()]

    def _next(self) -> Permit | None:
        cap = self._slots()
        ready = [
            head
            for head in self._heads()
            if (self.busy_slots < cap or self._lender(head)) and not self._held(head)
        ]
        return min(ready, key=lambda head: head.sequence, default=None)

    def _wake(self) -> None:
        if not self._groups:
            return
        chosen = None if self._at_meter else self._next()
        for head in self._heads():
            needs_timer = not head.has_timer and self._held(head)
            if head.woken is not None and (head is chosen or needs_timer):
                head.woken.set()

    def _check_thread(self) -> None:
        if self._thread != (thread := threading.get_ident()) and not self.is_idle():
            raise RuntimeError(
                "This RateLimit is in use on another thread's event loop. Run the agents on one "
                "loop, as a BlockingAgent does, or give each thread its own RateLimit with the "
                "same RedisBackend."
            )
        self._thread = thread


def _can_lend(permit: Permit) -> bool:
    """Whether the call still runs, and has not lent its slot to another."""
    return bool(permit.slot) and permit.slot[-1] is permit
