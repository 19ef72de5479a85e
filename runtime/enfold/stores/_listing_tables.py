"""The statements that list threads and keep their metadata. `_tables` says how they are run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from . import _metadata
from ._base import Status, ThreadInfo
from ._database import Database
from ._mail_tables import in_groups
from ._tables import INFO, encode_id, info_of

_MOST = 2**48
_UNDER = "id >= ? AND id < ?"
_OLDER = "seq > 0 AND (updated, id) < (?, ?)"
_WANTED = "status = coalesce(?, status)"
_NEWEST_FIRST = "ORDER BY updated DESC, id DESC LIMIT ?"


def threads(
    db: Database, status: Status | None, prefix: str, after: str, limit: int
) -> list[ThreadInfo]:
    lowest = max(encode_id(prefix), encode_id(after) + b"\0")
    rows = db.execute(
        f"SELECT {INFO} FROM enfold_threads t WHERE {_UNDER} AND seq > 0 AND {_WANTED} "
        "ORDER BY id LIMIT ?",
        (lowest, encode_id(prefix) + b"\xff", status, min(max(limit, 0), _MOST)),
    )
    return with_metadata(db, [*map(info_of, rows.fetchall())])


def recent(
    db: Database, status: Status | None, prefix: str, before: tuple[float, str] | None, limit: int
) -> list[ThreadInfo]:
    """One index has all threads by time, and another those of each folder, such as "alice/"."""
    start, limit = encode_id(prefix), min(max(limit, 0), _MOST)
    folder = start[: start.find(b"/") + 1]
    older = (round(before[0] * 1000), encode_id(before[1])) if before else (_MOST, b"")
    where, values = (
        (f"{{folder}} = ? AND {_OLDER}", (folder, *older)) if folder else (_OLDER, older)
    )
    if start == folder:
        page = f"SELECT {INFO} FROM enfold_threads t WHERE {where} AND {_WANTED} {_NEWEST_FIRST}"
        rows = db.execute(page, (*values, status, limit)).fetchall()
        return with_metadata(db, [*map(info_of, rows)])

    # Any other prefix has few threads, which are sorted, or many, which are found among the
    # newest. Both are tried on ever more rows, so the cost is that of the better way.
    under, span = (start, start + b"\xff"), 4 * limit + 1
    by_id = f"SELECT * FROM enfold_threads WHERE {_UNDER} ORDER BY id LIMIT ?"
    by_time = f"SELECT * FROM enfold_threads WHERE {where} {_NEWEST_FIRST}"
    while True:
        [(count,)] = db.execute(f"SELECT count(*) FROM ({by_id}) t", (*under, span)).fetchall()
        source, bounds = (by_id, under) if count < span else (by_time, values)
        rows = db.execute(
            f"SELECT {INFO} FROM ({source}) t WHERE {_UNDER} AND {_OLDER} AND {_WANTED} "
            f"{_NEWEST_FIRST}",
            (*bounds, span, *under, *older, status, limit),
        ).fetchall()
        if count < span or len(rows) == limit:
            return with_metadata(db, [*map(info_of, rows)])
        span *= 4


def with_metadata(db: Database, infos: Sequence[ThreadInfo]) -> list[ThreadInfo]:
    found: dict[str, bytes] = {}
    for some, marks in in_groups([_name(info.id) for info in infos if db.has_mail]):
        rows = db.execute(f"SELECT mail, data FROM enfold_contents WHERE mail IN ({marks})", some)
        found.update(rows.fetchall())
    return [
        structs.replace(info, metadata=_metadata.decoded(found.get(_name(info.id), b"")))
        for info in infos
    ]


def update_metadata(
    db: Database, thread_id: str, changes: Mapping[str, Any], expected: bool
) -> dict[str, Any] | None:
    thread, name = encode_id(thread_id), _name(thread_id)
    exists = db.execute("SELECT 1 FROM enfold_threads WHERE id = ?", (thread,)).fetchone()
    if not (exists or expected):
        return None
    stored = db.execute("SELECT data FROM enfold_contents WHERE mail = ?", (name,)).fetchone()
    data = _metadata.merged(stored[0] if stored else b"", changes)
    erase_metadata(db, thread_id)
    db.execute("INSERT INTO enfold_contents VALUES (?, 0, ?)", (name, data))
    return _metadata.decoded(data)


def erase_metadata(db: Database, thread_id: str) -> None:
    db.execute(f"{db.erase_contents} WHERE mail = ?", (_name(thread_id),))


def _name(thread_id: str) -> str:
    """Metadata is kept with the contents of mail, where erasing leaves no copy."""
    return f"thread {encode_id(thread_id).hex()}"
