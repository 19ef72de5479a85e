"""The default store: threads in this process's memory, within bounds."""

from __future__ import annotations

import heapq
import threading
import time
from collections import OrderedDict
from typing import Any

from ._base import Lease, Status, Store, ThreadInfo, stale


class _Thread:
    __slots__ = ("base", "entries", "epoch", "pruned", "size", "status", "updated_at")

    def __init__(self, epoch: str) -> None:
        self.epoch = epoch
        self.entries: list[bytes] = []
        self.base = 0  # an index into `entries`
        self.pruned = 0
        self.size = 0
        self.status: Status = "unfinished"
        self.updated_at = 0.0

    @property
    def seq(self) -> int:
        return self.pruned + len(self.entries)


class MemoryStore(Store):
    """Keeps threads until the process ends, or until they are evicted.

    A write that takes the store past `max_threads` or `max_bytes` evicts whole threads, least
    recently run first. Finished threads go first; a paused or unfinished one goes only when no
    finished one is left, with a warning in the log. A running thread is never evicted, nor is
    the one being written. An evicted thread is as if it had been deleted.

    A pickled or deep-copied store has the same bounds and no threads.
    """

    durable = False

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
        # The threads that nobody holds, in the order of their eviction.
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._size = 0

    def __repr__(self) -> str:
        return f"MemoryStore(max_threads={self.max_threads}, max_bytes={self.max_bytes})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._empty()

    async def acquire(self, lease: Lease) -> list[bytes] | None:
        with self._lock:
            if self._holders.setdefault(lease.thread_id, lease.token) != lease.token:
                return None
            lease.held = True
            thread = self._threads.get(lease.thread_id)
            if thread is None:
                lease.epoch, lease.seq = lease.token, 0
                return []
            self._queue(thread).pop(lease.thread_id, None)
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
            if thread is None:
                thread = self._threads[lease.thread_id] = _Thread(lease.epoch)
            if base:
                thread.base = len(thread.entries)
            thread.entries.append(entry)
            thread.size += len(entry)
            thread.status, thread.updated_at = status, time.time()
            self._size += len(entry)
            lease.seq += 1
            dropped = self._evict()
            if release:
                self._release(lease)
        for thread_id in dropped:
            from logging import getLogger  # slow to import, and seldom needed

            getLogger("enfold.stores").warning(
                "%r is full and evicted %r, which had not finished.", self, thread_id
            )

    async def release(self, lease: Lease) -> None:
        with self._lock:
            self._release(lease)

    async def read(
        self, thread_id: str, *, everything: bool = False
    ) -> tuple[ThreadInfo, list[bytes]] | None:
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None:
                return None
            return self._info(thread_id), thread.entries[0 if everything else thread.base :]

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

    async def prune(self, lease: Lease) -> None:
        with self._lock:
            if thread := self._held(lease):
                freed = sum(map(len, thread.entries[: thread.base]))
                del thread.entries[: thread.base]
                thread.pruned += thread.base
                thread.base = 0
                thread.size -= freed
                self._size -= freed

    async def delete(self, lease: Lease) -> None:
        with self._lock:
            if self._held(lease):
                self._size -= self._threads.pop(lease.thread_id).size
            self._release(lease)
            lease.epoch, lease.seq = "", 0

    def _held(self, lease: Lease) -> _Thread | None:
        if self._holders.get(lease.thread_id) != lease.token:
            raise stale(lease)
        return self._threads.get(lease.thread_id)

    def _queue(self, thread: _Thread) -> OrderedDict[str, None]:
        return self._finished if thread.status == "done" else self._waiting

    def _release(self, lease: Lease) -> None:
        lease.held = False
        if self._holders.get(lease.thread_id) == lease.token:
            del self._holders[lease.thread_id]
            if thread := self._threads.get(lease.thread_id):
                self._queue(thread)[lease.thread_id] = None

    def _evict(self) -> list[str]:
        """Get back within bounds, and return the evicted threads that had not finished."""
        dropped = []
        while len(self._threads) > self.max_threads or self._size > self.max_bytes:
            queue = self._finished or self._waiting
            if not queue:
                break
            thread_id, _ = queue.popitem(last=False)
            self._size -= self._threads.pop(thread_id).size
            if queue is self._waiting:
                dropped.append(thread_id)
        return dropped

    def _info(self, thread_id: str) -> ThreadInfo:
        thread = self._threads[thread_id]
        leased = thread_id in self._holders
        return ThreadInfo(thread_id, thread.status, len(thread.entries), thread.updated_at, leased)
