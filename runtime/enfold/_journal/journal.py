"""One holder's access to a thread: taking its turn, and appending to it."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import structs

from .._support.lock import Lock
from ..errors import StateError, StoreError, ThreadBusyError, ThreadNotFoundError
from ..messages import Usage
from ..stores import Lease, Status, Store
from ..stores._mail import MailChanges
from ..stores._mailboxes import mailboxes_of
from .format import FORMAT, CallRecord, ChildEntry, Entry, Saved, encode
from .local import Line, local_of, timer_keepers
from .parts import LARGE, Unpacker, pack

K = TypeVar("K")
V = TypeVar("V")

MAX_THREAD_ID = 512
SMALL_THREAD = 16 * 2**10


def check_thread_id(thread_id: str) -> None:
    if not isinstance(thread_id, str):
        raise TypeError(f"A thread id is a string, not {type(thread_id).__name__}: use str(...).")
    if not 0 < len(thread_id) <= MAX_THREAD_ID or not thread_id.isprintable():
        raise ValueError(f"A thread id has 1 to {MAX_THREAD_ID} characters, all printable.")


def not_found(thread_id: str) -> ThreadNotFoundError:
    return ThreadNotFoundError(
        f"The store has no thread {thread_id!r}. Check the id, and that this is the same store."
    )


@asynccontextmanager
async def hold(
    store: Store,
    thread_id: str,
    *,
    read: bool = True,
    kind: Callable[[Store, str, Journal | None], Journal] | None = None,
) -> AsyncIterator[Journal]:
    """Wait for the thread, first behind this loop's other runs and then for its lease."""
    check_thread_id(thread_id)
    await checkpoint_if_cancelled()
    local = local_of(store)
    lines = local.lines
    line = lines.get(thread_id) or lines.setdefault(thread_id, Line())
    try:
        async with line, store:
            journal = (kind or Journal)(store, thread_id, local.take(thread_id))
            journal.lease.to_delete = not read
            cancelled = False
            try:
                entries = await journal.acquire()
                if read:
                    await journal.read(entries)
                yield journal
            except anyio.get_cancelled_exc_class():
                cancelled = True
                raise
            finally:
                try:
                    await journal.close()
                except StoreError as error:
                    if not cancelled:  # A failed clean-up must not swallow the cancellation.
                        raise
                    line.note(error)
            if read and journal.saved.at.phase == "done" and journal.lease.seq:
                local.keep(journal)
    finally:
        if not line.lock.users:
            del lines[thread_id]
        for callback in local.on_release if kind is None else ():
            callback(thread_id)


class Journal:
    """A thread under lease. `saved` is what the store has, but while a rewind is pending."""

    _before_rewind: Saved | None = None

    def __init__(self, store: Store, thread_id: str, cached: Journal | None) -> None:
        self.store = store
        self.lease = Lease(thread_id)
        self.saved = Saved()
        self.agent: str | None = None  # the name of the one that runs, for the next entry
        self._check_size_at = SMALL_THREAD
        if cached is not None:
            self.lease.epoch, self.lease.seq = cached.lease.epoch, cached.lease.seq
            self.saved, self._check_size_at = cached.saved, cached._check_size_at
        self._records: dict[int, CallRecord] = {}
        self._kept: dict[str, bytes] = {}
        self._new_parts: dict[str, int] | None = None  # those of the entry that is being written
        self._writing = Lock()  # Parallel calls and their subagents take turns.
        self.failure: StoreError | None = None

    async def acquire(self) -> list[bytes]:
        """Take the lease, and return the entries that `saved` lacks."""
        store, lease = self.store, self.lease
        waited, delay = 0.0, 0.004
        while (entries := await store.acquire(lease)) is None:
            if waited >= store.lease_wait:
                raise ThreadBusyError(
                    f"Another process has held thread {lease.thread_id!r} for {waited:.0f} s. "
                    "Try again later, or raise the store's lease_wait."
                )
            nap = delay * (0.5 + os.urandom(1)[0] / 255)
            await anyio.sleep(nap)
            waited, delay = waited + nap, min(delay * 2, 0.1)
        return entries

    async def read(self, entries: list[bytes]) -> None:
        if not self.lease.seq and self.saved.size:  # The thread was deleted since it was cached.
            self.saved = Saved()
        if entries:
            unpacker = Unpacker(entries, self.lease.thread_id)
            await unpacker.fetch(self.store)
            self.saved.read(unpacker, self.lease.thread_id)

    async def status(self) -> Status:
        """A run that broke off beside a question has given it to nobody, and so has not paused."""
        status = self.saved.status()
        if status == "paused" and (found := await self.store.read(self.lease.thread_id)):
            return found[0].status
        return status

    def rewind_at_next_write(self, base: Entry) -> None:
        """Show the thread as `base` has it. A run that fails before it writes changes nothing."""
        now, self.saved = self.saved, Saved()
        self.saved.apply(base, 0)
        self.saved.timer, self.saved.parts, self._before_rewind = now.timer, dict(now.parts), now

    async def write_rewind(self) -> None:
        seq = self.lease.seq
        try:
            await self._append(structs.replace(self.saved.base(), timer=""), self.saved.status())
        finally:
            if self.lease.seq > seq:
                self._before_rewind = None

    async def write_leftovers(self) -> None:
        """Record what tools finished and hooks kept as the run failed."""
        self.saved, self._before_rewind = self._before_rewind or self.saved, None
        if self._records and self.failure is None:
            await self._append(Entry(calls=self._records), "unfinished")
        if self._kept and self.failure is None and self.lease.held and self.lease.seq:
            await self._append(Entry(), await self.status())

    async def close(self) -> None:
        """Write the leftovers, then let the thread go."""
        try:
            if self._records or self._kept or self._before_rewind:
                await self.write_leftovers()
        finally:
            if self.lease.held:
                try:
                    await self.store.release(self.lease)
                except StoreError:
                    if self.failure is None:  # else the first failure is the one to report
                        raise
            del self.store  # the cache, which may keep this journal, must not keep the store

    async def write(
        self,
        entry: Entry,
        status: Status,
        *,
        release: bool = False,
        mail: MailChanges | None = None,
    ) -> None:
        """Append an entry, and change the thread's mail in the same commit.

        If the thread is then half dead weight, follow the entry with a base.
        """
        saved = self.saved
        if self._before_rewind is not None:
            await self.write_rewind()
        if self._records:
            await self.flush(saved.usage)
        if not self.lease.seq:
            entry.format = FORMAT
        elif entry.history is not None or saved.size >= self._check_size_at:
            await self._append(entry, status, mail=mail)
            live = len(encode(saved.base()))
            self._check_size_at = max(2 * live, saved.size * 5 // 4, SMALL_THREAD)
            if saved.size >= max(2 * live, SMALL_THREAD):
                self._check_size_at = max(2 * live, SMALL_THREAD)
                await self.write_base(status, release=release)
            return
        await self._append(entry, status, release=release, mail=mail)

    async def write_base(self, status: Status, *, release: bool = False) -> None:
        await self._append(self.saved.base(), status, release=release)

    async def prune(self, status: Status) -> None:
        """Write a base that needs no earlier entry for its parts, then erase those entries."""
        self.saved.parts = {}
        self.saved.forget_what_was_answered()
        await self.write_base(status)
        await self.store.prune(self.lease)

    def note(self, position: int, record: CallRecord) -> None:
        """Queue a call's record. It is written by the next `flush`, or at the latest by `close`."""
        self._records[position] = record

    def keep(self, state: dict[str, bytes]) -> None:
        """Queue state values. They go with the next entry, or at the latest with `close`."""
        self._kept = self._kept | state

    async def flush(self, usage: Usage) -> None:
        """Write the queued records, in one entry with those of any parallel calls."""
        await self._writing.acquire()
        try:
            if self.failure is not None:
                raise self.failure
            if records := dict(self._records):
                changed = usage if usage != self.saved.usage else None
                await self._append(Entry(calls=records, usage=changed), "unfinished")
        finally:
            self._writing.release()

    async def write_children(
        self, children: list[ChildEntry], usage: Usage, on_written: Callable[[], None]
    ) -> None:
        """Write entries of a subagent. `on_written` hears of it even if a cancellation follows."""
        await self._writing.acquire()
        changed, seq = usage if usage != self.saved.usage else None, self.lease.seq
        try:
            await self._append(Entry(usage=changed, children=children), "unfinished")
        finally:
            self._writing.release()
            if self.lease.seq > seq:
                on_written()

    async def _append(
        self,
        entry: Entry,
        status: Status,
        *,
        release: bool = False,
        mail: MailChanges | None = None,
    ) -> None:
        if self.failure is not None:
            raise self.failure
        saved, lease = self.saved, self.lease
        if saved.format < FORMAT and not entry.format:
            # Only a base has a format, and an older release must not misread what follows.
            await self.write_base(saved.status())
        if kept := self._kept:
            saved.note_state(entry, kept)
            entry.kept += [key for key in kept if key not in saved.kept]
        if self.agent != saved.agent and self.agent is not None:
            entry.agent = self.agent
        try:
            data = encode(entry)
        except (TypeError, ValueError) as error:
            raise StateError(
                f"A message cannot be stored: {error}. Keep its text valid Unicode, and the "
                "arguments of its tool calls plain JSON."
            ) from None
        seq, self._new_parts = lease.seq, None
        try:
            await self._put(entry, data, status, release, mail)
        except StoreError as error:
            self.failure = error  # it is not known what the store has: write no more
            raise
        finally:
            if lease.seq > seq:  # also when a cancellation came as the write finished
                saved.apply(entry, len(data))
                if self._new_parts:
                    saved.parts |= self._new_parts
                if kept:
                    self._kept = _changed_since(kept, self._kept)
                if entry.calls:
                    self._records = _changed_since(entry.calls, self._records)

    def _put(
        self, entry: Entry, data: bytes, status: Status, release: bool, mail: MailChanges | None
    ) -> Awaitable[None]:
        """Give an entry to the store. The lease's `seq` says whether that has it."""
        base = entry.format != 0
        if len(data) >= LARGE:
            stored = {} if base and not self.store.keeps_history else self.saved.parts
            data, self._new_parts = pack(data, self.lease.seq + 1, stored)
        if self.saved.timer and self.saved.timer != entry.timer and entry.moves_on:
            return self._end_pause(data, status, mail or MailChanges(), base, release)
        if mail is None:
            return self.store.append(self.lease, data, status, base=base, release=release)
        mailboxes = mailboxes_of(self.store)
        return mailboxes.append(self.lease, data, status, mail, base=base, release=release)

    async def _end_pause(
        self, data: bytes, status: Status, mail: MailChanges, base: bool, release: bool
    ) -> None:
        """Drop the pause's timer in the same commit as the entry that ends the pause."""
        timer, mailboxes = self.saved.timer, mailboxes_of(self.store)
        mail = structs.replace(mail, drop=[*mail.drop, timer])
        await mailboxes.append(self.lease, data, status, mail, base=base, release=release)
        for keeper in timer_keepers(self.store):
            keeper.forget_timer(timer)


def _changed_since(written: dict[K, V], queued: dict[K, V]) -> dict[K, V]:
    """What was queued while the write was under way."""
    return {key: value for key, value in queued.items() if written.get(key) is not value}
