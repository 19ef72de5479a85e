"""Getting back the room of erased rows in a SQLite file, without leaving copies of the others.

An erased row stays in its table, emptied and with NULL for its key, since DELETE would leave
copies of its neighbours. New rows go to the table's end, so they never fill that room.
"""

from __future__ import annotations

import time

from ._database import Database

_COPY_UP_TO = 256 * 2**20  # Copying from a file of more bytes would keep writers waiting too long.
_STEP_SECONDS = 0.5


def reclaim(db: Database, table: str, key: str, definition: str, erase: str) -> None:
    """Free room once erased rows are the majority. `erase` is the statement that erases rows."""
    erased, rows, pages, page_size = db.execute(
        f"SELECT (SELECT count(*) FROM {table} WHERE {key} IS NULL), "
        f"(SELECT max(rowid) FROM {table}) - (SELECT min(rowid) FROM {table}) + 1, "
        "page_count, page_size FROM pragma_page_count, pragma_page_size"
    ).fetchall()[0]
    if erased <= max(100, (rows or 0) / 2):
        return
    # DELETE shifts rows among three pages, and a row takes at least 8 bytes. This allows for four.
    reach = page_size // 2
    if pages * page_size <= _COPY_UP_TO:
        _copy(db, table, key, definition)
    elif erased > 2 * reach:
        _roll(db, table, key, erase, reach)


def _copy(db: Database, table: str, key: str, definition: str) -> None:
    db.execute("BEGIN IMMEDIATE")
    db.execute(f"ALTER TABLE {table} RENAME TO old")
    db.execute(definition)
    db.execute(f"INSERT INTO {table} SELECT * FROM old WHERE {key} IS NOT NULL")
    db.execute("DROP TABLE old")
    db.commit()


def _roll(db: Database, table: str, key: str, erase: str, reach: int) -> None:
    """For one step, move the oldest rows to the end, and delete the erased rows that then lead.

    The last `reach` of those stay, so that DELETE touches no page that has a row with content.
    """
    db.execute("BEGIN IMMEDIATE")
    deadline = time.monotonic() + _STEP_SECONDS
    ends = f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})"
    first, last = db.execute(ends).fetchall()[0]
    for rowid in range(first or 0, last or 0):
        found = db.execute(f"SELECT * FROM {table} WHERE rowid = ? AND {key} IS NOT NULL", (rowid,))
        for row in found.fetchall():
            db.execute(f"{erase} WHERE rowid = ?", (rowid,))
            db.execute(f"INSERT INTO {table} VALUES (?, ?, ?)", row)
        db.execute(f"DELETE FROM {table} WHERE rowid < ?", (rowid - reach,))
        if time.monotonic() > deadline:
            break
    db.commit()
