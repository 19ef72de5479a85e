"""Naming a row's turn, so that the row finds its stored thread wherever it moves in the input."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterable


class TurnNames:
    """Ask for each row in order. Rows with the same content are told apart by counting them."""

    def __init__(self, job: str, first_ids: Iterable[tuple[str, str]]) -> None:
        self._job = job
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE seen (key TEXT PRIMARY KEY, times) WITHOUT ROWID;"
            "CREATE TABLE listed (key, id);"
        )
        self._db.executemany("INSERT INTO listed VALUES (?, ?)", first_ids)
        self._db.executescript(
            "CREATE TABLE first_ids AS SELECT key, id, "
            "row_number() OVER (PARTITION BY key ORDER BY rowid) AS nth FROM listed;"
            "CREATE INDEX by_key ON first_ids (key, nth)"
        )

    def count(self, key: str) -> int:
        """Note one more row with this content, and say how many there have been."""
        count = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1"
        (nth,) = self._db.execute(f"{count} RETURNING times", [key]).fetchone()
        return int(nth)

    def next(self, key: str) -> str:
        nth = self.count(key)
        name = key if nth == 1 else f"{key}-{nth}"
        query = "SELECT id FROM first_ids WHERE key = ? AND nth = ?"
        for (name,) in self._db.execute(query, [key, nth]):  # as format 1 named it
            if len(name) > 64 or not name.isprintable():
                return f"batch-{self._job}-{hashlib.sha256(name.encode()).hexdigest()}"
        return f"batch-{self._job}-{name}"

    def close(self) -> None:
        self._db.close()
