"""Which of a claimed thread's messages has the next turn, and what keeps one from it."""

from __future__ import annotations

from msgspec import Struct

from .._journal.format import Saved
from .._journal.mail import body_of
from .._run.spec import RunSpec
from ..stores._mail import CLAIMED_AT_ONCE, MailRow
from ._errors import MessageStuckError
from ._replica import Replica


class Choice(Struct):
    lead: MailRow
    spec: RunSpec
    joined: list[MailRow]  # recorded already, as part of the same run


class Blocked(Struct):
    """The thread has mail, and none of it can run here now."""

    is_left_to_others: bool = False
    stuck: MailRow | None = None
    error: MessageStuckError | None = None


async def choose(replica: Replica, rows: list[MailRow], saved: Saved) -> Choice | Blocked:
    running = sorted((one for one in rows if one.state == "running"), key=lambda m: m.turn != m.id)
    is_paused = not running and bool(saved.interrupts())
    if is_paused and saved.at.phase != "done":
        return await _past_pause(replica, await _all(replica, rows), saved)
    lead = running[0] if running else rows[0]
    choice = await _prepare(replica, lead, saved)
    if isinstance(choice, Choice):
        if running:
            spec = choice.spec.replace(messages=(), state=None, answers=None)
            return Choice(lead, spec, running[1:])
    elif running and choice.stuck is not None:
        # A resume may bring the context or the middleware that the recorded turn lacks.
        for row in await _all(replica, rows):
            if _is_resume(row) and isinstance(
                resume := await _prepare(replica, row, saved), Choice
            ):
                return Choice(row, resume.spec, running)
    return choice


async def _past_pause(replica: Replica, rows: list[MailRow], saved: Saved) -> Choice | Blocked:
    blocked = Blocked()
    for row in (one for one in rows if one.passes_pause):
        discards = body_of(row).discard_pause
        # Once the pause is given up, the messages that have waited behind it come first.
        lead = next(one for one in rows if not _is_resume(one)) if discards else row
        if isinstance(choice := await _prepare(replica, lead, saved), Choice):
            return Choice(lead, choice.spec.replace(discard_pause=discards), [])
        blocked = choice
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
        return Blocked(stuck=row, error=error) if keeper is None else Blocked(True)


async def _all(replica: Replica, claimed: list[MailRow]) -> list[MailRow]:
    if len(claimed) < CLAIMED_AT_ONCE:
        return claimed
    return await replica.mailboxes.find("due", replica.agent.name, claimed[0].thread_id, 2**31)


def _is_resume(row: MailRow) -> bool:
    return row.passes_pause and not body_of(row).messages
