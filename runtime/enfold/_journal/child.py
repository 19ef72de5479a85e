"""A subagent's journal, whose entries go inside those of its parent.

So a child needs no thread: its parent's lease fences it, and it is pruned and deleted with that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from .._support.concurrency import run_to_end
from ..errors import MiddlewareError
from ..messages import Usage
from ..stores import Status
from ..stores._mail import MailChanges
from .format import FORMAT, ChildEntry, Entry, Saved
from .journal import Journal


class Screen(Protocol):
    """The guards of the parent, which have yet to see what the child gives back."""

    async def storable(self, entry: Entry, *, pausing: bool) -> Entry | None:
        """The entry without what the guards remove. None if it would be false without that."""


class ChildJournal(Journal):
    """`saved` is the child as it is in this process. The store may have less of it.

    From an entry that cannot be stored on, the child is in memory only. If it then calls a tool,
    the stored child is marked as cancelled, since going on from there would repeat that call.
    """

    def __init__(
        self,
        parent: Journal,
        call: int,
        key: str,
        saved: Saved | None,
        usage_of_parent: Callable[[], Usage | None],
    ) -> None:
        """`usage_of_parent` gives None once the parent no longer waits for the call."""
        super().__init__(parent.store, parent.lease.thread_id, None)
        self.screen: Screen | None = None
        self.lease.held = True
        if saved is not None:
            self.saved, self.lease.seq = saved, 1
        self._parent, self._call, self._key = parent, call, key
        self._usage_of_parent = usage_of_parent
        self._unstored: list[Entry] = []
        self._is_blocked = self._is_lost = False

    @property
    def is_stored(self) -> bool:
        """Whether another process could go on with the child."""
        return not self._is_blocked

    async def status(self) -> Status:
        """The status that the store has is that of the parent's thread."""
        return self.saved.status()

    async def write(
        self,
        entry: Entry,
        status: Status,
        *,
        release: bool = False,
        mail: MailChanges | None = None,
    ) -> None:
        """It needs no bases, as it ends with the parent's call."""
        if self._records:
            await self.flush(self.saved.usage)
        if not self.lease.seq:
            entry.format = FORMAT
        await self._append(entry, status)

    async def close(self) -> None:
        """It can be used again, by a retry of the parent's call."""
        if self._records or self._kept:
            # In a cancelled scope, the wait for the parent's journal would lose finished calls.
            await run_to_end(self.write_leftovers)

    async def _put(
        self, entry: Entry, data: bytes, status: Status, release: bool, mail: MailChanges | None
    ) -> None:
        # The parent records the answer next, once its guards have seen it.
        stored = [] if status == "done" else await self._to_store(entry, status == "paused")
        usage, is_written = self._usage_of_parent(), False

        def written() -> None:
            nonlocal is_written
            is_written = True

        try:
            if usage is not None and (stored or (_has_calls(entry) and not self._is_lost)):
                entries = stored or [Entry(cancelled=True)]
                children = [ChildEntry(self._call, self._key, one) for one in entries]
                await self._parent.write_children(children, usage, written)
            else:
                written()
        finally:
            if is_written:
                self.lease.seq += 1
                self._is_lost = not stored and (self._is_lost or _has_calls(entry))
                self._unstored = [] if stored else [*self._unstored, entry]
                self._is_blocked = not stored and (self._is_blocked or status != "done")

    async def _to_store(self, entry: Entry, pausing: bool) -> list[Entry]:
        """With those before it that are not stored yet; or none, if one of them cannot be."""
        if self.screen is None:
            return [*self._unstored, entry]
        if self._is_blocked and not pausing:
            return []
        stored = []
        for one in *self._unstored, entry:
            if (screened := await self.screen.storable(one, pausing=pausing)) is not None:
                stored.append(screened)
            elif pausing:
                raise MiddlewareError(
                    f"The subagent {self.agent} cannot pause: its calls, questions or state have "
                    "content that a guard of its parent keeps out of the store. Let it inherit "
                    "that guard."
                )
            else:
                return []
        return stored


def _has_calls(entry: Entry) -> bool:
    return bool(entry.calls or entry.children)
