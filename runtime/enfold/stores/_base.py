"""The contract between a thread's journal and the place where it is kept."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from msgspec import Struct, field

from .._values.ids import random_hex
from ..errors import StaleWriterError, StoreError

Status = Literal["done", "paused", "unfinished", "cancelled"]
"""How a thread's last turn stands. It is "unfinished" while it runs, and if it was cut off."""


class ThreadInfo(Struct, frozen=True):
    """A thread at a glance. `entries` counts those kept. `leased`: a live run holds it."""

    id: str
    status: Status
    entries: int
    updated_at: float
    leased: bool = False
    metadata: dict[str, Any] = {}

    @property
    def cursor(self) -> str:
        """Its place in the order "recent", to pass as `after`. It holds if the thread moves."""
        return f"{float(self.updated_at)!r}@{self.id}"

    def __hash__(self) -> int:
        return hash((self.id, self.updated_at))


class Lease(Struct):
    """One run's hold on a thread. The store updates it in place.

    `seq` numbers the last entry that the holder knows, from 1. `epoch` tells a thread from a
    deleted one of the same id: it is the token of the lease that wrote the first entry.
    `to_delete` says that the holder will only delete the thread, and so needs no entries.
    `taken_over` says that the holder before never released the thread, as when it was killed.
    """

    thread_id: str
    epoch: str = ""
    seq: int = 0
    token: str = field(default_factory=lambda: random_hex(12))
    held: bool = False
    to_delete: bool = False
    taken_over: bool = False


def stale(lease: Lease) -> StaleWriterError:
    return StaleWriterError(
        f"This run no longer holds thread {lease.thread_id!r}, so its write was refused. "
        "Another run may have taken the thread over: read its history before you try again."
    )


class Store(ABC):
    """Where threads are kept. Failures are `StoreError`s.

    Any task, on any loop, may enter `async with store`, any number of times; the last to leave
    closes it, and it can be opened again. So a store holds no task group. The other methods
    are called inside the block.

    A write that has begun runs to its end even if the caller is cancelled, by a scope or by
    `task.cancel()`, and the lease then says what happened. `append` and `release` also work in
    a scope that is already cancelled, and leave that cancellation to the next checkpoint. So a
    store bounds its own waits, and raises `StoreTimeoutError`.

    A store knows nothing of messages. For each thread it keeps numbered entries of bytes, a status
    and a lease. A *base* entry stands for all that came before it, so loading starts at the newest
    one. A thread's first entry is a base.
    """

    durable = True
    """Whether threads outlive the process."""

    keeps_history = False
    """Whether entries before the newest base stay until `prune`.

    If so, a file or image of more than about 3 KB is stored once in a thread: a base leaves it in
    the entry that first had it. Override `read_entries` too, so that loading reads only those.
    """

    lease_wait = 30.0
    """Seconds that a run waits for a thread which another process holds."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None

    @abstractmethod
    async def acquire(self, lease: Lease) -> list[bytes] | None:
        """Take the thread, or return None at once if a live holder has it.

        Return the entries that the holder lacks: those from the newest base on, without the
        ones up to `lease.seq` if `lease.epoch` is still the thread's. Set `held`, `epoch` and
        `seq`; for a thread with no entries, `seq` is 0. The store keeps the lease alive until
        it is released. If entries have been lost, raise, unless `lease.to_delete`.
        """

    @abstractmethod
    async def append(
        self, lease: Lease, entry: bytes, status: Status, *, base: bool, release: bool
    ) -> None:
        """Add entry `lease.seq + 1` durably, set the status and, if asked, release: all or none.

        Raise `StaleWriterError` unless the lease is still this holder's and `lease.seq` is the
        last entry. A holder makes one append at a time.
        """

    @abstractmethod
    async def release(self, lease: Lease) -> None:
        """Give the thread up. A lease that was lost is no error. No entries, no trace."""

    @abstractmethod
    async def read(
        self, thread_id: str, *, everything: bool = False
    ) -> tuple[ThreadInfo, list[bytes]] | None:
        """The entries from the newest base on, or all that are kept. Takes no lease."""

    async def read_entries(self, thread_id: str, numbers: Sequence[int]) -> list[bytes]:
        """At least the kept entries with these numbers. Override it to spare reading them all."""
        found = await self.read(thread_id, everything=True)
        return found[1] if found else []

    @abstractmethod
    async def threads(
        self, *, status: Status | None = None, prefix: str = "", after: str = "", limit: int = 100
    ) -> list[ThreadInfo]:
        """Threads that have entries, ordered by the code points of their ids, past `after`."""

    async def recent_threads(
        self,
        *,
        status: Status | None = None,
        prefix: str = "",
        before: tuple[float, str] | None = None,
        limit: int = 100,
    ) -> list[ThreadInfo]:
        """Threads by `(updated_at, id)`, from the highest below `before` downwards.

        Override it to spare listing them all.
        """
        best: list[ThreadInfo] = []
        after = ""
        while page := await self.threads(status=status, prefix=prefix, after=after, limit=1000):
            best += [one for one in page if before is None or (one.updated_at, one.id) < before]
            best = heapq.nlargest(limit, best, key=lambda one: (one.updated_at, one.id))
            after = page[-1].id
        return best

    async def update_metadata(
        self, thread_id: str, changes: Mapping[str, Any], *, expected: bool = False
    ) -> dict[str, Any] | None:
        """Set these keys at once, remove those given as None, and return all. Takes no lease.

        Return None if the thread has neither entries nor a holder, unless it is `expected` to get
        some. The metadata is in each `ThreadInfo`, until `delete` erases it.
        """
        raise StoreError(
            f"{type(self).__name__} keeps no metadata. Give it the method update_metadata, or use "
            "one of enfold's stores."
        )

    async def read_record(self, name: str) -> bytes | None:
        """The record of that name, if any: a small value that belongs to no thread."""
        raise self._keeps_no_records()

    async def swap_record(
        self, name: str, old: bytes | None, new: bytes | None, *, erase: bool = False
    ) -> bool:
        """Replace the record in one step, if it is still `old`. Return whether it was.

        None stands for no record. With `erase`, leave no copy of its earlier values, as `delete`
        leaves none of a thread. A record is never evicted.
        """
        raise self._keeps_no_records()

    def _keeps_no_records(self) -> StoreError:
        return StoreError(
            f"{type(self).__name__} keeps no records. Give it the methods read_record and "
            "swap_record, or use one of enfold's stores."
        )

    @abstractmethod
    async def prune(self, lease: Lease) -> None:
        """Erase the entries before the newest base."""

    @abstractmethod
    async def delete(self, lease: Lease) -> None:
        """Erase the thread, which ends the lease."""
