"""One attempt at a turn: the run, the messages that join it, and the events that it gives."""

from __future__ import annotations

from typing import Any

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._api.requests import RunResult
from .._api.run import CALLER
from .._api.scope import SCOPED
from .._journal.mail import encode, notes_of
from .._launch.runner import PreparedRun
from .._loop.lifecycle import resume, start
from .._run.inbox import Inbox
from .._run.questions import stored_answer
from .._run.spec import RunSpec
from .._run.streamer import Streamer
from .._run.view import RunView
from .._values.schema import plain
from ..errors import RejectedError
from ..events import Event, Progress, SubagentEvent
from ..stores._mail import EventBatch, MailRow
from ._aside import has_redactors, replay, turn_after
from ._choosing import Choice
from ._claim import Claim
from ._envelopes import HANDLING, Work
from ._errors import MessageStuckError
from ._event_log import EventLog
from ._outcomes import stored_result
from ._replica import Replica
from ._reports import log as logger

INTERRUPTED = "a newer message interrupted it"


class ActorTurn(Inbox):
    result: RunResult[Any] | None = None
    error: Exception | None = None
    outcome = b""  # the stored form of the result
    stopped = ""  # why it was cancelled
    is_over = False  # whether the run has ended, so that only its outcome is left to store
    is_edit = False  # whether its message takes the place of part of the conversation
    is_watched = False  # whether a reader in another process wants its events

    _run: RunView | None = None
    _has_only_notice = False
    _interrupter = ""  # a message that stops the turn once its own message is recorded
    _written: int | None = None  # the number of the last event that is in the store

    def __init__(self, replica: Replica, claim: Claim, choice: Choice) -> None:
        super().__init__()
        self.lead, self.spec, self.joined = choice.lead, choice.spec, choice.joined
        self._prepared = _Run(replica.agent.runner, self.spec)
        self.plan = self._prepared.plan
        self.scope, self.log = anyio.CancelScope(), EventLog()
        self._replica, self._claim = replica, claim
        self._offered = {row.id: row for row in claim.mail if row.state == "waiting"}
        self._known = {row.id for row in claim.mail} | {self.lead.id}
        self._offered.pop(self.lead.id, None)
        messages = claim.saved.messages
        if self.lead.state == "running":
            self._since = notes_of(self.lead).since
        else:
            self._since = (messages[-1].id or "") if messages else ""
            for row in [self.lead, *self.joined]:
                claim.take(row, self.lead.id, self._since)

    @property
    def rows(self) -> list[MailRow]:
        return [self.lead, *self.joined]

    @property
    def is_recorded(self) -> bool:
        return self.lead.state == "running" or bool(self._claim.recorded)

    @property
    def is_refused(self) -> bool:
        """Whether a limit or a guard has turned the message down before it got any reply."""
        is_early = self._has_only_notice or not self._prepared.has_replied
        return isinstance(self.error, RejectedError) and is_early

    async def run(self, work: Work) -> None:
        """Leave a result or an error. With neither, the turn was stopped or handed over."""
        envelope = self._replica.envelopes.get(self.lead.id)
        for variable, value in ((envelope and envelope.variables) or {}).items():
            variable.set(value)
        HANDLING.set(work)
        CALLER.set(self.spec.caller)
        SCOPED.set(tuple(self.spec.scoped))  # for the runs that this one starts
        try:
            with self.scope:
                await checkpoint_if_cancelled()
                await self._prepared.run(Streamer(self.log), self)
        except Exception as error:
            self.result, self.error = None, error
        except anyio.get_cancelled_exc_class():
            # Unless the actors are being cancelled, a tool let out an asyncio.CancelledError of
            # its own. Passed on, that would cancel the turns of all other threads.
            await checkpoint_if_cancelled()
            self.stopped = self.stopped or "its task was cancelled"
        self.is_over = True

    async def work(self, run: RunView) -> None:
        streamer, self._run = run.turn.streamer, run
        assert streamer is not None
        run.turn.load(self._claim)
        if self.lead.state == "running":
            await replay(run, streamer, self._claim.saved, self._since)
            self.log.summarize(len(self.log.recent))
        for row in self.rows:
            self._show_to_waiter(row)
        result = await (start(run) if self.spec.messages else resume(run))
        if self.is_edit and result.stop_reason in ("limit", "moderation"):
            self._refuse_lone_notice(result)
        self.outcome, self.result = await stored_result(run, result, self._since), result
        await streamer.finish(run, result)

    def _refuse_lone_notice(self, result: RunResult[Any]) -> None:
        """A conversation is not given up for a notice. The error tells the sender that it stays."""
        replies = [m for m in turn_after(result.messages, self._since) if m.role == "assistant"]
        if len(replies) == 1:
            self._has_only_notice = True
            self._claim.drop_last_entry()
            raise RejectedError(
                replies[0].text, status=403 if result.stop_reason == "limit" else 422
            )

    def _show_to_waiter(self, row: MailRow) -> None:
        self._replica.logs[row.id] = self.log
        if (waiter := self._replica.waiters.get(row.id)) is not None:
            waiter.follow(self.log)
            self.log.pacer = self.log.pacer or waiter.pacer

    def stop(self, why: str) -> None:
        self.stopped = self.stopped or why
        self.scope.cancel()

    # Other messages

    def knows(self, id: str) -> bool:
        return id in self._known

    def offer(self, row: MailRow) -> None:
        """A message that steers or interrupts has arrived."""
        if row.id not in self._known:
            self._known.add(row.id)
            self._offered[row.id] = row
            if row.on_busy == "interrupt":
                self._interrupter = row.id
                if self.is_recorded:
                    self.stop(INTERRUPTED)

    def withdraw(self, id: str) -> None:
        self._offered.pop(id, None)

    async def fetch(self) -> list[RunSpec]:
        specs = []
        for row in [row for row in self._offered.values() if row.is_urgent]:
            spec = await self._spec_to_join(row)
            if self._offered.pop(row.id, None) and spec is not None and not self.stopped:
                if row.id == self._interrupter:
                    self._interrupter = ""
                specs.append(spec)
                self.joined.append(row)
                self._claim.take(row, self.lead.id, self._since)
                self._show_to_waiter(row)
        return specs

    async def _spec_to_join(self, row: MailRow) -> RunSpec | None:
        """A message must not be handled with another sender's permissions, or past its guards."""
        try:
            new, own = await self._replica.spec_of(row, self._claim.saved), self.spec
        except MessageStuckError:
            return None
        waiter, envelope = self._replica.waiters.get(row.id), self._replica.envelopes.get(row.id)
        fits = (
            new.messages
            and not new.replaces
            and not (new.state or (waiter and waiter.pacer) or (envelope and envelope.stopped))
            and (new.caller, new.scoped, new.middleware) == (own.caller, own.scoped, own.middleware)
            and (new.context is own.context or (new.context == own.context) is True)
        )
        return new if fits else None

    async def between_steps(self) -> None:
        await self._claim.record_taken()
        if self._interrupter:
            self.stop(INTERRUPTED)
        elif self._replica.leaves_to_others(self.lead.id):
            self.scope.cancel()
        if self.scope.cancel_called:
            await checkpoint()

    # Events for other processes

    async def new_events(self) -> EventBatch | None:
        """The next batch to write. If it is lost, call `rewrite_events`."""
        run, log = self._run, self.log
        is_due = self._written != log.end or log.is_complete
        if run is None or not self.is_watched or not is_due:
            return None
        batch, self._written = log.batch_after(self._written), log.end
        # No guard sees what a tool reports as its progress, so under guards it is not stored.
        keeps_progress = not any(one.guarded for one in self.plan.everyone)
        batch.events = [_storable(event, keeps_progress) for event in batch.events]
        try:
            stored = encode([run.caller, batch])
            if has_redactors(run.turn.plan):
                stored = encode([run.caller, await stored_answer(plain(batch), run)])
        except Exception as error:  # The reader gets the turn from the journal when it has ended.
            logger.warning("Events of thread %r cannot be stored: %r", run.thread_id, type(error))
            return None
        lease, replaces = self._claim.lease, batch.summary is not None
        return EventBatch(lease.thread_id, lease.token, self.lead.id, stored, replaces)

    def rewrite_events(self) -> None:
        self._written = None


class _Run(PreparedRun):
    def _work(self, run: RunView) -> Any:
        turn = run.turn.inbox
        assert isinstance(turn, ActorTurn)
        return turn.work(run)


def _storable(event: Event, keeps_progress: bool) -> Event:
    """Progress that cannot be stored loses its data, and keeps its number."""
    if isinstance(event, SubagentEvent) and isinstance(event.event, Progress):
        return SubagentEvent(event.path, _progress(event.event, keeps_progress))
    return _progress(event, keeps_progress) if isinstance(event, Progress) else event


def _progress(event: Progress, keeps_data: bool) -> Progress:
    try:
        return Progress(plain(event.data) if keeps_data else None)
    except (TypeError, ValueError):
        return Progress(None)
