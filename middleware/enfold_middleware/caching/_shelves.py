"""Where entries are kept. Each shelf drops those that were used longest ago."""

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


class MemoryShelf:
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        self._lock = threading.Lock()  # event loops in several threads may share a cache

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryShelf, (self._size,)

    async def get(self, key: bytes, now: float, oldest: float) -> bytes | None:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None or entry[0] <= oldest:
                return None
            self._entries[key] = entry
            return entry[1]

    async def put(self, key: bytes, data: bytes, now: float) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = now, data
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)

    async def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class SQLiteShelf:
    """One connection, which worker threads use in turn. Processes may share the file."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._connection: sqlite3.Connection | None = None
        self._turn = anyio.Lock()

    async def get(self, key: bytes, now: float, oldest: float) -> bytes | None:
        def read(db: sqlite3.Connection) -> bytes | None:
            sql = "UPDATE enfold_cache_1 SET used = ? WHERE key = ? AND written > ? RETURNING data"
            rows = db.execute(sql, (now, key, oldest)).fetchall()
            return rows[0][0] if rows else None

        return await self._do(read)

    async def put(self, key: bytes, data: bytes, now: float) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute("REPLACE INTO enfold_cache_1 VALUES (?, ?, ?, ?)", (key, now, now, data))
            db.execute(
                "DELETE FROM enfold_cache_1 WHERE rowid IN (SELECT rowid FROM enfold_cache_1 "
                "ORDER BY used, rowid LIMIT max(0, (SELECT count(*) FROM enfold_cache_1) - ?))",
                (self._size,),
            )

        await self._do(write)

    async def clear(self) -> None:
        await self._do(lambda db: db.execute("DELETE FROM enfold_cache_1").close())

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._in_thread(self._connection.close)

    async def _do(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            db = self._connection = self._connection or self._connect()
            with db:
                return work(db)

        return await self._in_thread(transaction)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        async def in_thread() -> T:  # with a limiter of its own: sync tools must not starve it
            return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))

        async with self._turn:
            return await run_to_end(in_thread)  # the next turn must not start beside this thread

    def _connect(self) -> sqlite3.Connection:
        if not os.path.exists(self._path):
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        db = sqlite3.connect(
            self._path, timeout=5, check_same_thread=False, isolation_level="IMMEDIATE"
        )
        try:
            db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_LAYOUT}")
        except sqlite3.Error:
            db.close()
            raise
        return db
