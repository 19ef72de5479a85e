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
from .._support.bell import Bell
from ..errors import ThreadBusyError
from ..messages import Message
from ._errors import ActorsClosedError, MailboxFullError, TurnCancelledError
from ._letters import Letter, Slot

log = logging.getLogger("enfold.actors")

HANDLING: ContextVar[Letter | None] = ContextVar("enfold.letter", default=None)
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
        self.mailbox: deque[Letter] = deque()
        self.room = anyio.Semaphore(size, fast_acquire=True)
        self.current: Letter | None = None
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
        self._idle = Bell()
        self._reports: set[anyio.CancelScope] = set()
        self._report_by = math.inf

    def calling_turn(self) -> Letter | None:
        """The letter of this supervisor that the caller works for, directly or by being asked."""
        letter = HANDLING.get()
        while letter is not None and letter.supervisor is not self:
            letter = letter.asker
        return letter

    async def post(self, letter: Letter) -> None:
        """Put a letter into its mailbox, once there is room."""
        letter.supervisor = self
        await checkpoint()
        name = letter.thread_id
        actor = self.actors.get(name)
        if actor is None:
            actor = self.actors[name] = Actor(name, self._settings.mailbox_size)
        actor.senders += 1
        try:
            self._admit(actor, letter)
            await self._take(actor.room, f"The mailbox of thread {name!r} is full", "mailbox_size")
            try:
                await self._take(self._room, "Too many messages are waiting", "max_pending")
                try:
                    self._admit(actor, letter)  # things may have changed during the wait
                except BaseException:
                    self._room.release()
                    raise
            except BaseException:
                actor.room.release()
                raise
            letter.done = anyio.Event()
            actor.mailbox.append(letter)
            self._pending += 1
            running = actor.current
            if running and running is not HANDLING.get() and letter.interrupts(running):
                self.stop(running, "a newer message interrupted it")
        finally:
            actor.senders -= 1
            self._advance(actor)

    def _admit(self, actor: Actor, letter: Letter) -> None:
        if self._closed or (self.closing and self.calling_turn() is None):
            raise ActorsClosedError("The actors are shutting down, and take no new message.")
        if letter.on_busy == "reject" and actor.busy:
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
        letter = actor.current
        if not actor.busy:
            self._line.pop(actor, None)
            if not actor.senders:
                self.actors.pop(actor.thread_id, None)
        elif letter is None or letter.scope is None:
            # Turns that wait for this actor may hold every slot, so each lends it its own.
            lenders = (waiting.lender for waiting in actor.mailbox)
            if lender := next((one for one in lenders if one and one.slot and not one.lent), None):
                self._line.pop(actor, None)
                self._start(actor, lender)
            else:
                self._line[actor] = None
        while self._line and self._running < self._settings.max_running:
            self._start(self._line.popitem(last=False)[0], None)

    def _start(self, actor: Actor, lender: Letter | None) -> None:
        if actor.current is None:
            actor.current = actor.mailbox.popleft()
            actor.room.release()
        letter = actor.current
        letter.scope = anyio.CancelScope()
        if lender is not None and lender.slot is not None:
            letter.slot, lender.lent = lender.slot, True
        else:
            letter.slot = Slot()
            self._running += 1
        letter.slot.holders += 1
        self._spawn(self._work, actor, letter, lender)

    def _vacate(self, letter: Letter, lender: Letter | None) -> None:
        slot, letter.slot = letter.slot, None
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

    async def _work(self, actor: Actor, letter: Letter, lender: Letter | None) -> None:
        assert letter.scope is not None
        for variable, value in (letter.variables or {}).items():
            variable.set(value)
        HANDLING.set(letter)
        CALLER.set(letter.caller)
        again = False
        try:
            with letter.scope:
                try:
                    await checkpoint_if_cancelled()
                    letter.result = await letter.play(partial(self._steer, actor, letter))
                except Exception as error:
                    letter.error = error
                    if not self._may_restart(letter, error):
                        return
                    self._settle_joined(letter)
                    letter.error = None
                    self._vacate(letter, lender)
                    self._advance(actor)
                    await anyio.sleep(self._restart_delay(letter, error))
                    again = True
        except anyio.get_cancelled_exc_class():
            # Unless the supervisor is being cancelled, a tool let out an asyncio.CancelledError
            # of its own. Passed on, that would cancel the turns of all other threads.
            await checkpoint_if_cancelled()
            letter.stopped = letter.stopped or "its task was cancelled"
        finally:
            self._vacate(letter, lender)
            letter.scope = None
            if not again or letter.stopped:
                actor.current = None
                self._settle(letter)
            self._advance(actor)

    def _may_restart(self, letter: Letter, error: Exception) -> bool:
        allowed = letter.told and letter.restarts < self._settings.max_restarts
        return allowed and not letter.stopped and letter.prepare_restart(error)

    def _restart_delay(self, letter: Letter, error: Exception) -> float:
        log.warning("Restarting thread %r after %s.", letter.thread_id, type(error).__name__)
        first = self._settings.restart_delay
        return min(first * 2.0 ** min(letter.restarts - 1, 32), max(first, MAX_RESTART_DELAY))

    def _steer(self, actor: Actor, running: Letter) -> list[Message]:
        running.begun, messages = True, running.dropped()
        if not running.stopped:
            for letter in [one for one in actor.mailbox if one.can_join(running)]:
                actor.mailbox.remove(letter)
                actor.room.release()
                running.joined.append(letter)
                messages += letter.messages
        return messages

    def stop(self, letter: Letter, why: str) -> None:
        """Cancel a letter's turn, or take it out of its mailbox."""
        actor = self.actors.get(letter.thread_id)
        if actor is None or letter.done.is_set():
            return
        letter.stopped = letter.stopped or why
        if letter.scope is not None:
            letter.scope.cancel()
            return
        if actor.current is letter:  # it was in line for a restart
            actor.current = None
        elif letter in actor.mailbox:
            actor.mailbox.remove(letter)
            actor.room.release()
        elif actor.current is not None:  # it is part of another sender's turn, which goes on
            actor.current.joined.remove(letter)
        self._settle(letter)
        self._advance(actor)

    def stop_thread(self, thread_id: str, why: str, *, queued: bool = True) -> list[Letter]:
        if (actor := self.actors.get(thread_id)) is None:
            return []
        letters = [*actor.mailbox] if queued else []
        letters += [actor.current] if actor.current else []
        for letter in letters:
            self.stop(letter, why)
        return letters

    def close(self) -> None:
        self._closed = True
        self._report_by = anyio.current_time() + REPORT_GRACE
        for scope in self._reports:
            scope.deadline = self._report_by
        for thread_id in [*self.actors]:
            self.stop_thread(thread_id, "the actors shut down")

    def _settle(self, letter: Letter) -> None:
        if letter.result is None and letter.error is None:
            letter.error = TurnCancelledError(
                f"A turn on thread {letter.thread_id!r} did not finish: "
                f"{letter.stopped or 'the actors shut down'}. If its message is in the history, "
                "`resume` goes on from there; if not, send it again."
            )
        self._settle_joined(letter)
        letter.done.set()
        if letter.told and letter.error is not None:
            self._spawn(self._report, letter, letter.error)
        else:
            self._forget()

    def _settle_joined(self, letter: Letter) -> None:
        joined, letter.joined = letter.joined, []
        for other in joined:
            other.result, other.error = letter.result, letter.error
            self._settle(other)

    async def _report(self, letter: Letter, error: Exception) -> None:
        HANDLING.set(letter)
        CALLER.set(letter.caller)  # `on_error` may send the message again
        failure, reported = (
            Failure(letter.thread_id, error, letter.messages, letter.restarts),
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
            log.exception("on_error failed for thread %r.", letter.thread_id)
        finally:
            self._reports.remove(scope)
            if not reported and isinstance(error, TurnCancelledError):
                log.warning("%s", error)
            elif not reported:
                log.error("A message to thread %r failed.", letter.thread_id, exc_info=error)
            self._forget()

    def _forget(self) -> None:
        self._room.release()
        self._pending -= 1
        if not self._pending:
            self._idle.ring()

    async def drain(self) -> None:
        await checkpoint()
        while self._pending:
            await self._idle.wait()
