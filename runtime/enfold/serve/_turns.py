"""A thread's mail as its caller may see it: which turn is running, and what waits."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from .._journal.mail import decode_outcome, notes_of
from ..actors._sending import keyed_id
from ..agent import Agent
from ..stores._mail import MailRow
from ..stores._mailboxes import mailboxes_of
from ..threads import Thread

_READS = 3


class Turn(Struct):
    """`after` is the id of the last message before the turn. Its events tell all later replies."""

    id: str
    status: Literal["waiting", "running"]
    after: str | None


async def find_message(agent: Agent[Any], key: str, id: str) -> MailRow | None:
    """The message with that receipt's id, if it was sent to this thread."""
    if not (id.isascii() and id.isalnum()):
        return None
    async with agent.store:
        rows = await mailboxes_of(agent.store).get([id])
    return next((row for row in rows if (row.thread_id, row.agent) == (key, agent.name)), None)


async def find_keyed(agent: Agent[Any], key: str, idempotency_key: str) -> MailRow | None:
    return await find_message(agent, key, keyed_id(MailRow("", key, agent.name), idempotency_key))


async def ended_turn(agent: Agent[Any], key: str, id: str) -> Turn | None:
    """A turn that has ended, as it was while it ran."""
    row = await find_message(agent, key, id)
    if row is None or not row.outcome:
        return None
    return Turn(id, "running", notes_of(row).since or decode_outcome(row.outcome).since or None)


async def thread_and_turn(agent: Agent[Any], key: str) -> tuple[Thread | None, Turn | None]:
    """A thread, and the turn that is running or about to, as both were at one moment."""
    async with agent.store:
        due = await _due(agent, key)
        for _ in range(_READS):
            thread, before = await agent.threads.get(key), due
            if (due := await _due(agent, key)) == before:
                break
    if running := next((row for row in due if row.turn == row.id), None):
        return thread, Turn(running.id, "running", notes_of(running).since or None)
    if thread is not None and thread.status == "paused":
        due = [row for row in due if row.passes_pause]
    last = thread.messages[-1].id if thread and thread.messages else None
    return thread, Turn(due[0].id, "waiting", last) if due else None


async def _due(agent: Agent[Any], key: str) -> list[MailRow]:
    return await mailboxes_of(agent.store).find("due", agent.name, key, 1000)
