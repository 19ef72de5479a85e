"""The default store: threads in this process's memory, within bounds."""

from __future__ import annotations

import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ThreadEvictedError, ThreadFullError
from . import _metadata
from ._base import Lease, Status, Store, ThreadInfo, stale
from ._evicted import EvictedIds
from ._records import RecordsInMemory


class _Thread:
    __slots__ = (
        "answered", "base", "entries", "epoch", "seq", "size", "status", "taken_at", "updated_at"
    )  # fmt: skip

    def __init__(self, epoch: str) -> None:
        self.epoch = epoch
        self.entries: list[bytes] = []
        self.base = 0  # an index into `entries`
        self.seq = 0  # the number of the last entry
        self.size = 0
        self.status: Status = "unfinished"
        self.updated_at = 0.0
        self.answered = False  # whether any run on it has finished or paused
        self.taken_at = 0  # `seq` when its holder acquired it

    @property
    def pruned(self) -> int:
        return self.seq - len(self.entries)


class _Queue:
    """Idle threads of one kind, least recently run first. `share` of the store is theirs."""

    __slots__ = ("share", "size", "threads")

    def __init__(self, share: float) -> None:
        self.share = share
        self.threads: OrderedDict[str, _Thread] = OrderedDict()
        self.size = 0

    def add(self, thread_id: str, thread: _Thread) -> None:
        self.threads[thread_id] = thread
        self.size += thread.size

    def remove(self, thread_id: str) -> None:
        if thread := self.threads.pop(thread_id, None):
            self.size -= thread.size


class MemoryStore(Store):
    """Keeps threads until the process ends, or until they are evicted.

    When a run ends and the idle threads are past `max_threads` or `max_bytes`, whole threads are
    evicted, least recently run first, in this order:

    1. Those whose runs all failed or were abandoned, down to 1% of the store, for retries.
    2. Conversations, even if their last turn failed, down to 25% of the store.
    3. Paused threads, with a warning in the log.

    Using an evicted thread raises `ThreadEvictedError`, until it is deleted; each such id takes
    about 8 bytes beside `max_bytes`. A write that would take one thread past `max_bytes` raises
    `ThreadFullError`, and leaves the thread as it was.

    A pickled or deep-copied store has the same bounds and no threads.
    """

    durable = False
    keeps_history = True

    def __init__(self, *, max_threads: int = 10_000, max_bytes: int = 256 * 2**20) -> None:
        if max_threads < 1 or max_bytes < 1:
            raise ValueError("max_threads and max_bytes must be at least 1.")
        self.max_threads = max_threads
        self.max_bytes = max_bytes
        self._empty()

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, _Thread] = {}
        self._holders: dict[str, str] = {}
        self._metadata: dict[str, bytes] = {}
        # Without a share, a full store would evict a failed thread before its caller could retry,
        # and pauses that nobody answers would in time leave no room for conversations.
        self._failed, self._answered, self._paused = _Queue(0.01), _Queue(0.25), _Queue(0)
        self._evicted = EvictedIds()
        self._records = RecordsInMemory(self.max_bytes)

    def __repr__(self) -> str:
        return f"MemoryStore(max_threads={self.max_threads}, max_bytes={self.max_bytes})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._empty()

    async def acquire(self, lease: Lease) -> list[bytes] | None:
        with self._lock:
            thread = self._threads.get(lease.thread_id)
            evicted = thread is None and lease.thread_id in self._evicted
            if evicted and not lease.to_delete:
                raise self._was_evicted(lease.thread_id)
            if self._holders.setdefault(lease.thread_id, lease.token) != lease.token:
                return None
            lease.held = True
            if thread is None:
                lease.epoch, lease.seq = lease.token, 1 if evicted else 0
                return []
            self._queue(thread).remove(lease.thread_id)
            thread.taken_at = thread.seq
            known = lease.seq - thread.pruned if lease.epoch == thread.epoch else 0
            lease.epoch, lease.seq = thread.epoch, thread.seq
            return thread.entries[max(known, thread.base) :]

    async def append(
        self, lease: Lease, entry: bytes, status: Status, *, base: bool, release: bool
    ) -> None:
        with self._lock:
            thread = self._held(lease)
            if lease.seq != (thread.seq if thread else 0):
                raise stale(lease)
            # Pruning starts with a base, which a full thread must accept or it would stay full.
            kept = 0 if thread is None or (base and thread.seq == thread.taken_at) else thread.size
            if kept + len(entry) > self.max_bytes:
                raise ThreadFullError(
                    f"Thread {lease.thread_id!r} would grow past the max_bytes of {self!r}, so "
                    "this write was refused. Its history is intact. Go on in a new thread, free "
                    "room with agent.threads.prune, or use a larger max_bytes or a SQLiteStore."
                )
            if thread is None:
                thread = self._threads[lease.thread_id] = _Thread(lease.epoch)
            if base:
                thread.base = len(thread.entries)
            thread.entries.append(entry)
            thread.size += len(entry)
            thread.status, thread.updated_at = status, time.time()
            thread.answered |= status in ("done", "paused")
            thread.seq = lease.seq = lease.seq + 1
        if release:
            await self.release(lease)

    async def release(self, lease: Lease) -> None:
        with self._lock:
            lease.held = False
            if self._holders.get(lease.thread_id) != lease.token:
                return
            del self._holders[lease.thread_id]
            if (thread := self._threads.get(lease.thread_id)) is None:
                return
            if thread.answered:
                dropped = self._make_room(1, thread.size)
                self._queue(thread).add(lease.thread_id, thread)
            else:  # It joins its queue first, so that it goes itself before a live thread does.
                self._failed.add(lease.thread_id, thread)
                dropped = self._make_room(0, 0)
        for thread_id in dropped:
            from logging import getLogger  # slow to import, and seldom needed

            getLogger("enfold.stores").warning(
                "%r is full and evicted %r, which was waiting for an answer.", self, thread_id
            )

    async def read(
        self, thread_id: str, *, everything: bool = False
    ) -> tuple[ThreadInfo, list[bytes]] | None:
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None:
                if thread_id in self._evicted:
                    raise self._was_evicted(thread_id)
                return None
            return self._info(thread_id), thread.entries[0 if everything else thread.base :]

    async def read_entries(self, thread_id: str, numbers: Sequence[int]) -> list[bytes]:
        with self._lock:
            if (thread := self._threads.get(thread_id)) is None:
                return []
            first = thread.pruned + 1
            return [thread.entries[n - first] for n in numbers if first <= n <= thread.seq]

    async def threads(
        self, *, status: Status | None = None, prefix: str = "", after: str = "", limit: int = 100
    ) -> list[ThreadInfo]:
        with self._lock:
            ids = (
                thread_id
                for thread_id, thread in self._threads.items()
                if thread_id > after
                and thread_id.startswith(prefix)
                and status in (None, thread.status)
            )
            return [self._info(thread_id) for thread_id in heapq.nsmallest(limit, ids)]

    async def recent_threads(
        self,
        *,
        status: Status | None = None,
        prefix: str = "",
        before: tuple[float, str] | None = None,
        limit: int = 100,
    ) -> list[ThreadInfo]:
        with self._lock:
            places = (
                (thread.updated_at, thread_id)
                for thread_id, thread in reversed(self._threads.items())
                if thread_id.startswith(prefix) and status in (None, thread.status)
            )
            older = (place for place in places if before is None or place < before)
            return [self._info(thread_id) for _, thread_id in heapq.nlargest(limit, older)]

    async def update_metadata(
        self, thread_id: str, changes: Mapping[str, Any], *, expected: bool = False
    ) -> dict[str, Any] | None:
        with self._lock:
            if not (expected or thread_id in self._threads or thread_id in self._holders):
                return None
            data = _metadata.merged(self._metadata.get(thread_id, b""), changes)
            self._metadata[thread_id] = data
            if len(self._metadata) > len(self._threads) + len(self._holders) + self.max_threads:
                # Some of the threads that were expected never came.
                del self._metadata[next(id for id in self._metadata if id not in self._threads)]
            return _metadata.decoded(data)

    async def read_record(self, name: str) -> bytes | None:
        return self._records.read(name)

    async def swap_record(
        self, name: str, old: bytes | None, new: bytes | None, *, erase: bool = False
    ) -> bool:
        return self._records.swap(name, old, new)

    async def prune(self, lease: Lease) -> None:
        with self._lock:
            if thread := self._held(lease):
                freed = sum(map(len, thread.entries[: thread.base]))
                del thread.entries[: thread.base]
                thread.base = 0
                thread.size -= freed

    async def delete(self, lease: Lease) -> None:
        with self._lock:
            self._held(lease)
            self._threads.pop(lease.thread_id, None)
            self._metadata.pop(lease.thread_id, None)
            self._evicted.discard(lease.thread_id)
            del self._holders[lease.thread_id]
            lease.held, lease.epoch, lease.seq = False, "", 0

    def _held(self, lease: Lease) -> _Thread | None:
        if self._holders.get(lease.thread_id) != lease.token:
            raise stale(lease)
        return self._threads.get(lease.thread_id)

    def _queue(self, thread: _Thread) -> _Queue:
        if thread.status == "paused":
            return self._paused
        return self._answered if thread.answered else self._failed

    def _make_room(self, count: int, size: int) -> list[str]:
        """Evict until `count` more threads of `size` bytes fit. Return those that were paused."""
        queues = failed, answered, paused = self._failed, self._answered, self._paused
        dropped = []
        while self._exceeds(
            count + len(failed.threads) + len(answered.threads) + len(paused.threads),
            size + failed.size + answered.size + paused.size,
        ):
            greedy = [one for one in queues if self._exceeds(len(one.threads), one.size, one.share)]
            if not (candidates := greedy or [one for one in queues if one.threads]):
                break
            queue = candidates[0]
            thread_id = next(iter(queue.threads))
            queue.remove(thread_id)
            del self._threads[thread_id]
            self._metadata.pop(thread_id, None)
            self._evicted.add(thread_id)
            if queue is paused:
                dropped.append(thread_id)
        return dropped

    def _exceeds(self, count: int, size: int, share: float = 1) -> bool:
        return count > self.max_threads * share or size > self.max_bytes * share

    def _was_evicted(self, thread_id: str) -> ThreadEvictedError:
        return ThreadEvictedError(
            f"Thread {thread_id!r} was evicted because {self!r} was full, and its history is gone. "
            "Use a new id, or free this one with agent.threads.delete. To keep more threads, "
            "raise those bounds or use a SQLiteStore."
        )

    def _info(self, thread_id: str) -> ThreadInfo:
        thread = self._threads[thread_id]
        leased = thread_id in self._holders
        metadata = _metadata.decoded(self._metadata.get(thread_id, b""))
        return ThreadInfo(
            thread_id, thread.status, len(thread.entries), thread.updated_at, leased, metadata
        )
