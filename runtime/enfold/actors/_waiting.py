"""Waiting for a message's outcome, and stopping a message, wherever its turn runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio

from .._api.requests import RunResult
from .._api.run import current_run
from .._journal.format import Saved
from .._journal.mail import Outcome, decode_outcome
from .._launch.runner import store_of
from .._run.spec import RunSpec
from .._run.view import RunView
from .._support.concurrency import reraise, run_to_end
from ..errors import StoreError, ThreadBusyError
from ..stores._mail import MailRow
from ._envelopes import HANDLING, Envelope, Waiter, work_of
from ._errors import closed, not_found
from ._event_log import Place
from ._outcomes import error_of, result_of, thread_after
from ._replica import Replica
from ._sending import Draft, Sender
from ._supervisor import Supervisor


@asynccontextmanager
async def asking(
    supervisor: Supervisor, sender: Sender, draft: Draft, pacer: Place | None = None
) -> AsyncIterator[Waiter]:
    """Send a message. Leaving the block before its end cancels it, unless it is detached."""
    replica, thread_id = supervisor.replica, draft.spec.thread_id
    assert thread_id is not None
    with waiting_for(supervisor, thread_id), ExitStack() as stack:
        own: Envelope | None = None  # unless its key shows the message to be an earlier sender's
        waiter = None
        try:
            async with sender.in_order(draft):
                envelope = await sender.envelope(draft)
                is_awaited = envelope.row.id in replica.waiters
                waiter = stack.enter_context(replica.waiting(envelope.row.id, thread_id))
                stack.enter_context(supervisor.noting_ask(envelope.row))
                if not is_awaited:
                    waiter.is_posted, waiter.pacer = False, pacer
                try:
                    row = await sender.post(envelope)
                except anyio.get_cancelled_exc_class():  # The commit may have been made.
                    own = None if envelope.row.digest else envelope
                    raise
                finally:
                    waiter.is_posted = True
            own = envelope if row is envelope.row else None
            envelope.is_attached &= own is not None
            settle_if_ended(replica, waiter, row)
            yield waiter
        finally:
            if waiter is not None and pacer is not None and waiter.pacer is pacer:
                waiter.stop_pacing()
            if own and own.is_attached and waiter and not (waiter.is_done or replica.is_closed):
                await run_to_end(_withdraw, supervisor, own)


def settle_if_ended(replica: Replica, waiter: Waiter, row: MailRow) -> None:
    if not row.is_open and row.id not in replica.logs and not waiter.is_done:
        waiter.row = row
        waiter.finish(None, None)
    elif replica.has_left:  # Nobody is left to hear of its end.
        waiter.finish(None, closed(row.id))


async def _withdraw(supervisor: Supervisor, envelope: Envelope) -> None:
    """The turn must not outlive its sender's call. That of another sender goes on."""
    row, why = envelope.row, "its sender was cancelled"
    envelope.stopped = why
    delivery = supervisor.delivery_of(row.thread_id)
    turn = delivery.turn if delivery else None
    if turn is not None and row.id in (one.id for one in turn.joined):
        return
    with suppress(StoreError):  # `stopped` still keeps it from running in this process
        await stop(supervisor, row.thread_id, [row.id], why)
    if turn is not None and turn.lead.id == row.id:
        while supervisor.delivery_of(row.thread_id) is delivery:
            await supervisor.replica.changed.wait()


async def stop(supervisor: Supervisor, thread_id: str, ids: Sequence[str], why: str) -> None:
    """Messages that wait end at once. Turns are asked to stop, here or through the store."""
    replica, delivery = supervisor.replica, supervisor.delivery_of(thread_id)
    turn, here = delivery.turn if delivery else None, set[str]()
    for id in ids:
        if (envelope := replica.envelopes.get(id)) is not None:
            envelope.stopped = why
        if delivery is not None:
            delivery.withdraw(id)
    if turn is not None and turn.lead.id in ids and not turn.is_over:
        turn.stop(why)
        # A recorded turn is marked in the store too, or it would go on if this process died now.
        here = {row.id for row in (turn.joined if turn.is_recorded else turn.rows)}
    if others := [id for id in ids if id not in here]:
        await replica.stop(thread_id, others, why)
        supervisor.wake(thread_id, stopped=others)  # A stopped turn may have no host to end it.


@contextmanager
def waiting_for(supervisor: Supervisor, thread_id: str) -> Iterator[None]:
    """Note that the caller's turn, if it is in one, waits for the thread. Refuse a deadlock."""
    _refuse_deadlock(supervisor, thread_id)
    work, lender = HANDLING.get(), work_of(supervisor.replica.host.id)
    waiting = {one for one in (work, lender) if one is not None}
    for one in waiting:
        one.asked.append((supervisor, thread_id))
    if lender is not None:
        supervisor.lenders.setdefault(thread_id, []).append(lender)
    try:
        yield
    finally:
        for one in waiting:
            one.asked.remove((supervisor, thread_id))
        if lender is not None:
            supervisor.lenders[thread_id].remove(lender)
            if not supervisor.lenders[thread_id]:
                del supervisor.lenders[thread_id]


def _refuse_deadlock(supervisor: Supervisor, thread_id: str) -> None:
    """Follow who waits for whom, and refuse a wait that leads back to the caller."""
    run, held = current_run(), set()
    while isinstance(run, RunView):
        if run.agent is not None:
            held.add((store_of(run.turn.spec, run.turn.plan), run.thread_id))
        run = run.parent
    wanted, seen = [(supervisor, thread_id)] if held else [], set()
    while wanted:
        owner, one = wanted.pop()
        if (owner.replica.agent.store, one) in held:
            raise ThreadBusyError(
                f"A turn on thread {one!r} asked its own thread, directly or through others, and "
                "would wait for itself. Use `tell`, which does not wait."
            )
        if (delivery := owner.delivery_of(one)) is not None and delivery not in seen:
            seen.add(delivery)
            wanted += delivery.asked


async def until_done(waiter: Waiter) -> None:
    while not waiter.is_done:
        await waiter.changed.wait()


async def outcome_of(replica: Replica, waiter: Waiter) -> RunResult[Any]:
    """The result of a message that is done, or its error."""
    if waiter.result is not None:
        return waiter.result
    outcome, spec, saved = await stored_outcome(replica, waiter)
    return await result_of(replica.agent, spec, outcome, saved)


async def stored_outcome(replica: Replica, waiter: Waiter) -> tuple[Outcome, RunSpec, Saved]:
    if waiter.error is not None:
        reraise(waiter.error)
    if waiter.row is None or not waiter.row.outcome:
        raise not_found(waiter.id)
    outcome = decode_outcome(waiter.row.outcome)
    if outcome.error is not None:
        raise error_of(outcome.error)
    spec = await replica.reading_spec(waiter.id, waiter.thread_id, outcome.caller)
    return outcome, spec, await thread_after(replica.agent, waiter.thread_id, outcome)
