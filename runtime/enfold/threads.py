"""Reading and managing the threads in a store. None of this needs an agent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from ._journal.format import UNTOUCHED, Entry, Kept, Saved, decode
from ._journal.journal import check_thread_id, hold, not_found
from ._values.history import open_calls, repaired
from .errors import ThreadError
from .events import Interrupt
from .messages import Message, Usage
from .stores import Status, Store, ThreadInfo

__all__ = ["Thread", "Threads"]


class Thread(Struct, frozen=True):
    """A thread as it stands. `turns` counts its runs, and `usage` is that of the last."""

    id: str
    status: Status
    messages: list[Message]
    state: Mapping[str, Any]
    interrupts: list[Interrupt]
    turns: int
    usage: Usage
    updated_at: float


class Threads:
    """The threads of one store. Reading never waits; changing a thread waits for its turn."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def get(self, thread_id: str) -> Thread | None:
        """The thread, with its state as JSON data. Calls that a failed run left open are closed."""
        if (found := await self._read(thread_id)) is None:
            return None
        info, entries = found
        saved = Saved()
        saved.read(entries, thread_id)
        messages = saved.messages
        if info.status == "unfinished" and not info.leased:
            calls = open_calls(messages).items()
            outcomes = [saved.calls.get(n, UNTOUCHED).outcome(call) for n, call in calls]
            messages = repaired([*messages, *outcomes])
        state = {key: msgspec.json.decode(data) for key, data in saved.state.items()}
        waiting, turns = [*saved.interrupts()], saved.at.turn
        return Thread(
            thread_id, info.status, messages, state, waiting, turns, saved.usage, info.updated_at
        )

    async def originals(self, thread_id: str) -> list[Message]:
        """Every message that is kept, in the order written: also those trimmed or summarized."""
        found = await self._read(thread_id, everything=True)
        saved = Saved()
        messages: list[Message] = []
        for number, data in enumerate(found[1] if found else ()):
            entry = decode(data, thread_id)
            if not (entry.format and number):
                pieces = (*(entry.history or ()), *entry.add)
                messages += saved.resolve(piece for piece in pieces if not isinstance(piece, Kept))
            saved.apply(entry, len(data))
        return messages

    async def fork(self, thread_id: str, new_id: str, *, turn: int | None = None) -> None:
        """Start `new_id` as `thread_id` was after its turn number `turn`, or its last whole one."""
        if (found := await self._read(thread_id, everything=turn is not None)) is None:
            raise not_found(thread_id)
        entries = [decode(data, thread_id) for data in found[1]]
        if turn is None and not any(_ends_turn(entry) for entry in entries):
            found = await self._read(thread_id, everything=True) or found
            entries = [decode(data, thread_id) for data in found[1]]
        ends = {e.at.turn: n for n, e in enumerate(entries) if e.at and _ends_turn(e)}
        end = ends.get(max(ends, default=0) if turn is None else turn)
        if end is None:
            kept = f"{min(ends)} to {max(ends)}" if ends else "none"
            raise ThreadError(
                f"Thread {thread_id!r} has no such finished turn to fork. Those kept are: {kept}."
            )
        saved = Saved()
        for entry in entries[: end + 1]:
            saved.apply(entry, 0)
        saved.at = structs.replace(saved.at, run="")
        async with hold(self.store, new_id) as journal:
            if journal.lease.seq:
                raise ThreadError(f"Thread {new_id!r} exists. Choose another id, or delete it.")
            await journal.write(saved.base(), "done", release=True)

    async def prune(self, thread_id: str) -> None:
        """Erase all but the thread as it stands: replaced messages, and earlier turns to fork."""
        async with hold(self.store, thread_id) as journal:
            if (found := await self.store.read(thread_id)) is None:
                raise not_found(thread_id)
            await journal.write_base(found[0].status)
            await self.store.prune(journal.lease)

    async def delete(self, thread_id: str) -> bool:
        """Erase the thread, even a damaged one, and return whether there was one."""
        async with hold(self.store, thread_id, read=False) as journal:
            existed = journal.lease.seq > 0
            await self.store.delete(journal.lease)
        return existed

    async def _read(
        self, thread_id: str, *, everything: bool = False
    ) -> tuple[ThreadInfo, list[bytes]] | None:
        check_thread_id(thread_id)
        async with self.store:
            return await self.store.read(thread_id, everything=everything)

    async def list(
        self, *, status: Status | None = None, prefix: str = "", after: str = "", limit: int = 100
    ) -> list[ThreadInfo]:
        """One page, in the order of the ids. For the next, pass the last id as `after`."""
        async with self.store:
            return await self.store.threads(status=status, prefix=prefix, after=after, limit=limit)


def _ends_turn(entry: Entry) -> bool:
    return entry.at is not None and entry.at.phase == "done"
