"""Sending a message: screening it, making it storable, and waiting for room."""

from __future__ import annotations

import hmac
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import copy_context
from hashlib import sha256
from typing import cast
from weakref import WeakKeyDictionary

import anyio
import msgspec
from anyio.lowlevel import checkpoint
from msgspec import Raw, Struct

from .._api.run import Run, current_run
from .._journal.journal import check_thread_id
from .._journal.mail import A_DAY, Body, Mail, decode_outcome, encode
from .._launch.runner import PreparedRun
from .._run.plan import Plan
from .._run.spec import RunSpec
from .._run.tool_view import ToolRun
from .._values.ids import random_hex
from .._values.schema import plain
from .._values.state import SPECIAL_KEYS
from ..errors import StateError, ThreadBusyError
from ..stores._mail import KEYED, MailRow, OnBusy
from ._envelopes import HANDLING, Envelope, work_of
from ._errors import ActorsClosedError, KeyReusedError, MailboxFullError
from ._poller import Poller
from ._screening import screen
from ._supervisor import Supervisor

ASKED_FOR = 60.0  # seconds for which an outcome is kept when its sender is waiting for it
RETRY_FULL_AFTER = 0.2

_SENT: WeakKeyDictionary[Run, Counter[tuple[int, str, str]]] = WeakKeyDictionary()


class Draft(Struct):
    """A message, as its sender gave it."""

    spec: RunSpec
    on_busy: OnBusy
    key: str | None = None
    due: float = 0.0
    asked: bool = False
    detach: bool = False


class Sender:
    def __init__(self, supervisor: Supervisor, poller: Poller) -> None:
        self.is_closing = False  # whether only running turns may send
        self._supervisor, self._replica, self._poller = supervisor, supervisor.replica, poller
        self._lines: dict[str, tuple[anyio.Lock, list[None]]] = {}
        self._line_for_room = anyio.Lock(fast_acquire=True)

    @asynccontextmanager
    async def in_order(self, draft: Draft) -> AsyncIterator[None]:
        """The senders to one thread take turns, so that none overtakes while another waits."""
        thread_id = cast(str, draft.spec.thread_id)
        check_thread_id(thread_id)
        await checkpoint()
        self._check_open()
        # Those in line may be waiting for room behind the very pause that this message ends.
        ends_pause = draft.spec.discard_pause or not draft.spec.messages
        if ends_pause or draft.due or not self._may_wait():
            yield
            return
        lock, users = self._lines.get(thread_id) or self._lines.setdefault(
            thread_id, (anyio.Lock(fast_acquire=True), [])
        )
        users.append(None)
        try:
            async with lock:
                yield
        finally:
            users.pop()
            if not users:
                del self._lines[thread_id]

    def _check_open(self) -> None:
        replica = self._replica
        if replica.is_closed or (self.is_closing and work_of(replica.host.id) is None):
            raise ActorsClosedError("The actors are shutting down, and take no new message.")

    def _may_wait(self) -> bool:
        """A turn that waited might be the very one that has to end to make room."""
        return HANDLING.get() is self._replica.opener

    async def envelope(self, draft: Draft) -> Envelope:
        """Check and screen the message. A bad context or a guard's block is the sender's error."""
        replica, spec = self._replica, draft.spec
        thread_id, name = cast(str, spec.thread_id), replica.agent.name
        own_context = spec.context is not None
        body = Body(discard_pause=spec.discard_pause, caller=spec.caller, asked=draft.asked)
        body.by, body.replaces = spec.by, spec.replaces
        if not own_context and replica.settings.context_factory is not None:
            due, messages, state = draft.due or None, [*spec.messages], spec.state or {}
            mail = Mail("", thread_id, name, "waiting", due, messages, state, spec.caller)
            spec = spec.replace(context=await replica.context_for(mail))
        plan = PreparedRun(replica.agent.runner, spec).plan
        body.state = _stored_state(spec, plan)
        local = await screen(replica.agent, plan, spec, body)
        body.middleware = replica.needs(plan)
        body.context, body.signature = spec.context is not None, replica.host.signature

        row = MailRow("", thread_id, name, _encoded(body), draft.due)
        row.passes_pause = draft.asked or spec.discard_pause
        work = HANDLING.get()
        is_own_turn = work is not None and work.slot and work.thread_id == spec.thread_id
        row.on_busy = draft.on_busy
        if is_own_turn and draft.on_busy == "interrupt" and not draft.due:
            row.on_busy = "steer"
        await self._identify(row, draft, is_guarded=body.messages != [*spec.messages])

        envelope = Envelope(row, local, asked=draft.asked)
        envelope.is_attached = draft.asked and not draft.detach
        has_factory = replica.settings.context_factory is not None
        envelope.is_bound = body.middleware != replica.plan.controls or (
            own_context and not has_factory
        )
        # Another agent without a name may share the store, so such mail stays with its sender.
        if envelope.is_bound or draft.asked or body.signature or (own_context and not draft.due):
            row.keeper = replica.host.id
        if draft.asked:
            envelope.sender = work
            if current_run() is None:
                envelope.variables = (
                    copy_context()
                )  # as in `agent.run`: a parent span, a request id
        return envelope

    async def _identify(self, row: MailRow, draft: Draft, *, is_guarded: bool) -> None:
        run = current_run()
        row.keep = ASKED_FOR if draft.asked and not draft.detach else A_DAY
        # Trying every phone number must not find the one that a guard has removed.
        length = 4 if is_guarded else 32
        if draft.key is not None:
            row.id, row.keep = keyed_id(row, draft.key), A_DAY
            row.digest = _digest(draft.key, draft.spec)[:length]
        elif isinstance(run, ToolRun):
            digest = _digest("", draft.spec)[:length]
            row.id, row.keep = await self._id_in_tool(run, row, digest), A_DAY
        else:  # Ids that rise with the time keep the writes to an index close together.
            row.id = f"m{time.time_ns() >> 20:x}{random_hex(10)}"

    async def _id_in_tool(self, run: ToolRun, row: MailRow, digest: str) -> str:
        """The same when the tool runs again, unless the message that it sent before has failed."""
        sent = _SENT.setdefault(run, Counter())
        while True:
            sent[run.attempts, row.thread_id, digest] += 1
            count = sent[run.attempts, row.thread_id, digest]
            id = keyed_id(row, f"\0{run.idempotency_key}/{digest}/{count}")
            earlier = await self._replica.mailboxes.get([id])
            if not (earlier and earlier[0].outcome and decode_outcome(earlier[0].outcome).error):
                return id

    async def post(self, envelope: Envelope) -> MailRow:
        """Store the message, once there is room. Return its row, or that of an earlier sending."""
        replica, row = self._replica, envelope.row
        # It is known before the commit, because a delivery may claim it right after.
        is_first = replica.envelopes.setdefault(row.id, envelope) is envelope
        has_room = replica.backlog < replica.settings.max_pending
        if replica.mailboxes.durable and has_room and not row.due:
            self._supervisor.wake_early(row.thread_id)
        stored = None
        try:
            stored = await self._post(row)
        except Exception:
            if is_first:
                replica.envelopes.pop(row.id, None)
            raise
        finally:  # After a cancellation it is not known whether the commit was made.
            envelope.is_posted = True
            if row.id in replica.envelopes and not row.due:
                self._supervisor.wake(row.thread_id, stored if stored is row else None)
        is_needed = stored.is_open and (envelope.is_bound or not row.due)
        if is_first and not (is_needed and envelope.stands_for(stored)):
            replica.envelopes.pop(row.id, None)
        if not envelope.has_content_of(stored):
            raise KeyReusedError(
                f"Thread {row.thread_id!r} has had another message with this key. Give each "
                "message a key of its own, and repeat a key only with the same content."
            )
        return stored

    async def _post(self, row: MailRow) -> MailRow:
        replica, settings = self._replica, self._replica.settings
        while True:
            self._check_open()
            if row.due or replica.backlog < settings.max_pending or await self._has_room_now():
                posted = await self._try(row)
                if isinstance(posted, MailRow):
                    return posted
                if posted == "busy":
                    raise ThreadBusyError(
                        f"Thread {row.thread_id!r} is busy with another message. Send this one "
                        'later, or with on_busy="queue".'
                    )
                what = "has no room for another timer" if row.due else "has a full mailbox"
                problem, setting = f"Thread {row.thread_id!r} {what}", "mailbox_size"
            elif row.digest and (found := await replica.mailboxes.get([row.id])):
                return found[0]
            else:
                problem, setting = "Too many messages are waiting", "max_pending"
            if row.due or not settings.wait_for_room or not self._may_wait():
                raise MailboxFullError(f"{problem}. Try again later, or raise {setting}.")
            await self._wait_for_room(row.thread_id if setting == "mailbox_size" else None)

    async def _try(self, row: MailRow) -> MailRow | str:
        replica, posted = self._replica, None
        replica.backlog += not row.due  # first, so that senders at the same time see each other
        try:
            posted = await replica.mailboxes.post(row, replica.settings.mailbox_size)
            return posted
        finally:
            if posted is not row and not row.due:
                replica.backlog = max(replica.backlog - 1, 0)

    async def _wait_for_room(self, thread_id: str | None) -> None:
        """Until a message here ends. Other processes make room too, which only trying shows."""
        replica = self._replica
        if thread_id is not None:
            with anyio.move_on_after(RETRY_FULL_AFTER):
                await replica.room_in(thread_id)
            return
        async with self._line_for_room:  # Only the first looks, or each end would wake them all.
            while not await self._has_room_now():
                with anyio.move_on_after(RETRY_FULL_AFTER):
                    await replica.changed.wait()

    async def _has_room_now(self) -> bool:
        """Under `max_pending`, by a count that is recent."""
        replica = self._replica
        is_stale = anyio.current_time() >= self._poller.counted_at + RETRY_FULL_AFTER
        if is_stale and replica.backlog >= replica.settings.max_pending:
            await self._poller.count_backlog()
        self._check_open()
        return replica.backlog < replica.settings.max_pending


def _stored_state(spec: RunSpec, plan: Plan) -> dict[str, Raw]:
    state = spec.state or {}
    if not state.keys().isdisjoint(SPECIAL_KEYS):
        raise StateError("`state` sets ordinary keys only. Pass messages as the input.")
    return {key: Raw(plan.state_schema.dump(key, v, change=True)) for key, v in state.items()}


def _encoded(body: Body) -> bytes:
    try:
        return encode(body)
    except (TypeError, ValueError) as error:
        raise StateError(
            f"The message cannot be stored: {error}. Keep its text valid Unicode, and the "
            "arguments of its tool calls plain JSON."
        ) from None


def keyed_id(row: MailRow, key: str) -> str:
    name = f"{row.agent}\0{row.thread_id}\0{key}".encode(errors="surrogatepass")
    return KEYED + sha256(name).hexdigest()[:32]


def _digest(key: str, spec: RunSpec) -> str:
    messages = [one.replace(id=None, created_at=None) for one in spec.messages]
    content = [messages, spec.state or None, spec.answers, spec.discard_pause, spec.caller]
    data = msgspec.json.encode(content, enc_hook=plain, order="sorted")
    return hmac.digest(key.encode(errors="surrogatepass"), data, "sha256").hex()
