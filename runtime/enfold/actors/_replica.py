"""What the parts of one open `Actors` share: its identity, its peers and the mail that it knows."""

from __future__ import annotations

import inspect
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import anyio
import anyio.abc
import msgspec
from msgspec import Struct

from .._api.requests import RunResult
from .._api.run import CURRENT
from .._api.scope import SCOPED
from .._journal.format import Saved
from .._journal.mail import Body, Mail, body_of, mail_of
from .._launch.runner import PreparedRun, Runnable
from .._run.expiry import signature_of
from .._run.plan import Plan
from .._run.spec import RunSpec
from .._run.turn import Turn
from .._support.notifier import Notifier
from ..stores._mail import HOST_ID_LENGTH, Host, MailRow, Query
from ..stores._mailboxes import mailboxes_of
from ._envelopes import HANDLING, Envelope, Waiter, Work
from ._errors import MessageStuckError, TurnCancelledError, cancelled
from ._event_log import EventLog
from ._outcomes import stored_error
from ._reports import Failure, Reports
from ._screening import unseal


class Settings(Struct, frozen=True):
    mailbox_size: int
    max_pending: int
    max_running: int
    wait_for_room: bool
    on_error: Callable[[Failure], object] | None
    max_restarts: int
    restart_delay: float
    context_factory: Callable[[Mail], Any] | None


class Replica:
    def __init__(self, agent: Runnable, settings: Settings, reporters: anyio.abc.TaskGroup) -> None:
        self.agent, self.settings, self.scoped = agent, settings, SCOPED.get()
        self.plan = agent.runner.plans.get(self.scoped)
        self.mailboxes = mailboxes_of(agent.store)
        self.host = Host(os.urandom(HOST_ID_LENGTH // 2).hex(), agent.name, signature_of(agent))
        self.peers: list[Host] = []
        self.envelopes: dict[str, Envelope] = {}  # by the id of the message, as the next two
        self.waiters: dict[str, Waiter] = {}
        self.logs: dict[str, EventLog] = {}  # of the messages whose turn runs here
        self.backlog = 0  # messages that are due: as last counted, with those sent and ended since
        self.is_closed = False  # whether it has stopped running turns
        self.has_left = False  # whether it has also let go of all who waited
        self.stops_under_way = 0
        self.stop_at = math.inf  # when it takes no further step that another process could take
        self.last_attempt: Work | None = None  # the turn that is parked if this process dies
        self._room: dict[str, Notifier] = {}

        self.changed = Notifier()  # some work has ended, or the store has been polled
        self.opener = HANDLING.get()
        self.context = copy_context()
        self.context.run(CURRENT.set, None)
        self.reports = Reports(
            settings.on_error, reporters, self.context, self.host.id, self.changed
        )

    # Waiting

    @contextmanager
    def waiting(self, id: str, thread_id: str) -> Iterator[Waiter]:
        waiter = self.waiters.get(id) or self.waiters.setdefault(id, Waiter(id, thread_id))
        waiter.log = self.logs.get(id) or waiter.log
        waiter.users += 1
        try:
            yield waiter
        finally:
            waiter.users -= 1
            if not waiter.users and self.waiters.get(id) is waiter:
                del self.waiters[id]

    async def room_in(self, thread_id: str) -> None:
        """Wait until one of the thread's messages ends here. Its senders take turns at this."""
        try:
            await self._room.setdefault(thread_id, Notifier()).wait()
        finally:
            self._room.pop(thread_id, None)

    def ended(
        self,
        row: MailRow,
        result: RunResult[Any] | None,
        error: Exception | None,
        *,
        reports: bool = True,
    ) -> None:
        """This process has stored the outcome of a message."""
        self.envelopes.pop(row.id, None)
        self.backlog = max(self.backlog - (not row.due), 0)
        if (waiter := self.waiters.pop(row.id, None)) is not None:
            waiter.finish(result, error)
        if error is not None and reports:
            is_heard = waiter is not None or isinstance(error, TurnCancelledError)
            self.reports.report(row, error, only_if_told=is_heard)
        if (room := self._room.get(row.thread_id)) is not None:
            room.notify()
        self.changed.notify()

    async def stop(
        self, thread_id: str, ids: Sequence[str], why: str, *, force: bool = False
    ) -> None:
        """End the messages that wait, and ask the turns of the others to stop."""
        error = cancelled(thread_id, why)
        self.stops_under_way += 1
        try:
            # Shields the commit and its reports, as the caller may be in the turn that it stops.
            with anyio.CancelScope(shield=True):
                for row in await self.mailboxes.stop(ids, why, stored_error(error), force=force):
                    # Whoever cancels a timer knows of it, so that is no failure to report.
                    self.ended(row, None, error, reports=row.due <= time.time())
        finally:
            self.stops_under_way -= 1
            self.changed.notify()

    # The timers of pauses

    def keep_timer(self, row: MailRow, turn: Turn) -> None:
        """Have the timer run here, if the run that pauses has objects that cannot be stored."""
        assert turn.journal is not None
        is_own = turn.inbox is None or turn.journal.lease.token.startswith(self.host.id)
        plan = turn.plan.everyone[0]
        if row.keeper or not is_own or plan.agent is not self.agent:
            return
        spec, has_context = turn.spec, turn.spec.context is not None
        needs_more = self.needs(plan) != self.plan.controls
        if has_context or needs_more:
            spec = RunSpec(
                thread_id=spec.thread_id,
                caller=spec.caller,
                context=spec.context,
                middleware=spec.middleware,
                scoped=(*self.scoped, *(one for one in spec.scoped if one not in self.scoped)),
                inherited=spec.inherited,
                timer=row.id,
            )
            envelope = self.envelopes[row.id] = Envelope(row, spec, asked=False)
            envelope.is_bound = needs_more or self.settings.context_factory is None
            envelope.is_posted, row.keeper = True, self.host.id

    def forget_timer(self, id: str) -> None:
        if id not in self.logs:  # Else it is the timer's own turn that has ended the pause.
            self.envelopes.pop(id, None)

    # Who may run a message

    async def keeper_of(self, row: MailRow) -> Host | None:
        """The other host for which the message is kept, if that one lives."""
        if row.keeper in ("", self.host.id):
            return None
        if all(peer.id != row.keeper for peer in self.peers):  # It may have opened just now.
            self.peers = (await self.mailboxes.poll(Query(self.host, hosts=True))).hosts or []
        return next((peer for peer in self.peers if peer.id == row.keeper), None)

    @property
    def has_successor(self) -> bool:
        return any(not one.leaving and one.signature == self.host.signature for one in self.peers)

    @property
    def hands_over(self) -> bool:
        """Whether it is closing, and leaves to other processes all that they can run."""
        return self.host.leaving and (self.has_successor or anyio.current_time() >= self.stop_at)

    def leaves_to_others(self, id: str) -> bool:
        if not self.hands_over:
            return False
        envelope = self.envelopes.get(id)
        return envelope is None or not (envelope.is_bound or envelope.is_attached)

    def needs(self, plan: Plan) -> tuple[str, ...]:
        """What a host must have for a message that was sent under `plan`."""
        others = [one for one in plan.middleware if not one.control]
        # The agent's own of the same name are counted too, so that they do not pass for these.
        extra = {one.name for one in others if one not in self.plan.middleware}
        return (*plan.controls, *(one.name for one in others if one.name in extra))

    async def spec_of(self, row: MailRow, saved: Saved) -> RunSpec:
        """The sender's own spec, or one rebuilt from the stored body. Raise if it cannot be."""
        if (envelope := self.envelopes.get(row.id)) is not None and envelope.stands_for(row):
            return envelope.spec
        body = body_of(row)
        if (lack := self._lack(body)) is None:
            try:
                return await self._rebuilt(row, body, saved)
            except Exception as error:
                lack = f"it could not be rebuilt here ({type(error).__name__}: {error})"
        raise MessageStuckError(
            f"Message {row.id} to thread {row.thread_id!r} waits, because {lack}. Run it with "
            "actors.retry, or drop it with actors.cancel."
        )

    def _lack(self, body: Body) -> str | None:
        if body.signature != self.host.signature:
            return (
                "it was sent to an agent without a name, whose prompt or tools differ from this "
                "one's. Give each agent that shares a store a name of its own"
            )
        if missing := missing_middleware(body, self.plan):
            return f"it was sent with {missing}, which these actors do not have"
        if body.context and self.settings.context_factory is None:
            return "it was sent with a context, and these actors have no context_factory"
        return None

    async def _rebuilt(self, row: MailRow, body: Body, saved: Saved) -> RunSpec:
        context = await self.context_for(mail_of(row))
        if body.context and context is None:
            raise ValueError("context_factory returned None")
        spec = self.stored_spec(row, body).replace(context=context)
        PreparedRun(self.agent.runner, spec)  # which checks the context
        return await unseal(self.agent, spec, body, saved)

    def stored_spec(self, row: MailRow, body: Body) -> RunSpec:
        load = self.plan.state_schema.load
        return RunSpec(
            messages=body.messages,
            thread_id=row.thread_id,
            state={k: load(k, msgspec.json.decode(v), change=True) for k, v in body.state.items()},
            discard_pause=body.discard_pause,
            answers=body.answers,
            caller=body.caller,
            scoped=self.scoped,
            screened=body.screened,
            by=body.by,
            replaces=body.replaces,
            timer=row.id if body.expires else "",
        )

    async def context_for(self, mail: Mail) -> Any:
        if self.settings.context_factory is None:
            return None
        context = self.settings.context_factory(mail)
        return await context if inspect.isawaitable(context) else context

    async def reading_spec(self, id: str, thread_id: str, caller: str | None) -> RunSpec:
        """For a run that only opens what guards have sealed, perhaps in a vault of the context."""
        spec = RunSpec(thread_id=thread_id, caller=caller, scoped=self.scoped)
        if not any(one.guarded for one in self.plan.everyone):
            return spec
        mail = Mail(id, thread_id, self.agent.name, "ended", None, [], {}, caller)
        return spec.replace(context=await self.context_for(mail))


def missing_middleware(body: Body, plan: Plan) -> str:
    """The names of those that the message was sent with, and that `plan` lacks."""
    own = [*plan.controls, *(one.name for one in plan.middleware if not one.control)]
    return ", ".join(Counter(body.middleware) - Counter(own))
