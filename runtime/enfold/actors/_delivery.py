"""Claiming a thread, running one turn of its mail, and storing the outcome."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from msgspec import structs

from .._api.requests import RunResult
from .._journal.format import Saved
from .._journal.journal import hold
from .._journal.mail import body_of, notes_of, with_notes
from .._journal.rewinding import as_next_turn, timeline_of, undo_rewind
from ..errors import (
    StaleWriterError,
    StateError,
    StoreError,
    StoreFormatError,
    ThreadError,
    ThreadFullError,
    ThreadPausedError,
)
from ..messages import ToolMessage
from ..stores._mail import CLAIMED_AT_ONCE, MailChanges, MailRow, MailWithdrawnError
from ._choosing import Abandoned, Blocked, Choice, choose
from ._claim import Claim, HeldElsewhereError
from ._envelopes import Work
from ._errors import MessageParkedError, cancelled
from ._outcomes import stored_error
from ._replica import Replica
from ._reports import log
from ._turn import INTERRUPTED, ActorTurn

MAX_CRASHES = 5
MAX_RESTART_DELAY = 60.0
PARKED_FOR = 30 * 24 * 3600.0


class Delivery(Work):
    """After `run`, its attributes tell the supervisor what the thread needs next."""

    turn: ActorTurn | None = None
    is_early = False  # whether it began before its message was stored, which may yet fail
    has_more = False  # whether to look at the mailbox again
    delay: float | None = None  # the seconds to wait before that
    blocked: Blocked | None = None
    store_error: StoreError | None = None  # a failure that may pass
    _before_edit: Saved | None = None
    _choosing: anyio.CancelScope | None = None

    def __init__(self, replica: Replica, thread_id: str) -> None:
        super().__init__(replica.host.id, thread_id)
        self._replica = replica
        self._posted: set[str] = set()  # the ids of the mail that was sent meanwhile
        self._claimed: set[str] = set()  # the ids of the mail that its claim found
        self._offered: list[MailRow] = []  # urgent mail that came before the turn began
        self._withdrawn: set[str] = set()
        self._ended: list[tuple[MailRow, RunResult[Any] | None, Exception | None]] = []

    @property
    def has_missed_mail(self) -> bool:
        return not self._posted <= self._claimed

    def hear_of(self, row: MailRow) -> None:
        self._posted.add(row.id)
        if row.is_urgent:
            (self.turn.offer if self.turn else self._offered.append)(row)

    def withdraw(self, id: str) -> None:
        self._withdrawn.add(id)
        if self.turn is not None:
            self.turn.withdraw(id)
        elif self._choosing is not None:  # It may be waiting for that message's context.
            self._choosing.cancel()

    async def run(self) -> None:
        replica = self._replica
        try:
            claiming = hold(replica.agent.store, self.thread_id, kind=partial(Claim, replica.host))
            async with claiming as claim:
                assert isinstance(claim, Claim)
                if claim.mail:
                    self.is_early, self._claimed = False, {row.id for row in claim.mail}
                    await self._deliver(claim)
        except HeldElsewhereError:
            pass
        except (MailWithdrawnError, StaleWriterError):
            self.has_more = True
        except Exception as error:  # Whatever is wrong with one thread must not stop the others.
            if self.is_early:
                pass  # If the message is stored after all, another delivery meets this error.
            elif isinstance(error, StoreError) and self._may_pass(error):
                self.store_error = error
            else:
                await self._fail_unclaimed(error)
        finally:
            if replica.last_attempt is self:
                replica.last_attempt = None
            for row in self.turn.rows if self.turn else ():
                replica.logs.pop(row.id, None)
            for ended in self._ended:
                replica.ended(*ended)

    def _may_pass(self, error: StoreError) -> bool:
        if isinstance(error, MailWithdrawnError):  # The turn can go on without that message.
            return True
        is_lasting = isinstance(error, ThreadFullError | StoreFormatError)
        return self._replica.mailboxes.durable and not is_lasting

    async def _fail_unclaimed(self, error: Exception) -> None:
        """The thread cannot be read or written, so that is the outcome of its next message."""
        mailboxes = self._replica.mailboxes
        try:
            rows = await mailboxes.find("due", self._replica.agent.name, self.thread_id, 2)
            ids = [] if self._ended else [row.id for row in rows[:1]]
            ended = await mailboxes.stop(ids, "", stored_error(error), force=True)
        except StoreError as failure:
            self.store_error = failure
        else:
            self._ended += [(row, None, error) for row in ended]
            self.has_more = len(rows) > len(ids)

    async def _deliver(self, claim: Claim) -> None:
        self.has_more = True
        if not await self._may_go_on(claim):
            return
        choice = None
        with anyio.CancelScope() as self._choosing:
            choice = await choose(self._replica, claim)
        if choice is None:
            return
        if isinstance(choice, Blocked):
            self.blocked, self.has_more = choice, False
        elif isinstance(choice, Abandoned):
            error = cancelled(self.thread_id, "its sender is gone, and a new message has come")
            await self._fail(claim, choice.rows, error, stop=True)
        elif (envelope := self._replica.envelopes.get(choice.lead.id)) and envelope.stopped:
            rows = [choice.lead, *choice.joined]
            await self._fail(claim, rows, cancelled(self.thread_id, envelope.stopped), stop=True)
        elif choice.lead.id not in self._withdrawn:
            self.sender = envelope.sender if envelope else None
            await (self._replace if choice.spec.replaces else self._run)(claim, choice)

    async def _may_go_on(self, claim: Claim) -> bool:
        """Settle a turn that was left running and must not go on, and count a crash."""
        running = [row for row in claim.mail if row.state == "running"]
        lead = next((row for row in running if row.turn == row.id), [*running, *claim.mail][0])
        at, why = claim.saved.at, ""
        if running and notes_of(lead).run != at.run:
            error = cancelled(self.thread_id, "another run has gone on with the thread since")
            await self._fail(claim, running, error)
            return False
        if running and at.phase != "done":
            waiting = [row.on_busy for row in claim.mail if row.state == "waiting"]
            why = lead.stop or (INTERRUPTED if "interrupt" in waiting else "")
        if why:
            await self._fail(claim, running, cancelled(self.thread_id, why), stop=True)
            return False
        if claim.lease.taken_over or lead.notes:
            return await self._count_crash(claim, lead, running or [lead])
        return True

    async def _count_crash(self, claim: Claim, lead: MailRow, rows: list[MailRow]) -> bool:
        """A last attempt is the only one in its process, so that no bystander is parked."""
        replica, notes = self._replica, notes_of(lead)
        if claim.lease.taken_over:
            progress = _progress(claim.saved) + (lead.state == "running")
            if progress != notes.progress:
                notes.crashes, notes.progress = 1, progress
            elif notes.alone or notes.crashes < MAX_CRASHES - 1:
                notes.crashes += 1
        is_last = notes.crashes == MAX_CRASHES - 1
        notes.alone = is_last and replica.last_attempt is None
        if notes.alone:
            replica.last_attempt = self
        counted = with_notes(lead, notes)
        if notes.crashes >= MAX_CRASHES:
            error = MessageParkedError(
                f"Message {lead.id} to thread {self.thread_id!r} is parked, because {MAX_CRASHES} "
                "processes in a row died in its turn. Mend the cause, then call actors.retry."
            )
            await self._fail(claim, rows, error, stop=True)
            return False
        if notes != notes_of(lead):
            await replica.mailboxes.update(claim.lease, MailChanges([counted]), release=False)
            lead.notes = counted.notes
        if is_last and not notes.alone:
            self.delay = 0.5
        return self.delay is None

    async def _replace(self, claim: Claim, choice: Choice) -> None:
        """Run an edited message. The thread goes back only once that has passed its guards."""
        spec = choice.spec
        if spec.messages and (spec.discard_pause or not claim.saved.interrupts()):
            timeline = await timeline_of(claim)
            id = spec.messages[0].id
            if id and any(one.id == id and one.role == "user" for one in timeline.originals()):
                try:
                    base = as_next_turn(timeline.fork_before(id), claim.saved)
                except ThreadError as error:
                    await self._fail(claim, [choice.lead], error)
                    return
                self._before_edit = claim.saved
                claim.rewind_at_next_write(base)
        await self._run(claim, choice)

    async def _run(self, claim: Claim, choice: Choice) -> None:
        turn = self.turn = ActorTurn(self._replica, claim, choice)
        turn.is_edit = self._before_edit is not None
        for row in self._offered:
            turn.offer(row)
        for id in self._withdrawn:
            turn.withdraw(id)
        await turn.run(self)
        if (failure := claim.failure) is not None and self._may_pass(failure):
            raise failure  # Another delivery goes on from the journal.
        if turn.result is not None:
            try:
                await self._end(claim, turn.rows, turn.result, None, turn.outcome)
            except (StateError, ThreadFullError) as error:  # The last entry cannot be stored.
                await self._fail(claim, turn.rows, error)
        elif turn.error is not None:
            if self._before_edit is not None and turn.is_refused:
                await undo_rewind(claim, self._before_edit)
            if turn.stopped or not await self._restart(claim, turn, turn.error):
                await self._fail(claim, turn.rows, turn.error)
        elif turn.stopped:
            await self._fail(claim, turn.rows, cancelled(self.thread_id, turn.stopped), stop=True)
        ended = {row.id for row, _, _ in self._ended}
        self.has_more = any(row.id not in ended for row in claim.mail) or (
            len(claim.mail) >= CLAIMED_AT_ONCE
        )

    async def _restart(self, claim: Claim, turn: ActorTurn, error: Exception) -> bool:
        """Keep a told message that failed for this host, which goes on with it after a delay."""
        settings, notes = self._replica.settings, notes_of(turn.lead)
        is_futile = claim.failure is not None or isinstance(error, ThreadPausedError)
        if notes.restarts >= settings.max_restarts or is_futile or body_of(turn.lead).asked:
            return False
        [lead] = await self._replica.mailboxes.get([turn.lead.id])
        notes = notes_of(lead)
        notes.restarts += 1
        kept = with_notes(lead, notes, keeper=self._replica.host.id)
        await self._end(claim, turn.joined, None, error, stored_error(error, turn.plan), kept=kept)
        log.warning("Restarting thread %r after %s.", self.thread_id, type(error).__name__)
        first = settings.restart_delay
        self.delay = min(first * 2.0 ** min(notes.restarts - 1, 32), max(first, MAX_RESTART_DELAY))
        return True

    async def _fail(
        self, claim: Claim, rows: list[MailRow], error: Exception, *, stop: bool = False
    ) -> None:
        """With `stop`, a thread that has recorded the turn is marked as cancelled."""
        turn = self.turn
        is_recorded = turn.is_recorded if turn else rows[0].state == "running"
        if turn and not (is_recorded or stop):
            # A resume that was refused has changed nothing for the turn that it was to rescue.
            rows = [row for row in rows if row.state != "running"]
        outcome = stored_error(error, turn.plan if turn else None)
        await self._end(claim, rows, None, error, outcome, cancelled=stop and is_recorded)

    async def _end(
        self,
        claim: Claim,
        rows: list[MailRow],
        result: RunResult[Any] | None,
        error: Exception | None,
        outcome: bytes,
        *,
        cancelled: bool = False,
        kept: MailRow | None = None,
    ) -> None:
        turn_id = self.turn.lead.id if self.turn else rows[0].id
        changes = MailChanges([kept] if kept else [])
        for row in rows:
            row = structs.replace(row, state="ended", turn=turn_id, outcome=outcome)
            if isinstance(error, MessageParkedError) and self.turn is None:
                row.state, row.keep = "parked", PARKED_FOR
            changes.save.append(row)
        if self.turn is not None and kept is None:
            self.turn.log.is_complete = True
            changes.events = await self.turn.new_events()
        # Shields the news of the commit, so that a shutdown costs no failure its report.
        with anyio.CancelScope(shield=True):
            await claim.finish(changes, cancelled=cancelled)
            if error is not None:
                rows = await self._not_withdrawn(claim, rows)
        self._ended += [(row, result, error) for row in rows]

    async def _not_withdrawn(self, claim: Claim, rows: list[MailRow]) -> list[MailRow]:
        """A cancel may have ended an unrecorded message first, and has then reported it."""
        ids = [row.id for row in rows if row.state == "waiting" and row.id not in claim.recorded]
        with suppress(StoreError):
            stored = await self._replica.mailboxes.get(ids) if ids else ()
            withdrawn = {row.id for row in stored if not row.turn}
            return [row for row in rows if row.id not in withdrawn]
        return rows


def _progress(saved: Saved) -> int:
    """A tool that kills its process leaves an error for a result, and that is no progress."""
    results = [*saved.messages, *(record.result for record in saved.calls.values())]
    below = sum(_progress(one) for children in saved.children.values() for one in children.values())
    return below + sum(isinstance(one, ToolMessage) and not one.is_error for one in results)
