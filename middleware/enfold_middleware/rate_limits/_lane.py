"""The queue of one key: who goes next, and how many go at once."""

from __future__ import annotations

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import count

import anyio

from .._clock import now
from ._errors import RateLimitWaitError
from ._holds import Holds
from ._local import LocalMeter
from ._permit import Meter, Permit
from ._window import Window


class Lane:
    """Serves its waiters in order of arrival, passing over those that could not go anyway.

    Waiters stand in lines, one for each model and enclosing call, so only the heads need a look.
    A call made inside another may borrow that one's slot, which is why nesting cannot deadlock.

    Two lanes could still wait for each other: a subagent's call needs a slot there, whose holder
    needs the slot that the subagent's parent has here. So that holder may borrow the parent's.
    """

    def __init__(self, meter: LocalMeter, holds: Holds, cap: float, window: Window | None) -> None:
        self.meter = meter
        self._holds, self._cap, self._window = holds, cap, window
        self._lines: dict[Hashable, OrderedDict[Permit, None]] = {}
        self._tickets = count()
        self._offers: dict[Lane, Counter[Permit]] = {}  # lenders, by where a call inside them waits
        self.ready_at = 0.0
        """When a shared limit's rates will allow the next call, as far as this process knows."""
        self._busy_slots = 0
        self._at_meter = False
        self._thread = 0

    @property
    def busy_slots(self) -> int:
        return self._busy_slots

    @property
    def waiting(self) -> int:
        return sum(map(len, self._lines.values()))

    def is_local(self) -> bool:
        return self._thread == threading.get_ident()

    def is_idle(self) -> bool:
        return not self._lines and not self._busy_slots

    async def enter(self, permit: Permit, meter: Meter, longest_hold: float) -> None:
        """Wait for the permit's turn, a slot and the meter. If this raises, nothing was taken."""
        self._check_thread()
        permit.ticket, place = next(self._tickets), (permit.target, permit.parent, permit.holding)
        line = self._lines.setdefault(place, OrderedDict())
        line[permit] = None
        for ancestor in permit.ancestors:
            ancestor.lane._offer(ancestor, self)
        try:
            while True:
                await self._turn(permit, line, longest_hold)
                await self._pass_meter(permit, meter)
                if permit.paid_to is not None and not self._holds.left(permit.target):
                    break
                await self.leave(permit, 0)  # it keeps its place, and waits out the hold
            permit.started = now()
        finally:
            for ancestor in permit.ancestors:
                ancestor.lane._withdraw(ancestor, self)
            del line[permit]
            if not line:
                del self._lines[place]
            self._wake()

    async def leave(self, permit: Permit, tokens: float, hold: float = 0.0) -> None:
        meter, permit.paid_to = permit.paid_to, None
        try:
            if meter is not None:
                await meter.settle(permit, tokens, hold)
        finally:
            self._vacate(permit)
            self._wake()

    def succeeded(self, permit: Permit) -> None:
        if self._window is not None:
            self._window.succeeded(permit.started, in_demand=bool(self._lines))

    def throttled(self, permit: Permit, hold: float) -> None:
        self._holds.extend(permit.target, hold)
        if self._window is not None:
            self._window.throttled(permit.started, hold, self._busy_slots)

    async def _turn(self, permit: Permit, line: OrderedDict[Permit, None], longest: float) -> None:
        while True:
            if (hold := self._holds.left(permit.target)) > longest:
                raise RateLimitWaitError(
                    f"Not called: after a 429, its calls are held back for {hold:.3g} s more.",
                    retry_after=hold,
                )
            # Read before `_next`, so that a hold which ends in between still gets its alarm.
            is_head, hold = next(iter(line)) is permit, self._held(permit)
            if is_head and not self._at_meter and self._next() is permit:
                return
            # Nothing announces the end of a hold, so the head of a held line sets an alarm.
            permit.woken, permit.has_alarm = anyio.Event(), bool(is_head and hold)
            if is_head:
                self._wake()  # someone may have been waiting for this one to go first
            if permit.has_alarm:
                with anyio.move_on_after(hold):
                    await permit.woken.wait()
            else:
                await permit.woken.wait()

    async def _pass_meter(self, permit: Permit, meter: Meter) -> None:
        lender = self._lender(permit)
        if lender is not None and (lender is permit.parent or not self._has_slot()):
            permit.slot = lender.slot
        else:
            self._busy_slots += 1
        permit.slot.append(permit)
        self._at_meter = True
        try:
            if self._window is not None:
                await self._window.pace()
            await meter.take(permit)
        except BaseException:
            self._vacate(permit)
            raise
        finally:
            self._at_meter = False

    def _vacate(self, permit: Permit) -> None:
        slot, permit.slot = permit.slot, []
        slot.remove(permit)
        self._busy_slots -= not slot

    def _has_slot(self) -> bool:
        return self._busy_slots < self._slots() and not self._holds.left(self)

    def _slots(self) -> float:
        return min(self._cap, self._window.slots if self._window else math.inf)

    def _lender(self, permit: Permit) -> Permit | None:
        if permit.parent is not None and _can_lend(permit.parent):
            return permit.parent
        for lane in permit.holding:
            for lender in self._offers.get(lane, ()):
                if _can_lend(lender):
                    return lender
        return None

    def _offer(self, lender: Permit, waiting_in: Lane) -> None:
        self._offers.setdefault(waiting_in, Counter())[lender] += 1
        self._wake()

    def _withdraw(self, lender: Permit, waiting_in: Lane) -> None:
        lenders = self._offers[waiting_in]
        lenders[lender] -= 1
        if not lenders[lender]:
            del lenders[lender]
        if not lenders:
            del self._offers[waiting_in]
        self._wake()

    def _held(self, permit: Permit) -> float:
        """A hold on the lane itself means that other processes have its slots."""
        no_slot = 0.0 if self._lender(permit) else self._holds.left(self)
        return max(no_slot, self._holds.left(permit.target))

    def _heads(self) -> list[Permit]:
        return [next(iter(line)) for line in self._lines.values()]

    def _next(self) -> Permit | None:
        cap = self._slots()
        ready = [
            head
            for head in self._heads()
            if (self._busy_slots < cap or self._lender(head)) and not self._held(head)
        ]
        return min(ready, key=lambda head: head.ticket, default=None)

    def _wake(self) -> None:
        if not self._lines:
            return
        chosen = None if self._at_meter else self._next()
        for head in self._heads():
            needs_alarm = not head.has_alarm and self._held(head)
            if head.woken is not None and (head is chosen or needs_alarm):
                head.woken.set()

    def _check_thread(self) -> None:
        if not self.is_local() and not self.is_idle():
            raise RuntimeError(
                "This RateLimit is in use on another thread's event loop. Run the agents on one "
                "loop, or give each thread its own RateLimit with the same RedisBackend."
            )
        self._thread = threading.get_ident()


def _can_lend(permit: Permit) -> bool:
    """Whether the call still runs, and has not lent its slot to another."""
    return bool(permit.slot) and permit.slot[-1] is permit
