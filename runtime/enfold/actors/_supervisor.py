"""Which threads this process runs, and in which order.

Only a running turn has a task. A thread with mail waits in one line with the others, and goes to
the back after each turn, so a busy thread cannot starve a quiet one.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio
import anyio.abc

from ..errors import StoreError, ThreadBusyError
from ..stores._mail import MailRow, Ready
from ._choosing import Blocked
from ._delivery import Delivery
from ._envelopes import Slot, Work
from ._replica import Replica
from ._reports import log

RECHECK_AFTER = 5.0  # seconds after which mail that could not run is tried again
LONGEST_STORE_DELAY = 2.0


class Actor:
    """What is kept of a thread while it has a turn here, or waits for one."""

    delivery: Delivery | None = None
    rest: anyio.CancelScope | None = None  # while it waits out a delay
    rests_for = ""  # the message that is to be restarted after it
    has_mail = False  # whether mail may have come that no delivery has seen
    version: tuple[int, ...] | None = None  # of its mail, when a poll last listed it
    store_failures = 0

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id


class _SetAside(NamedTuple):
    version: tuple[int, ...] | None
    until: float
    why: Blocked


class Supervisor:
    def __init__(self, replica: Replica, tasks: anyio.abc.TaskGroup) -> None:
        self.replica = replica
        self.actors: dict[str, Actor] = {}
        self.lenders: dict[str, list[Work]] = {}  # the turns here that wait for each thread
        self.running = 0
        self._tasks = tasks
        self._line: OrderedDict[Actor, None] = OrderedDict()
        self._aside: dict[str, _SetAside] = {}
        self._asks: dict[str, list[str]] = {}

    @property
    def has_room(self) -> bool:
        return not self._line

    @property
    def set_aside(self) -> int:
        return len(self._aside)

    def delivery_of(self, thread_id: str) -> Delivery | None:
        actor = self.actors.get(thread_id)
        return actor.delivery if actor else None

    def wake(self, thread_id: str, row: MailRow | None = None, stopped: Sequence[str] = ()) -> None:
        """Have the thread's mailbox looked at, as `row` is new or some messages were stopped."""
        if self.replica.is_closed:
            return
        actor = self.actors.get(thread_id) or self.actors.setdefault(thread_id, Actor(thread_id))
        if row is not None and actor.delivery is not None:
            actor.delivery.hear_of(row)
        else:
            actor.has_mail = True
        interrupts = row is not None and row.on_busy == "interrupt"
        if actor.rest is not None and (interrupts or actor.rests_for in stopped):
            actor.rest.cancel()
        self._advance(actor)

    def wake_early(self, thread_id: str) -> None:
        """Start an idle thread's delivery just before a message is posted to it.

        Its task begins once the sender waits for the store, so the claim follows the message in
        the same commit. If the claim comes first after all, the sender's `wake` has it repeated.
        """
        is_idle = thread_id not in self.actors and thread_id not in self._aside
        if is_idle and self.running < self.replica.settings.max_running:
            self.wake(thread_id)
            if delivery := self.delivery_of(thread_id):
                delivery.is_early = True

    def wake_if_set_aside(self, thread_id: str) -> None:
        """A plain run has let the thread go, and may have ended its pause."""
        if thread_id in self._aside:
            self.wake(thread_id)

    def hear_of(self, ready: Ready) -> None:
        aside = self._aside.get(ready.thread_id)
        is_unchanged = aside and aside.version == ready.version and aside.until > time.monotonic()
        if ready.is_free and not is_unchanged:
            if ready.thread_id not in self.actors:
                self.wake(ready.thread_id)
            if actor := self.actors.get(ready.thread_id):
                actor.version = ready.version

    def cannot_run(self, ready: Ready) -> bool:
        """Whether the thread's mail waits for an answer or for a person, and not for a host."""
        aside = self._aside.get(ready.thread_id)
        return ready.is_free and aside is not None and not aside.why.is_left_to_others

    def forget_set_aside(self, *, only_old: bool) -> None:
        old = time.monotonic() - 10 * RECHECK_AFTER
        self._aside = {
            thread_id: aside if only_old else aside._replace(until=time.monotonic())
            for thread_id, aside in self._aside.items()
            if aside.until > old
        }

    def _advance(self, actor: Actor) -> None:
        """Put an actor whose situation has changed where it now belongs, and fill free slots."""
        if actor.delivery is None and actor.rest is None:
            lenders = self.lenders.get(actor.thread_id, ())
            if not actor.has_mail:
                del self.actors[actor.thread_id]
            # Turns that wait for this actor may hold every slot, so each lends it its own.
            elif lender := next((one for one in lenders if one.slot and not one.lent), None):
                self._line.pop(actor, None)
                self._start(actor, lender)
            else:
                self._line[actor] = None
        while self._line and self.running < self.replica.settings.max_running:
            self._start(self._line.popitem(last=False)[0], None)

    def _start(self, actor: Actor, lender: Work | None) -> None:
        delivery = actor.delivery = Delivery(self.replica, actor.thread_id)
        actor.has_mail = False
        if lender is not None and lender.slot is not None:
            delivery.slot, lender.lent = lender.slot, True
        else:
            delivery.slot = Slot()
            self.running += 1
        delivery.slot.holders += 1
        # A task copies the context of its starter, which would be some sender or earlier turn.
        start = partial(self._tasks.start_soon, name="enfold actor")
        self.replica.context.copy().run(start, self._work, actor, delivery, lender)

    async def _work(self, actor: Actor, delivery: Delivery, lender: Work | None) -> None:
        try:
            await delivery.run()
        finally:
            actor.delivery = None
            self._vacate(delivery, lender)
            self.replica.changed.notify()
        actor.has_mail |= delivery.has_more or delivery.has_missed_mail
        if delivery.blocked is None:
            self._aside.pop(actor.thread_id, None)
        else:
            self._set_aside(actor, delivery.blocked)
        if delivery.store_error is None:
            actor.store_failures, delay = 0, delivery.delay
        else:
            delay = self._note_store_error(actor, delivery.store_error)
        if delay is not None:
            actor.rests_for = delivery.turn.lead.id if delivery.turn else ""
            with anyio.CancelScope() as actor.rest:
                self._advance(actor)
                await anyio.sleep(delay)
            actor.rest, actor.has_mail = None, True
        self._advance(actor)
        self.replica.changed.notify()

    def _vacate(self, delivery: Delivery, lender: Work | None) -> None:
        slot, delivery.slot = delivery.slot, None
        assert slot is not None
        slot.holders -= 1
        self.running -= not slot.holders
        if lender is not None:
            lender.lent = False
            for supervisor, thread_id in lender.asked:
                actor = self.actors.get(thread_id) if supervisor is self else None
                if actor in self._line and actor is not None and not lender.lent:
                    self._advance(actor)

    def _set_aside(self, actor: Actor, blocked: Blocked) -> None:
        until = time.monotonic() + RECHECK_AFTER
        self._aside[actor.thread_id] = _SetAside(actor.version, until, blocked)
        # Mail that has come meanwhile may be the resume that frees the thread.
        if blocked.error is not None and not actor.has_mail:
            self.give_up_asks(actor.thread_id, ThreadBusyError(str(blocked.error)))

    def _note_store_error(self, actor: Actor, error: StoreError) -> float:
        if not actor.store_failures:
            log.warning("Thread %r waits for the store. %s", actor.thread_id, error)
        actor.store_failures += 1
        self.give_up_asks(actor.thread_id, error)
        return min(0.05 * 2 ** min(actor.store_failures, 10), LONGEST_STORE_DELAY)

    def give_up_asks(self, thread_id: str, error: Exception) -> None:
        """Their senders get the error. A message with a key goes on, for its sender's retry."""
        waiters = self.replica.waiters
        for id in self._asks.get(thread_id, ()):
            envelope = self.replica.envelopes.get(id)
            if id in waiters and envelope is not None and envelope.asked and envelope.is_posted:
                envelope.stopped = "" if envelope.row.digest else "its sender gave up"
                waiters.pop(id).finish(None, error)

    @contextmanager
    def noting_ask(self, row: MailRow) -> Iterator[None]:
        """By thread, so that an outage does not have each thread search all who wait."""
        ids = self._asks.setdefault(row.thread_id, [])
        ids.append(row.id)
        try:
            yield
        finally:
            ids.remove(row.id)
            if not ids:
                del self._asks[row.thread_id]
