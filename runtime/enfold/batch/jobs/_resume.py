"""Giving each row the result that an earlier run has for its content."""

from __future__ import annotations

import io
import sqlite3
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from ..tables import TableError
from ._log import line_at, no_offsets, scan
from ._output import Manifest, Output, replacing
from ._results import Result, Totals, decode_result
from ._rows import Rows

_LOG, _UNUSED = 0, 1

# Rows with the same content are paired off with its results in order: first those whose id is the
# same too, and then the rest.
_PAIR = """
WITH open_rows AS MATERIALIZED (
    SELECT position, {by}, row_number() OVER (PARTITION BY {by} ORDER BY position) AS nth
    FROM rows WHERE position NOT IN (SELECT position FROM pairs)
), open_results AS MATERIALIZED (
    SELECT n, {by}, row_number() OVER (PARTITION BY {by} ORDER BY file, position, n) AS nth
    FROM results WHERE n NOT IN (SELECT n FROM pairs)
)
INSERT INTO pairs SELECT position, n FROM open_rows JOIN open_results USING ({by}, nth)
"""


class Earlier:
    """The results of earlier runs, paired with today's rows. Only `settle` changes a file.

    The pairing is done in a temporary database, so that it takes little memory. `again` says, for
    a row's position and its result, whether the row is to run again.
    """

    def __init__(
        self, db: sqlite3.Connection, files: list[IO[bytes]], again: Callable[[int, Result], bool]
    ) -> None:
        self._db, self._files, self._again = db, files, again
        self._is_tidy = True  # whether the log has the right lines, and nothing else
        self._redone = Totals()

    @classmethod
    @contextmanager
    def read(
        cls,
        paths: Iterable[Path],
        rows: Rows,
        first_ids: Iterable[tuple[str, str]],
        again: Callable[[int, Result], bool],
    ) -> Iterator[Earlier]:
        """`paths` are the log and the unused results. `first_ids` are those of format 1."""
        with ExitStack() as stack:
            files: list[Any] = [
                stack.enter_context(path.open("rb") if path.exists() else io.BytesIO())
                for path in paths
            ]
            earlier = cls(stack.enter_context(closing(sqlite3.connect(""))), files, again)
            earlier._pair(rows, first_ids)
            yield earlier

    def _pair(self, rows: Rows, first_ids: Iterable[tuple[str, str]]) -> None:
        db = self._db
        db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE first_ids (key, id TEXT PRIMARY KEY);"
            "CREATE TABLE rows (position INTEGER PRIMARY KEY, key, id, is_number);"
            "CREATE TABLE results (n INTEGER PRIMARY KEY, file, at, position, key, id);"
            "CREATE TABLE pairs (position INTEGER PRIMARY KEY, n INTEGER UNIQUE)"
        )
        db.executemany("INSERT INTO first_ids VALUES (?, ?)", first_ids)
        db.executemany("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?)", self._results())
        for page in rows.pages:
            ids = ((n, key, page.id_of(n)) for n, key in enumerate(page.keys) if key)
            new = ((page.start + n, key, str(id), type(id) is int) for n, key, id in ids)
            db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", new)
        # Most rows are where they were, which takes no sorting to find.
        db.execute(
            "INSERT OR IGNORE INTO pairs SELECT position, n FROM results "
            "JOIN rows USING (position, key, id) ORDER BY n"
        )
        db.execute(_PAIR.format(by="key, id"))
        db.execute(_PAIR.format(by="key"))

    def _results(self) -> Iterator[tuple[int, int, int | None, str, str]]:
        for which, file in enumerate(self._files):
            for number, offset, result in scan(file):
                if result is None or (result.key is None and result.row is not None):
                    self._is_tidy = False  # A row that cannot run gets a new line in each run.
                    continue
                key = result.key or self._first_key(result, f"{file.name}, line {number}")
                yield which, offset, result.row, key, str(result.id)

    def _first_key(self, result: Result, where: str) -> str:
        query = "SELECT key FROM first_ids WHERE id = ?"
        if (found := self._db.execute(query, [str(result.id)]).fetchone()) is None:
            raise TableError(f"{where}: this result is of no row of the job. Remove the line.")
        return str(found[0])

    def _paired(self) -> Iterator[tuple[int, int, Result]]:
        """The results to keep, in the rows' order, after their positions and offsets."""
        self._redone = Totals()
        query = (
            "SELECT rows.position, rows.key, rows.id, is_number, file, at FROM pairs "
            "JOIN rows USING (position) JOIN results USING (n) ORDER BY pairs.position"
        )
        for position, key, text, is_number, which, offset in self._db.execute(query):
            line = line_at(self._files[which], offset)
            result, id = decode_result(line), int(text) if is_number else text
            if self._again(position, result):
                if result.status == "paused":  # It will report its tokens again when it is resumed.
                    result.usage = {}
                self._redone.spend(result)
                self._is_tidy = False
                continue
            if (which, result.row, result.id, line[-1:]) != (_LOG, position, id, b"\n"):
                self._is_tidy = False
            result.row, result.id, result.key = position, id, key
            yield position, offset, result

    def _unpaired(self) -> Iterator[tuple[int, Result]]:
        query = "SELECT file, at, key FROM results WHERE n NOT IN (SELECT n FROM pairs)"
        for which, offset, key in self._db.execute(query):
            result = decode_result(line_at(self._files[which], offset))
            result.key = key
            yield which, result

    def count(self, rows: int, totals: Totals) -> array[int]:
        """Add the results to `totals`, and return the offsets of their lines."""
        offsets = no_offsets(rows)
        for position, offset, result in self._paired():
            offsets[position] = offset
            totals.add(result)
        for which, result in self._unpaired():
            self._is_tidy &= which == _UNUSED
            totals.unused += 1
            totals.spend(result)
        totals.tokens += self._redone.tokens
        totals.cost += self._redone.cost
        return offsets

    def settle(self, output: Output, manifest: Manifest, offsets: array[int]) -> None:
        """After `count`: leave in the log only today's rows, with today's ids."""
        if self._is_tidy:
            return
        # A result is written to its new file before it leaves the old one, so a kill loses none.
        if any(which == _LOG for which, _ in self._unpaired()):
            with replacing(output.unused, like=output.results) as file:
                self._files[_UNUSED].seek(0)
                file.writelines(one.encode() for _, _, one in scan(self._files[_UNUSED]) if one)
                file.writelines(one.encode() for which, one in self._unpaired() if which == _LOG)
        with replacing(output.results) as file:
            end = 0
            for position, _, result in self._paired():
                offsets[position] = end
                end += file.write(result.encode())
        if next(self._unpaired(), None) is None:
            output.unused.unlink(missing_ok=True)
        else:
            with replacing(output.unused, like=output.results) as file:
                file.writelines(result.encode() for _, result in self._unpaired())
        manifest.tokens += self._redone.tokens
        manifest.cost += self._redone.cost
        output.save(manifest)
