"""Where entries are kept. Each back end drops expired entries, then the least recently used."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from enfold import run_to_end

T = TypeVar("T")

_LAYOUT = """
CREATE TABLE IF NOT EXISTS enfold_cache_1 (
    key BLOB PRIMARY KEY, written REAL NOT NULL, used REAL NOT NULL, data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS enfold_cache_1_used ON enfold_cache_1 (used);
"""
_SETTINGS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
_DROP_EXPIRED = "DELETE FROM enfold_cache_1 WHERE expires <= ?"


class MemoryBackend:
    def __init__(self, size: int, ttl: float, max_bytes: int) -> None:
        self._size, self._ttl, self._max_bytes = size, ttl, max_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()  # in order of use
        self._expiry: OrderedDict[bytes, float] = OrderedDict()  # in order of writing
        self._bytes = 0
        self._lock = threading.Lock()  # event loops in several threads may share a cache

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBackend, (self._size, self._ttl, self._max_bytes)

    async def get(self, key: bytes, now: float) -> bytes | None:
        with self._lock:
            self._drop_expired(now)
            # Its own time is checked too, since a clock that was set back spoils the order.
            if self._expiry.get(key, now) <= now:
                return None
            self._entries.move_to_end(key)
            return self._entries[key]

    async def put(self, key: bytes, data: bytes, now: float) -> None:
        with self._lock:
            self._drop_expired(now)
            self._drop(key)
            if len(data) > self._max_bytes:
                return
            self._entries[key], self._expiry[key] = data, now + self._ttl
            self._bytes += len(data)
            while len(self._entries) > self._size or self._bytes > self._max_bytes:
                self._drop(next(iter(self._entries)))

    async def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._expiry.clear()
            self._bytes = 0

    def _drop_expired(self, now: float) -> None:
        while self._expiry and self._expiry[oldest := next(iter(self._expiry))] <= now:
            self._drop(oldest)

    def _drop(self, key: bytes) -> None:
        self._bytes -= len(self._entries.pop(key, b""))
        self._expiry.pop(key, None)


class SQLiteBackend:
    """One connection, which worker threads use in turn. Processes may share the file."""

    def __init__(self, path: str, size: int, ttl: float) -> None:
        self.path, self._size, self._ttl = path, size, ttl
        self._connection: sqlite3.Connection | None = None
        self._lock = anyio.Lock()

    async def get(self, key: bytes, now: float) -> bytes | None:
        def read(db: sqlite3.Connection) -> bytes | None:
            db.execute(_DROP_EXPIRED, (now,))
            sql = "UPDATE enfold_cache_1 SET used = ? WHERE key = ? AND written > ? RETURNING data"
            rows = db.execute(sql, (now, key, now - self._ttl)).fetchall()
            return rows[0][0] if rows else None

        return await self._transaction(read)

    async def put(self, key: bytes, data: bytes, now: float) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute(_DROP_EXPIRED, (now,))
            row = key, now, now, data, now + self._ttl
            db.execute("REPLACE INTO enfold_cache_1 VALUES (?, ?, ?, ?, ?)", row)
            db.execute(
                "DELETE FROM enfold_cache_1 WHERE rowid IN (SELECT rowid FROM enfold_cache_1 "
                "ORDER BY used, rowid LIMIT max(0, (SELECT count(*) FROM enfold_cache_1) - ?))",
                (self._size,),
            )

        await self._transaction(write)

    async def clear(self) -> None:
        await self._transaction(lambda db: db.execute("DELETE FROM enfold_cache_1").close())

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._in_thread(self._connection.close)

    async def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            db = self._connection = self._connection or self._connect()
            with db:
                return work(db)

        return await self._in_thread(transaction)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        # Use a separate limiter, so that sync tools which fill the thread pool cannot block the
        # cache.
        async def in_thread() -> T:
            return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))

        async with self._lock:
            # A thread cannot be cancelled, so hold the lock until it has finished with the
            # connection.
            return await run_to_end(in_thread)

    def _connect(self) -> sqlite3.Connection:
        if not os.path.exists(self.path):
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
        db = sqlite3.connect(
            self.path, timeout=5, check_same_thread=False, isolation_level="IMMEDIATE"
        )
        try:
            db.executescript(_SETTINGS + _LAYOUT)
            _add_expiry(db)
        except sqlite3.Error:
            db.close()
            raise
        return db


def _add_expiry(db: sqlite3.Connection) -> None:
    """Each entry has its own expiry, because caches with different ttls may share a file.

    Files from before that column get it here. Their entries have none, and go by disuse.
    """
    present = "SELECT 1 FROM pragma_table_info('enfold_cache_1') WHERE name = 'expires'"
    if db.execute(present).fetchall():
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not db.execute(present).fetchall():  # another process may have been first
            db.execute("ALTER TABLE enfold_cache_1 ADD COLUMN expires REAL")
            db.execute("CREATE INDEX enfold_cache_1_expires ON enfold_cache_1 (expires)")
