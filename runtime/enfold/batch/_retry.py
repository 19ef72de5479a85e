"""Trying again a keyed turn that ended without a whole answer."""

from __future__ import annotations

from .._journal.format import Entry, Kept, Position
from .._journal.journal import hold
from .._values.history import stop_reason
from ..messages import NO_USAGE
from ..stores import Store


async def take_back_reply(store: Store, thread_id: str) -> None:
    """Remove a last reply that was cut off or is a limit's notice, so that `resume` asks again.

    The turn keeps its input and its tool results, so no call is repeated. It goes on as a new
    run, with the limits of one. The reply stays in the thread's `originals`.
    """
    async with hold(store, thread_id) as journal:
        saved = journal.saved
        if saved.at.phase != "done" or stop_reason(saved.messages) not in ("length", "limit"):
            return  # another process was first
        reply = max(n for n, message in enumerate(saved.messages) if message.role == "assistant")
        at = Position(turn=saved.at.turn, phase="before_agent")
        entry = Entry(history=[Kept(0, reply)], at=at, usage=NO_USAGE)
        await journal.write(entry, "unfinished", release=True)
