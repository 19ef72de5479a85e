"""The rows of a job, and which of them have a result."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator

import msgspec

from .._errors import CommandError, UsageError
from ._rows import Row, Source

_PAGE_ROWS, _PAGE_BYTES = 1000, 2**20
_decode = msgspec.json.Decoder(Row).decode


class PendingRows:
    """A copy of the input in a temporary database, which is gone when the process is.

    So the whole input is checked before any of it is paid for, stdin can be resumed like a file,
    and memory does not grow with the number of rows.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, id TEXT UNIQUE, done INTEGER, row BLOB)"
        )
        self._after = 0
        self.count = 0
        self.fingerprint = ""

    def close(self) -> None:
        self._db.close()

    def fill(self, source: Source, settings: object) -> None:
        """Read the input. The fingerprint is of its rows, however the file spells them."""
        digest = hashlib.sha256(msgspec.json.encode(settings, order="sorted"))
        encode = msgspec.json.Encoder(order="sorted").encode
        last = 0, ""

        def records() -> Iterator[tuple[int, str, bytes]]:
            nonlocal last
            for line, row in source.rows():
                last = line, str(row.id)
                digest.update(encode(row))
                self.count += 1
                yield line, last[1], msgspec.json.encode(row)

        try:
            self._db.executemany("INSERT INTO rows VALUES (?, ?, 0, ?)", records())
        except sqlite3.IntegrityError:
            line, id = last
            (first,) = self._db.execute("SELECT line FROM rows WHERE id = ?", [id]).fetchone()
            raise UsageError(
                f"{source.name}, line {line}: duplicate id {id[:80]!r}, which line {first} has "
                "too. Give each row its own. A row without an id has its position, from 0."
            ) from None
        except sqlite3.OperationalError as error:
            raise CommandError(
                f"Cannot keep a temporary copy of the input: {error}. Set TMPDIR to a folder "
                "with room for it."
            ) from None
        if not self.count:
            raise UsageError(f"{source.name} has no rows.")
        self.fingerprint = digest.hexdigest()

    def mark_done(self, id: str | int) -> bool:
        """Whether there was such a row, still without a result."""
        update = "UPDATE rows SET done = 1 WHERE id = ? AND NOT done"
        return self._db.execute(update, [str(id)]).rowcount == 1

    def next_page(self) -> list[Row]:
        """The next rows that have no result; none at the end."""
        query = "SELECT line, row FROM rows WHERE line > ? AND NOT done ORDER BY line LIMIT ?"
        page, size = [], 0
        for line, data in self._db.execute(query, [self._after, _PAGE_ROWS]):
            self._after = line
            page.append(_decode(data))
            if (size := size + len(data)) > _PAGE_BYTES:
                break
        return page
