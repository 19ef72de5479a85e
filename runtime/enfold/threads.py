"""Reading and managing the threads in a store. None of this needs an agent."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ._journal.format import UNTOUCHED, Answer, Saved
from ._journal.journal import check_thread_id, hold, not_found
from ._journal.mail import Mail, Outcome, StoredError, encode, ids_to_cancel, mail_of
from ._journal.reading import read_entries
from ._journal.rewinding import as_next_turn, timeline_of
from ._journal.timeline import Timeline
from ._values.history import open_calls, repaired, stamped, stop_reason
from .errors import ThreadError
from .events import Interrupt
from .messages import Message, StopReason, Usage
from .stores import Status, Store, ThreadInfo
from .stores._mail import Listing
from .stores._mailboxes import mailboxes_of
from .stores._metadata import as_json

__all__ = ["Answer", "Thread", "Threads"]


class Thread(Struct, frozen=True):
    """A thread as it stands. `turns` counts its runs; `usage` and `agent` are of the last.

    `answers` has each question that was settled. Pruning keeps who answered and when, and erases
    the payloads and values of runs that are over.
    """

    id: str
    status: Status
    messages: list[Message]
    state: Mapping[str, Any]
    interrupts: list[Interrupt]
    turns: int
    usage: Usage
    updated_at: float
    agent: str | None = None
    answers: list[Answer] = []  # to the questions of all its turns, the oldest first
    metadata: dict[str, Any] = {}

    @property
    def stop_reason(self) -> StopReason | None:
        """Why a thread that is done has no whole answer, as on an incomplete result."""
        return stop_reason(self.messages) if self.status == "done" else None


class Threads:
    """The threads of one store. Reading never waits; pruning and deleting wait their turn."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def get(self, thread_id: str) -> Thread | None:
        """The thread, with its state as JSON data. Calls that a failed run left open are closed."""
        if (found := await read_entries(self.store, thread_id)) is None:
            return None
        info, entries = found
        saved = Saved()
        saved.read(entries, thread_id)
        messages = saved.messages
        if info.status in ("unfinished", "cancelled") and not info.leased:
            calls = open_calls(messages).items()
            outcomes = [saved.calls.get(n, UNTOUCHED).outcome(call) for n, call in calls]
            messages = repaired([*messages, *stamped(outcomes, messages, info.updated_at)])
        state = {key: msgspec.json.decode(data) for key, data in saved.state.items()}
        waiting, turns = [*saved.interrupts()], saved.at.turn
        return Thread(
            thread_id,
            info.status,
            messages,
            state,
            waiting,
            turns,
            saved.usage,
            info.updated_at,
            saved.agent,
            [*saved.settled.values()],
            info.metadata,
        )

    async def update(self, thread_id: str, *, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Set keys of the thread's metadata, remove those given as None, and return all of it.

        Metadata is up to 8 KiB of JSON; more raises `ValueError`. No model or guard sees it. This
        waits for no turn, and does not move the thread among the recent ones. The thread's first
        message may still be in its mailbox.
        """
        check_thread_id(thread_id)
        changes = as_json(metadata)
        async with self.store:
            # Mail is looked at first: once it has gone, the thread that it made is there.
            expected = await self._has_mail(thread_id)
            result = await self.store.update_metadata(thread_id, changes, expected=expected)
        if result is None:
            raise not_found(thread_id)
        return result

    async def originals(self, thread_id: str) -> list[Message]:
        """Every message that is kept, in the order written: also those trimmed or summarized."""
        found = await read_entries(self.store, thread_id, everything=True)
        return Timeline((data for data, _ in found[1]), thread_id).originals() if found else []

    async def fork(
        self, thread_id: str, new_id: str, *, turn: int | None = None, before: str | None = None
    ) -> None:
        """Start `new_id` as `thread_id` once was, by default after its last finished turn.

        The fork has the messages, with their ids, the state and limit counts of that point, and the
        metadata, but no `answers`. It can be forked in turn, and outlives the original.

        A fork from within a turn, or of one that was cut off or paused, is unfinished: `resume` has
        it answered anew. It has no open question, and a tool call with no result there gets an
        error as its result.

        Pruning erases earlier states. If the thread has state, forking before a message that is
        older than the pruning then raises `ThreadError`, unless it is the first.

        Args:
            turn: Fork after this turn, counted from 1, even if it was cut off. 0 is the start.
            before: Fork just before the message with this id.
        """
        if turn is not None and before is not None:
            raise ValueError("A fork starts at one point. Give turn or before, not both.")
        if before is not None and not isinstance(before, str):
            raise TypeError(f"before is a message's id, not {type(before).__name__}: use its .id.")
        if (found := await read_entries(self.store, thread_id, everything=True)) is None:
            raise not_found(thread_id)
        info, timeline = found[0], Timeline((data for data, _ in found[1]), thread_id)
        base = timeline.fork_after(turn) if before is None else timeline.fork_before(before)
        status: Status = "unfinished" if base.at and base.at.phase != "done" else "done"
        async with hold(self.store, new_id) as journal:
            if journal.lease.seq:
                raise ThreadError(f"Thread {new_id!r} exists. Choose another id, or delete it.")
            if info.metadata:
                await self.store.update_metadata(new_id, info.metadata)
            await journal.write(base, status, release=True)

    async def rewind(self, thread_id: str, *, before: str) -> None:
        """Take the thread back to just before the message with that id, as `fork` would copy it.

        This waits for a running turn, gives up a pause, and counts as a turn. What follows stays
        among the originals. What `run.keep` has set, such as the counts of limits, and who answered
        what, is not undone.
        """
        if not isinstance(before, str):
            raise TypeError(f"before is a message's id, not {type(before).__name__}: use its .id.")
        async with hold(self.store, thread_id) as journal:
            if not journal.lease.seq:
                raise not_found(thread_id)
            base = (await timeline_of(journal)).fork_before(before)
            journal.rewind_at_next_write(as_next_turn(base, journal.saved))
            await journal.write_rewind()

    async def prune(self, thread_id: str) -> None:
        """Erase all but the thread as it stands: replaced messages, and earlier turns to fork."""
        async with hold(self.store, thread_id) as journal:
            if (found := await self.store.read(thread_id)) is None:
                raise not_found(thread_id)
            await journal.prune(found[0].status)
            mailboxes_of(self.store).erase(thread_id, only_outcomes=True)

    async def delete(self, thread_id: str) -> bool:
        """Erase the thread, even a damaged one, with its mail. Return whether there was any."""
        async with hold(self.store, thread_id, read=False) as journal:
            existed = journal.lease.seq > 0 or await self._has_mail(thread_id)
            await self.store.delete(journal.lease)
            mailboxes_of(self.store).erase(thread_id, only_outcomes=False)
        return existed

    async def _has_mail(self, thread_id: str) -> bool:
        return bool(await self.timers(thread_id, limit=1) or await self.mail(thread_id, limit=1))

    async def mail(
        self, thread_id: str | None = None, *, agent: str | None = None, limit: int = 100
    ) -> Sequence[Mail]:
        """The messages to actors that are parked, running or waiting, of one thread or of all."""
        parked = await self._mail("parked", agent, thread_id, limit)
        return [*parked, *await self._mail("due", agent, thread_id, limit - len(parked))]

    async def timers(
        self, thread_id: str | None = None, *, agent: str | None = None, limit: int = 100
    ) -> Sequence[Mail]:
        """The messages that are not due yet, the soonest first."""
        return await self._mail("timers", agent, thread_id, limit)

    async def cancel(self, thread_id: str, *, turn: str | None = None) -> bool:
        """`Actors.cancel` for a process that has no actors. It does not wait for a turn to stop."""
        check_thread_id(thread_id)
        mailboxes, why = mailboxes_of(self.store), "it was cancelled"
        async with self.store:
            if ids := await ids_to_cancel(mailboxes, None, thread_id, turn):
                text = f"A turn on thread {thread_id!r} did not finish: {why}."
                error = StoredError(["TurnCancelledError", "ThreadError"], text)
                await mailboxes.stop(ids, why, encode(Outcome(error)))
        return bool(ids)

    async def _mail(
        self, what: Listing, agent: str | None, thread_id: str | None, limit: int
    ) -> Sequence[Mail]:
        if thread_id is not None:
            check_thread_id(thread_id)
        async with self.store:
            rows = await mailboxes_of(self.store).find(what, agent, thread_id, max(limit, 0))
        return [*map(mail_of, rows)]

    async def list(
        self,
        *,
        status: Status | None = None,
        prefix: str = "",
        order: Literal["id", "recent"] = "id",
        after: str = "",
        limit: int = 100,
    ) -> list[ThreadInfo]:
        """One page, in the order of the ids, or with the thread that ran last at the top.

        For the next page, pass the last one's `id` as `after`; in the order "recent", its `cursor`.

        In a SQL store, recent threads come straight from an index if there is no `prefix`, or it is
        an id's start up to its first slash, such as "alice/". Another prefix costs at most as much
        as sorting the threads that have it.
        """
        if order not in ("id", "recent"):
            raise ValueError(f'order is "id" or "recent", not {order!r}.')
        async with self.store:
            if order == "id":
                return await self.store.threads(
                    status=status, prefix=prefix, after=after, limit=limit
                )
            before = await self._place(after, prefix) if after else None
            return await self.store.recent_threads(
                status=status, prefix=prefix, before=before, limit=limit
            )

    async def _place(self, after: str, prefix: str) -> tuple[float, str]:
        """What a cursor says, or else where the thread with that id stands now."""
        if cursor := re.fullmatch(r"(\d{1,11}\.\d+)@(.+)", after):
            return float(cursor[1]), cursor[2]
        first = await self.store.threads(prefix=after, limit=1) if after.startswith(prefix) else []
        if not first or first[0].id != after:
            raise ValueError('In the order "recent", after is the cursor of a listed thread.')
        return first[0].updated_at, after
