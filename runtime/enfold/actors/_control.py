"""Following, cancelling and retrying messages that any process may have sent."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from msgspec import structs

from .._journal.format import Saved
from .._journal.mail import (
    A_DAY,
    EXPIRY,
    Body,
    Notes,
    body_of,
    encode,
    find_by_id,
    ids_to_cancel,
    mail_of,
    notes_of,
    with_notes,
)
from .._journal.reading import read_saved
from .._launch.runner import PreparedRun
from .._run.plan import Plan
from .._run.spec import RunSpec
from ..errors import ThreadError
from ..stores._mail import MailRow
from ._envelopes import Envelope, Waiter
from ._errors import MessageStuckError, closed, not_found
from ._hosting import Hosting
from ._replica import Replica, missing_middleware
from ._screening import unseal
from ._waiting import settle_if_ended, stop, until_done, waiting_for


@asynccontextmanager
async def following(
    host: Hosting, thread_id: str | None, id: str
) -> AsyncIterator[tuple[Replica, Waiter | None]]:
    """Wait for a message, or without an `id` for the one whose turn it is, if any."""
    replica = host.replica
    if thread_id is not None and not id:
        row = await _current(replica, thread_id)
        if row is None:
            yield replica, None
            return
    else:
        row = await _find(replica, thread_id, id)
    with ExitStack() as stack:
        if row.is_open:
            stack.enter_context(waiting_for(host.supervisor, row.thread_id))
        waiter = stack.enter_context(replica.waiting(row.id, row.thread_id))
        waiter.elsewhere = row.turn
        settle_if_ended(replica, waiter, row)
        if thread_id is not None and row.id not in replica.logs:
            host.poller.poll_soon()
        yield replica, waiter


async def cancel(host: Hosting, thread_id: str, turn: str | None, queued: bool) -> bool:
    replica = host.replica
    if turn is None and not queued:
        if (current := await _current(replica, thread_id)) is None:
            return False
        is_expiry = current.id.startswith(EXPIRY) and not current.turn
        ids = [] if is_expiry else [current.id]
    else:
        ids = await ids_to_cancel(replica.mailboxes, replica.agent.name, thread_id, turn)
    with ExitStack() as stack:
        waiters = [stack.enter_context(replica.waiting(id, thread_id)) for id in ids]
        to_stop, stopped = ids, {""}
        while to_stop:
            if replica.has_left:
                raise closed(to_stop[0])
            await stop(host.supervisor, thread_id, to_stop, "it was cancelled")
            stopped.update(to_stop)
            # A message that was waiting may have been steered into a turn meanwhile.
            still_open = [one.id for one in waiters if not one.is_done]
            rows = await replica.mailboxes.get(still_open) if still_open else []
            to_stop = [*{row.turn for row in rows if row.is_open} - stopped]
        for waiter in waiters:
            await until_done(waiter)
    return bool(ids)


async def retry(host: Hosting, id: str, given: RunSpec) -> MailRow:
    replica, row = host.replica, await _find(host.replica, None, id, any_agent=True)
    if row.state == "ended" or id in replica.logs:
        raise ThreadError(
            f"Message {id} is neither parked nor stuck, so there is nothing to retry."
        )
    body, notes = body_of(row), notes_of(row)
    context = (
        given.context if given.context is not None else await replica.context_for(mail_of(row))
    )
    saved = await read_saved(replica.agent.store, row.thread_id) or Saved()
    if row.state == "parked" and notes.run and notes.run != saved.at.run:
        # The thread has gone on, so the message gets a new turn at its end.
        body.messages, notes = [one.replace(id=None) for one in body.messages], Notes()
    spec = replica.stored_spec(row, body)
    spec = spec.replace(context=context, middleware=given.middleware, scoped=given.scoped)
    plan = PreparedRun(replica.agent.runner, spec).plan
    _check_needs(id, body, plan, context)
    spec = await unseal(replica.agent, spec, body, saved)
    body.middleware, body.signature = replica.needs(plan), replica.host.signature
    body.context = context is not None
    row = with_notes(
        structs.replace(row, agent=replica.agent.name, body=encode(body), keeper=replica.host.id),
        Notes(notes.run, notes.since),
        state="running" if notes.run else "waiting",
        keep=A_DAY,
        outcome=b"",
    )
    envelope = replica.envelopes[id] = Envelope(row, spec, asked=False)
    envelope.is_bound = True
    await replica.mailboxes.revive(row)
    envelope.is_posted = True
    host.supervisor.wake(row.thread_id)
    return row


def _check_needs(id: str, body: Body, plan: Plan, context: object) -> None:
    if missing := missing_middleware(body, plan):
        lack = f"{missing}. Pass it again, as with retry(..., middleware=[...])"
    elif body.context and context is None:
        lack = "a context. Pass it again, as with retry(..., context=...)"
    else:
        return
    raise MessageStuckError(f"Message {id} was sent with {lack}, or cancel it and send it anew.")


async def _find(
    replica: Replica, thread_id: str | None, id: str, *, any_agent: bool = False
) -> MailRow:
    for row in await find_by_id(replica.mailboxes, id):
        if thread_id in (None, row.thread_id) and (any_agent or row.agent == replica.agent.name):
            return row
    raise not_found(id)


async def _current(replica: Replica, thread_id: str) -> MailRow | None:
    """The message whose turn is running, or is about to."""
    due = await replica.mailboxes.find("due", replica.agent.name, thread_id, 2**31)
    if running := [row for row in due if row.turn == row.id or row.id in replica.logs]:
        return running[0]
    if due and not due[0].passes_pause:
        saved = await read_saved(replica.agent.store, thread_id)
        if saved is not None and saved.status() == "paused":
            due = [row for row in due if row.passes_pause]
    return due[0] if due else None
