"""Which of a claimed thread's messages has the next turn, and what keeps one from it."""

from __future__ import annotations

from msgspec import Struct

from .._journal.format import Saved
from .._journal.mail import body_of
from .._run.spec import RunSpec
from ..stores._mail import CLAIMED_AT_ONCE, MailRow
from ._claim import Claim
from ._errors import MessageStuckError
from ._replica import Replica


class Choice(Struct):
    lead: MailRow
    spec: RunSpec
    joined: list[MailRow]  # recorded already, as part of the same run


class Blocked(Struct):
    """The thread has mail, and none of it can run here now."""

    is_left_to_others: bool = False
    error: MessageStuckError | None = None  # of the message that holds up the others


class Abandoned(Struct):
    """Messages that cannot run, whose sender died waiting, and that a new sender waits behind."""

    rows: list[MailRow]


async def choose(replica: Replica, claim: Claim) -> Choice | Blocked | Abandoned:
    rows, saved = claim.mail, claim.saved
    running = sorted((one for one in rows if one.state == "running"), key=lambda m: m.turn != m.id)
    if running or saved.status() != "paused":
        return await _in_order(replica, rows, running, saved)
    if _is_resume(rows[0]) or await claim.status() == "paused":
        return await _past_pause(replica, await _all(replica, rows), saved)
    # The run broke off before it gave its questions to anybody, so no answer will come.
    choice = await _in_order(replica, rows, running, saved)
    if isinstance(choice, Choice) and choice.spec.messages:
        choice.spec = choice.spec.replace(discard_pause=True)
    return choice


async def _in_order(
    replica: Replica, rows: list[MailRow], running: list[MailRow], saved: Saved
) -> Choice | Blocked | Abandoned:
    lead = running[0] if running else rows[0]
    choice = await _prepare(replica, lead, saved)
    if isinstance(choice, Blocked):
        if choice.error is None:
            return choice
        return await _past_stuck(replica, await _all(replica, rows), running, saved, choice)
    if running:
        return Choice(
            lead, choice.spec.replace(messages=(), state=None, answers=None, timer=""), running[1:]
        )
    return choice


async def _past_stuck(
    replica: Replica, rows: list[MailRow], running: list[MailRow], saved: Saved, blocked: Blocked
) -> Choice | Blocked | Abandoned:
    waiting = [row for row in rows if row.state == "waiting"]
    for row in filter(_is_resume, waiting if running else ()):
        # A resume may bring the context or the middleware that the recorded turn lacks.
        if isinstance(choice := await _prepare(replica, row, saved), Choice):
            return Choice(row, choice.spec, running)
    while not running and waiting and waiting[0].due:  # A timer has no place in the order to keep.
        choice = await _prepare(replica, waiting.pop(0), saved)
        if isinstance(choice, Choice) or choice.error is None:
            return choice
    if not running:
        if not waiting:
            return Blocked()
        choice = await _prepare(replica, waiting[0], saved)
        if isinstance(choice, Choice) or choice.error is None:
            return choice
        blocked = choice
    stuck = running or waiting[:1]
    is_awaited = any(row.id in replica.waiters and row.id in replica.envelopes for row in waiting)
    return Abandoned(stuck) if is_awaited and body_of(stuck[0]).asked else blocked


async def _past_pause(replica: Replica, rows: list[MailRow], saved: Saved) -> Choice | Blocked:
    blocked = Blocked()
    for row in (one for one in rows if one.passes_pause):
        discards = body_of(row).discard_pause
        # Once the pause is given up, the messages that have waited behind it come first.
        lead = next(one for one in rows if not _is_resume(one)) if discards else row
        if isinstance(choice := await _prepare(replica, lead, saved), Choice):
            return Choice(lead, choice.spec.replace(discard_pause=discards), [])
        blocked = Blocked(choice.is_left_to_others, None if row.due else choice.error)
    return blocked


async def _prepare(replica: Replica, row: MailRow, saved: Saved) -> Choice | Blocked:
    if replica.leaves_to_others(row.id):
        return Blocked(is_left_to_others=True)
    keeper = await replica.keeper_of(row)
    if keeper is not None and not keeper.leaving:
        return Blocked(is_left_to_others=True)
    try:
        return Choice(row, await replica.spec_of(row, saved), [])
    except MessageStuckError as error:
        if keeper is not None:
            return Blocked(is_left_to_others=True)
        replica.reports.report_stuck(row, error)
        return Blocked(error=error)


async def _all(replica: Replica, claimed: list[MailRow]) -> list[MailRow]:
    if len(claimed) < CLAIMED_AT_ONCE:
        return claimed
    return await replica.mailboxes.find("due", replica.agent.name, claimed[0].thread_id, 2**31)


def _is_resume(row: MailRow) -> bool:
    return row.passes_pause and not body_of(row).messages
