"""Threads in one SQLite file."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import StoreError, StoreFormatError, StoreTimeoutError
from . import _migrations
from ._database import Cursor, Database
from ._sql import SQLStore
from ._sqlite_room import reclaim

_APPLICATION_ID = int.from_bytes(b"enfo")
_FOLDER = "substr(id, 1, instr(id, x'2f'))"
_NOW = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"


class SQLiteStore(SQLStore):
    """Keeps threads in a SQLite file, which any number of processes on one machine may share.

    A write is on disk (WAL, `synchronous=FULL`) before it is acknowledged. Writes that arrive
    while a commit is under way share the next one.

    Args:
        path: The file, on a local disk. Its folder must exist.
        create: Whether a missing store is made. If not, it is an error, and an older format is
            migrated only at the first write.
        timeout: Seconds to wait while another connection has the file locked.
        lease_ttl: Seconds after which a holder that has stopped renewing loses its thread.
        lease_wait: Seconds that a run waits for a thread which another process holds.
    """

    _group = 512

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        timeout: float = 10.0,
        lease_ttl: float = 20.0,
        lease_wait: float = 30.0,
    ) -> None:
        super().__init__(create=create, timeout=timeout, lease_ttl=lease_ttl, lease_wait=lease_wait)
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLiteStore needs a file. For threads in memory, use MemoryStore().")
        if "://" in os.fspath(path):
            raise ValueError("SQLiteStore takes the path of a file, not a URL.")
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def _database(self) -> Database:
        return _SQLite(self.path, self.create, self.timeout)


@functools.lru_cache(maxsize=256)
def _in_dialect(statement: str) -> str:
    return statement.format(
        now=_NOW, folder=_FOLDER, key="INTEGER", bytes="BLOB", greatest="max", unlocked=""
    )


def _code(error: Exception) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class _SQLite(Database):
    # DELETE makes SQLite shift the neighbouring rows between pages, and leave copies of them that
    # not even secure_delete clears: their own deletion would then miss those. A row that only
    # shrinks stays where it is.
    erase = "UPDATE enfold_entries SET thread = NULL, entry = x''"
    erase_contents = "UPDATE enfold_contents SET mail = NULL, data = x''"

    def __init__(self, path: Path, create: bool, timeout: float) -> None:
        self.name = str(path)
        self._path, self._create, self._timeout = path, create, timeout
        self._connection: sqlite3.Connection | None = None
        self._busy_timeout = 0  # in milliseconds

    def begin(self, write: bool, deadline: float, names: Iterable[bytes] = ()) -> set[bytes]:
        if self._connection is None:
            self._connect(deadline)
        # Reading with create=False, as `enfold threads` does, must not shut older replicas out.
        while self.format < _migrations.FORMAT and (write or self._create):
            self._migrate(deadline)
        self._wait_until(deadline)
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        return set()  # A writer has the whole file.

    def _wait_until(self, deadline: float) -> None:
        """Bound SQLite's waits for locks. The bound moves in steps, so that it seldom changes."""
        assert self._connection is not None
        step = self._timeout / 20
        steps = max(0, math.ceil((deadline - time.monotonic()) / step))
        if (milliseconds := math.ceil(steps * step * 1000)) != self._busy_timeout:
            self._connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
            self._busy_timeout = milliseconds

    def execute(self, statement: str, values: Sequence[object] = ()) -> Cursor:
        assert self._connection is not None
        return self._connection.execute(_in_dialect(statement), values)

    def flush(self) -> None:
        """Nothing is held back."""

    def gave_way(self, error: Exception) -> bool:
        return False

    def set_format(self, number: int) -> None:
        self.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.execute(f"PRAGMA user_version = {number}")

    def refuse(self, name: str, event: str, condition: str, message: str) -> None:
        self.execute(f"DROP TRIGGER IF EXISTS {name}")
        self.execute(
            f"CREATE TRIGGER {name} BEFORE {event} WHEN {condition} "
            f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
        )

    def commit(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        try:
            self.execute("ROLLBACK")
        except sqlite3.Error:
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sqlite3.Error):
                connection.rollback()
            connection.close()

    def scrub(self) -> None:
        deadline = time.monotonic() + self._timeout
        self._wait_until(deadline)
        self._reclaim("enfold_entries", "thread", _migrations.ENTRIES, self.erase)
        self._wait_until(deadline)
        # SQLite waits for readers and writers here, but not for another checkpoint.
        while self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The entries are removed, but copies stay in {self.name}-wal, because another "
                    "connection is in a long transaction. Once that ends, they go with the next "
                    "deletion, or when the last connection closes."
                )
            time.sleep(0.01)

    def tidy(self) -> None:
        self._reclaim("enfold_contents", "mail", _migrations.CONTENTS, self.erase_contents)

    def _reclaim(self, table: str, key: str, definition: str, erase: str) -> None:
        assert self._connection is not None
        try:
            reclaim(self, table, key, definition, erase)
        except sqlite3.OperationalError:  # no room, or locked: it is tried again later
            self._connection.rollback()

    def _connect(self, deadline: float) -> None:
        self._connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={'rwc' if self._create else 'rw'}",
            uri=True,
            timeout=0,
            isolation_level=None,
        )
        self._busy_timeout = 0
        self._wait_until(deadline)
        self.format = self._read_format()  # first of all, so that a foreign file is left as it was
        empty = not self.format
        if empty and not self._create:
            raise StoreError(f"There is no store in {self.name}: the file is empty.")
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = ON")
        self.execute("PRAGMA journal_size_limit = 16777216")
        if empty:
            self.execute("PRAGMA page_size = 8192")  # wastes less room around 1 KB entries
        self._use_wal(deadline)

    def _migrate(self, deadline: float) -> None:
        """Run the next migration, unless another process was quicker."""
        self._wait_until(deadline)
        self.execute("BEGIN IMMEDIATE")
        self.format = self._read_format()
        if self.format < _migrations.FORMAT:
            self.format += 1
            _migrations.migrate(self, self.format)
        self.commit()

    def _read_format(self) -> int:
        """0 if the file holds nothing yet. Raise unless it is empty or a store we can read."""
        application, version, tables = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchall()[0]
        if application == _APPLICATION_ID:
            _migrations.check_format(version, self.name)
            return int(version)
        if application or version or tables:
            raise StoreFormatError(
                f"{self.name} is another program's SQLite database, not an enfold store. "
                "Give the store a file of its own."
            )
        return 0

    def _use_wal(self, deadline: float) -> None:
        while True:
            self._wait_until(deadline)
            try:
                self.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                # When two connections make the switch at once, SQLite fails one without waiting.
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def explain(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return type(error)(*error.args)
        explained = self._explain(error)
        explained.__cause__ = error
        return explained

    def _explain(self, error: Exception) -> StoreError:
        name = self.name
        match _code(error):
            case sqlite3.SQLITE_NOTADB:
                return StoreFormatError(
                    f"{name} is not a SQLite database, so not an enfold store. Check the path."
                )
            case sqlite3.SQLITE_CORRUPT:
                return StoreFormatError(f"{name} is damaged ({error}). Restore it from a backup.")
            case sqlite3.SQLITE_BUSY:
                return StoreTimeoutError(
                    f"{name} stayed locked by another connection for {self._timeout:g} s. "
                    "End that connection's transaction, or give the store a longer timeout."
                )
            case sqlite3.SQLITE_FULL:
                problem = f"The disk that holds {name} is full. Free some space, then try again."
            case sqlite3.SQLITE_IOERR:
                problem = (
                    f"Reading or writing {name} failed ({error}). "
                    "The disk may be full, over a quota or size limit, or failing."
                )
            case sqlite3.SQLITE_CANTOPEN if os.path.isdir(name):
                problem = f"{name} is a folder. Name a file, such as {self._path / 'threads.db'}."
            case sqlite3.SQLITE_CANTOPEN if not self._create and not os.path.exists(name):
                problem = f"There is no store at {name}: the file does not exist."
            case sqlite3.SQLITE_CANTOPEN if not os.path.isdir(self._path.parent):
                problem = f"The folder {self._path.parent} does not exist. Create it first."
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
                problem = (
                    f"{name} cannot be opened for writing ({error}). "
                    "Check the permissions of the file and of its folder."
                )
            case _:
                problem = f"The store in {name} failed: {error}"
        return StoreError(problem)
