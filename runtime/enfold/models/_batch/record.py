"""The file that says which requests the provider has, and keeps the replies that were paid for.

Every method blocks, and is one transaction that is on disk when it returns.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct

from ...errors import StoreError, StoreFormatError

_APPLICATION_ID = int.from_bytes(b"enfb")
_FORMAT = 1
_TABLES = (
    "CREATE TABLE job AS SELECT lower(hex(randomblob(16))) AS id",
    "CREATE TABLE batches (name TEXT PRIMARY KEY, size INTEGER, since REAL, id TEXT)",
    "CREATE TABLE requests (batch TEXT, number INTEGER, key BLOB, prefix INTEGER, "
    "given_to TEXT, reply BLOB, UNIQUE (batch, number))",
    "CREATE INDEX requests_by_key ON requests (key)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_FORMAT}",
)


class Submission(Struct):
    """A batch that has not been collected. It is recorded before the provider hears of it.

    While `id` is None, it is unknown whether the provider has it. If so, it was created at
    `since` or later, on the provider's clock.
    """

    name: str
    size: int
    since: float
    id: str | None = None


class Entry(Struct, gc=False):
    """A recorded request. `given_to` is the session that last got its reply."""

    batch: str
    number: int
    prefix: int
    given_to: str | None
    has_reply: bool


class Record:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(f"{path}.lock", thread_local=False)

    def hold(self) -> None:
        """Keep others out until `release`. Two senders would each pay for the same request."""
        if self._lock.is_locked:
            return
        with self._explained():
            self.path.parent.stat()  # The lock would create a folder that was mistyped.
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise StoreError(
                    f"{self.path} is in use by another process, event loop or BatchModel. Wait "
                    "for that job to end, or give each its own record."
                ) from None

    def release(self) -> None:
        self._lock.release()

    def job_id(self) -> str:
        with self._transaction() as db:
            return str(db.execute("SELECT id FROM job").fetchone()[0])

    def submissions(self) -> list[Submission]:
        with self._transaction() as db:
            return [Submission(*row) for row in db.execute("SELECT * FROM batches")]

    def find(self, keys: Iterable[bytes]) -> dict[bytes, list[Entry]]:
        """The requests with each key, in the order in which they were sent."""
        query = (
            "SELECT batch, number, prefix, given_to, reply IS NOT NULL FROM requests "
            "WHERE key = ? ORDER BY rowid"
        )
        with self._transaction() as db:
            return {key: [Entry(*row) for row in db.execute(query, (key,))] for key in keys}

    def take(self, entries: Sequence[tuple[Entry, str]]) -> list[bytes]:
        """The replies of these entries, each of which is noted as given to its session."""
        replies = []
        with self._transaction() as db:
            for entry, session in entries:
                where, place = "WHERE batch = ? AND number = ?", (entry.batch, entry.number)
                db.execute(f"UPDATE requests SET given_to = ? {where}", (session, *place))
                replies += db.execute(f"SELECT reply FROM requests {where}", place).fetchone()
        return replies

    def add(self, submission: Submission, requests: Sequence[tuple[bytes, int]]) -> None:
        """Record a batch that is about to be sent, with the key and prefix of each request."""
        name, size, since = submission.name, submission.size, submission.since
        rows = [(name, number, *request) for number, request in enumerate(requests)]
        with self._transaction() as db:
            db.execute("INSERT INTO batches VALUES (?, ?, ?, NULL)", (name, size, since))
            db.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, NULL, NULL)", rows)

    def set_id(self, name: str, id: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE batches SET id = ? WHERE name = ?", (id, name))

    def settle(self, name: str, replies: Mapping[int, bytes], sessions: Mapping[int, str]) -> None:
        """Keep a batch's replies. Its other requests were not billed, so they are forgotten."""
        rows = [(reply, sessions.get(number), name, number) for number, reply in replies.items()]
        with self._transaction() as db:
            db.executemany(
                "UPDATE requests SET reply = ?, given_to = ? WHERE batch = ? AND number = ?", rows
            )
            db.execute("DELETE FROM requests WHERE batch = ? AND reply IS NULL", (name,))
            db.execute("DELETE FROM batches WHERE name = ?", (name,))

    def forget_given(self) -> None:
        """Drop the replies that a call has had, and the file if nothing else is in it."""
        with self._transaction() as db:
            db.execute("DELETE FROM requests WHERE given_to IS NOT NULL")
            is_empty = db.execute("SELECT 1 FROM requests").fetchone() is None
        if not is_empty:
            self._scrub()
            return
        with self._explained():
            self.path.unlink()
        with suppress(OSError):  # Windows keeps a file that is locked.
            os.unlink(self._lock.lock_file)

    def forget_rows(self, digests: Iterable[bytes]) -> None:
        """Drop the replies whose keys begin with one of these."""
        if not self.path.exists():
            return
        with self._transaction() as db:
            dropped = db.executemany(
                "DELETE FROM requests WHERE key BETWEEN ? AND ? AND reply IS NOT NULL",
                ((digest, digest + b"\xff" * 32) for digest in digests),
            ).rowcount
        if dropped:
            self._scrub()

    def _scrub(self) -> None:
        """Write the file anew, since SQLite leaves copies of rows that it has moved."""
        with self._explained(), closing(sqlite3.connect(self.path, timeout=60)) as db:
            db.execute("VACUUM")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained():
            # The replies are private, and SQLite would make a file that anyone may read.
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE")
                self._check_format(db)
                yield db
                db.execute("COMMIT")

    def _check_format(self, db: sqlite3.Connection) -> None:
        found = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
        if found == (0, 0) and db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            for statement in _TABLES:
                db.execute(statement)
        elif found != (_APPLICATION_ID, _FORMAT):
            raise StoreFormatError(
                f"{self.path} is no record of batches that this version of enfold can read. "
                "Give the record a file of its own."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"Cannot use {self.path} as the record of batches: {error}") from None
