"""The mailboxes, and the tasks that work through them.

Only a running turn has a task. An actor with mail waits in one line with the others, and goes
to the back after each turn, so a busy thread cannot starve a quiet one.
"""

from __future__ import annotations

import inspect
import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import anyio
import anyio.abc
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from msgspec import Struct

from .._api.run import CALLER, CURRENT
from .._support.notifier import Notifier
from ..errors import ThreadBusyError
from ..messages import Message
from ._envelopes import Envelope, Slot
from ._errors import ActorsClosedError, MailboxFullError, TurnCancelledError

log = logging.getLogger("enfold.actors")

HANDLING: ContextVar[Envelope | None] = ContextVar("enfold.envelope", default=None)
MAX_RESTART_DELAY = 60.0
REPORT_GRACE = 5.0  # seconds for `on_error` to hear of what shutdown cancelled


class Failure(Struct, frozen=True):
    """A message sent by `tell` whose turn did not finish, and how often it was restarted."""

    thread_id: str
    error: Exception
    messages: list[Message]
    restarts: int = 0


class Settings(Struct, frozen=True):
    mailbox_size: int
    max_pending: int
    max_running: int
    wait_for_room: bool
    on_error: Callable[[Failure], object] | None
    max_restarts: int
    restart_delay: float


class Actor:
    """What is kept of a thread while it has mail, a turn or a waiting sender."""

    def __init__(self, thread_id: str, size: int) -> None:
        self.thread_id = thread_id
        self.mailbox: deque[Envelope] = deque()
        self.room = anyio.Semaphore(size, fast_acquire=True)
        self.current: Envelope | None = None
        self.senders = 0

    @property
    def busy(self) -> bool:
        return self.current is not None or bool(self.mailbox)


class Supervisor:
    def __init__(self, settings: Settings, tasks: anyio.abc.TaskGroup) -> None:
        self.actors: dict[str, Actor] = {}
        self.closing = False  # only running turns may send
        self._closed = False
        self._settings, self._tasks = settings, tasks
        self._opener = HANDLING.get()
        self._context = copy_context()
        self._context.run(CURRENT.set, None)
        self._room = anyio.Semaphore(settings.max_pending, fast_acquire=True)
        self._pending = self._running = 0
        self._line: OrderedDict[Actor, None] = OrderedDict()
        self._idle = Notifier()
        self._reports: set[anyio.CancelScope] = set()
        self._report_by = math.inf

    def calling_turn(self) -> Envelope | None:
        """The envelope of this supervisor that the caller works for, directly or by being asked."""
        envelope = HANDLING.get()
        while envelope is not None and envelope.supervisor is not self:
            envelope = envelope.sender
        return envelope

    async def post(self, envelope: Envelope) -> None:
        """Put an envelope into its mailbox, once there is room."""
        envelope.supervisor = self
        await checkpoint()
        name = envelope.thread_id
        actor = self.actors.get(name)
        if actor is None:
            actor = self.actors[name] = Actor(name, self._settings.mailbox_size)
        actor.senders += 1
        try:
            self._admit(actor, envelope)
            await self._take(actor.room, f"The mailbox of thread {name!r} is full", "mailbox_size")
            try:
                await self._take(self._room, "Too many messages are waiting", "max_pending")
                try:
                    self._admit(actor, envelope)  # things may have changed during the wait
                except BaseException:
                    self._room.release()
                    raise
            except BaseException:
                actor.room.release()
                raise
            envelope.done = anyio.Event()
            actor.mailbox.append(envelope)
            self._pending += 1
            running = actor.current
            if running and running is not HANDLING.get() and envelope.interrupts(running):
                self.stop(running, "a newer message interrupted it")
        finally:
            actor.senders -= 1
            self._advance(actor)

    def _admit(self, actor: Actor, envelope: Envelope) -> None:
        if self._closed or (self.closing and self.calling_turn() is None):
            raise ActorsClosedError("The actors are shutting down, and take no new message.")
        if envelope.on_busy == "reject" and actor.busy:
            raise ThreadBusyError(
                f"Thread {actor.thread_id!r} is busy with another message. Send this one later, "
                'or with on_busy="queue".'
            )

    async def _take(self, room: anyio.Semaphore, problem: str, setting: str) -> None:
        try:
            room.acquire_nowait()
        except anyio.WouldBlock:
            # A turn that waited here might be the very one that has to end to make room.
            if not self._settings.wait_for_room or HANDLING.get() is not self._opener:
                raise MailboxFullError(f"{problem}. Try again later, or raise {setting}.") from None
            await room.acquire()

    def _advance(self, actor: Actor) -> None:
        """Put an actor whose situation has changed where it now belongs, and fill free slots."""
        envelope = actor.current
        if not actor.busy:
            self._line.pop(actor, None)
            if not actor.senders:
                self.actors.pop(actor.thread_id, None)
        elif envelope is None or envelope.scope is None:
            # Turns that wait for this actor may hold every slot, so each lends it its own.
            lenders = (waiting.lender for waiting in actor.mailbox)
            if lender := next((one for one in lenders if one and one.slot and not one.lent), None):
                self._line.pop(actor, None)
                self._start(actor, lender)
            else:
                self._line[actor] = None
        while self._line and self._running < self._settings.max_running:
            self._start(self._line.popitem(last=False)[0], None)

    def _start(self, actor: Actor, lender: Envelope | None) -> None:
        if actor.current is None:
            actor.current = actor.mailbox.popleft()
            actor.room.release()
        envelope = actor.current
        envelope.scope = anyio.CancelScope()
        if lender is not None and lender.slot is not None:
            envelope.slot, lender.lent = lender.slot, True
        else:
            envelope.slot = Slot()
            self._running += 1
        envelope.slot.holders += 1
        self._spawn(self._work, actor, envelope, lender)

    def _vacate(self, envelope: Envelope, lender: Envelope | None) -> None:
        slot, envelope.slot = envelope.slot, None
        if slot is None:
            return
        slot.holders -= 1
        if not slot.holders:
            self._running -= 1
        if lender is not None:
            lender.lent = False
            for waiting in lender.borrowers:
                if not lender.lent and (actor := self.actors.get(waiting.thread_id)):
                    self._advance(actor)

    def _spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        # A task copies the context of its starter, which would be some sender or earlier turn.
        self._context.copy().run(self._tasks.start_soon, function, *args, name="enfold actor")

    async def _work(self, actor: Actor, envelope: Envelope, lender: Envelope | None) -> None:
        assert envelope.scope is not None
        for variable, value in (envelope.variables or {}).items():
            variable.set(value)
        HANDLING.set(envelope)
        CALLER.set(envelope.spec.caller)
        again = False
        try:
            with envelope.scope:
                try:
                    await checkpoint_if_cancelled()
                    envelope.result = await envelope.run(partial(self._steer, actor, envelope))
                except Exception as error:
                    envelope.error = error
                    if not self._may_restart(envelope, error):
                        return
                    self._settle_joined(envelope)
                    envelope.error = None
                    self._vacate(envelope, lender)
                    self._advance(actor)
                    await anyio.sleep(self._restart_delay(envelope, error))
                    again = True
        except anyio.get_cancelled_exc_class():
            # Unless the supervisor is being cancelled, a tool let out an asyncio.CancelledError
            # of its own. Passed on, that would cancel the turns of all other threads.
            await checkpoint_if_cancelled()
            envelope.stopped = envelope.stopped or "its task was cancelled"
        finally:
            self._vacate(envelope, lender)
            envelope.scope = None
            if not again or envelope.stopped:
                actor.current = None
                self._settle(envelope)
            self._advance(actor)

    def _may_restart(self, envelope: Envelope, error: Exception) -> bool:
        allowed = envelope.told and envelope.restarts < self._settings.max_restarts
        return allowed and not envelope.stopped and envelope.prepare_restart(error)

    def _restart_delay(self, envelope: Envelope, error: Exception) -> float:
        log.warning("Restarting thread %r after %s.", envelope.thread_id, type(error).__name__)
        first = self._settings.restart_delay
        return min(first * 2.0 ** min(envelope.restarts - 1, 32), max(first, MAX_RESTART_DELAY))

    def _steer(self, actor: Actor, running: Envelope) -> list[Message]:
        running.begun = True
        messages: list[Message] = []
        if not running.stopped:
            for envelope in [one for one in actor.mailbox if one.can_join(running)]:
                actor.mailbox.remove(envelope)
                actor.room.release()
                running.joined.append(envelope)
                messages += envelope.messages
        return messages

    def stop(self, envelope: Envelope, why: str) -> None:
        """Cancel an envelope's turn, or take it out of its mailbox."""
        actor = self.actors.get(envelope.thread_id)
        if actor is None or envelope.done.is_set():
            return
        envelope.stopped = envelope.stopped or why
        if envelope.scope is not None:
            envelope.scope.cancel()
            return
        if actor.current is envelope:  # it was in line for a restart
            actor.current = None
        elif envelope in actor.mailbox:
            actor.mailbox.remove(envelope)
            actor.room.release()
        elif actor.current is not None:  # it is part of another sender's turn, which goes on
            actor.current.joined.remove(envelope)
        self._settle(envelope)
        self._advance(actor)

    def stop_thread(self, thread_id: str, why: str, *, queued: bool = True) -> list[Envelope]:
        if (actor := self.actors.get(thread_id)) is None:
            return []
        envelopes = [*actor.mailbox] if queued else []
        envelopes += [actor.current] if actor.current else []
        for envelope in envelopes:
            self.stop(envelope, why)
        return envelopes

    def close(self) -> None:
        self._closed = True
        self._report_by = anyio.current_time() + REPORT_GRACE
        for scope in self._reports:
            scope.deadline = self._report_by
        for thread_id in [*self.actors]:
            self.stop_thread(thread_id, "the actors shut down")

    def _settle(self, envelope: Envelope) -> None:
        if envelope.result is None and envelope.error is None:
            envelope.error = TurnCancelledError(
                f"A turn on thread {envelope.thread_id!r} did not finish: "
                f"{envelope.stopped or 'the actors shut down'}. If its message is in the history, "
                "`resume` goes on from there; if not, send it again."
            )
        self._settle_joined(envelope)
        envelope.done.set()
        if envelope.told and envelope.error is not None:
            self._spawn(self._report, envelope, envelope.error)
        else:
            self._forget()

    def _settle_joined(self, envelope: Envelope) -> None:
        joined, envelope.joined = envelope.joined, []
        for other in joined:
            other.result, other.error = envelope.result, envelope.error
            self._settle(other)

    async def _report(self, envelope: Envelope, error: Exception) -> None:
        HANDLING.set(envelope)
        CALLER.set(envelope.spec.caller)  # `on_error` may send the message again
        failure, reported = (
            Failure(envelope.thread_id, error, envelope.messages, envelope.restarts),
            False,
        )
        # Shields the callback, which may be saving the message, from the end of the block.
        self._reports.add(scope := anyio.CancelScope(deadline=self._report_by, shield=True))
        try:
            with scope:
                if (on_error := self._settings.on_error) is not None:
                    if inspect.isawaitable(call := on_error(failure)):
                        await call
                    reported = True
        except Exception:
            log.exception("on_error failed for thread %r.", envelope.thread_id)
        finally:
            self._reports.remove(scope)
            if not reported and isinstance(error, TurnCancelledError):
                log.warning("%s", error)
            elif not reported:
                log.error("A message to thread %r failed.", envelope.thread_id, exc_info=error)
            self._forget()

    def _forget(self) -> None:
        self._room.release()
        self._pending -= 1
        if not self._pending:
            self._idle.notify()

    async def drain(self) -> None:
        await checkpoint()
        while self._pending:
            await self._idle.wait()
