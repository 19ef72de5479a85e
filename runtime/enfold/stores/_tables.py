"""The statements that read and write the tables of the SQL stores.

These functions block: each runs on a worker thread, inside a transaction. They raise a
`StoreError` only before they have changed anything, so that a refusal cannot spoil the other
jobs that share the transaction. None relies on a lock: every write names what it expects to find.
Those that every turn needs are `Steps`, which `_jobs` explains.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import StoreFormatError
from . import _holders
from ._base import Lease, Status, ThreadInfo, stale
from ._database import Database, Steps
from ._migrations import writer

INFO = "id, status, t.seq - first + 1, updated, token, holder, expires - {now}"
_FREE = "token = '', holder = '', expires = 0"
_APPEND = (
    "UPDATE enfold_threads SET seq = seq + 1, base = coalesce(?, base), status = ?, "
    "updated = {now}%s WHERE id = ? AND token = ? AND seq = ?"
)
_APPEND_AND_KEEP, _APPEND_AND_FREE = _APPEND % "", _APPEND % f", {_FREE}"
ROWS_AT_ONCE = 400  # old SQLite takes 999 parameters


def acquire(db: Database, lease: Lease, ttl: int) -> Steps[list[bytes] | None]:
    thread_id, me = encode_id(lease.thread_id), _holders.this_process()
    found = yield db.execute(
        "SELECT key, epoch, base, seq, token, holder, expires, {now} "
        "FROM enfold_threads WHERE id = ?",
        (thread_id,),
    )
    entries: list[bytes] = []
    if (row := found.fetchone()) is None:
        epoch, seq = lease.token, 0
        taken = yield db.execute(
            "INSERT INTO enfold_threads (id, epoch, token, writer, holder, expires) "
            "VALUES (?, ?, ?, ?, ?, {now} + ?) ON CONFLICT (id) DO NOTHING",
            (thread_id, epoch, lease.token, writer(lease.token), me, ttl),
        )
    else:
        key, epoch, base, seq, token, holder, expires, now = row
        if token != lease.token and _is_held(token, holder, expires - now):
            return None
        # A holder that is ahead of the thread saw it before a backup was restored.
        known = lease.seq if lease.epoch == epoch and lease.seq <= seq else 0
        start = max(known + 1, base)
        if start <= seq and not lease.to_delete:
            found = yield db.execute(
                "SELECT entry FROM enfold_entries WHERE thread = ? AND seq BETWEEN ? AND ? "
                "ORDER BY seq",
                (key, start, seq),
            )
            entries = [entry for (entry,) in found.fetchall()]
            if len(entries) != seq - start + 1:
                # Unless another process pruned or deleted the thread between the two queries:
                same = "SELECT 1 FROM enfold_threads WHERE key = ? AND first <= ?"
                if db.execute(same, (key, start)).fetchone():
                    raise _damaged(db, lease.thread_id)
                return None
        epoch, lease.taken_over = epoch if seq else lease.token, token not in ("", lease.token)
        taken = yield db.execute(
            "UPDATE enfold_threads SET epoch = ?, token = ?, writer = ?, holder = ?, "
            "expires = {now} + ? WHERE key = ? AND seq = ? AND token = ? AND expires = ?",
            (epoch, lease.token, writer(lease.token), me, ttl, key, seq, token, expires),
        )
    if not taken.rowcount:
        return None  # another process was quicker
    lease.held, lease.epoch, lease.seq = True, epoch, seq
    return entries


def append(
    db: Database, lease: Lease, entry: bytes, status: Status, base: bool, release: bool
) -> Steps[None]:
    thread_id, seq = encode_id(lease.thread_id), lease.seq + 1
    moved = yield db.execute(
        _APPEND_AND_FREE if release else _APPEND_AND_KEEP,
        (seq if base else None, status, thread_id, lease.token, lease.seq),
    )
    if not moved.rowcount:
        raise stale(lease)
    db.execute(
        "INSERT INTO enfold_entries (thread, seq, entry) "
        "VALUES ((SELECT key FROM enfold_threads WHERE id = ?), ?, ?)",
        (thread_id, seq, entry),
    )
    lease.seq, lease.held = seq, not release


def release(db: Database, lease: Lease) -> Steps[None]:
    mine = encode_id(lease.thread_id), lease.token
    free = f"UPDATE enfold_threads SET {_FREE} WHERE id = ? AND token = ? AND seq > 0"
    if not (yield db.execute(free, mine)).rowcount:
        db.execute("DELETE FROM enfold_threads WHERE id = ? AND token = ?", mine)
    lease.held = False


def renew(db: Database, held: Sequence[tuple[str, str]], ttl: int) -> list[tuple[str, bytes]]:
    """Extend the leases, given as (token, thread id), that are still this holder's.

    Return those that were left out because another transaction has their row.
    """
    skipped = []
    for start in range(0, len(held), ROWS_AT_ONCE):
        tokens, ids = zip(*held[start : start + ROWS_AT_ONCE], strict=True)
        marks, values = ", ".join("?" * len(ids)), (*map(encode_id, ids), *tokens)
        mine = f"FROM enfold_threads WHERE id IN ({marks}) AND token IN ({marks})"
        renewed = db.execute(
            f"UPDATE enfold_threads SET expires = {{now}} + ? "
            f"WHERE key IN (SELECT key {mine} {{unlocked}})",
            (ttl, *values),
        )
        if renewed.rowcount < len(ids):
            old = f"SELECT token, id {mine} AND expires < {{now}} + ?"
            skipped += db.execute(old, (*values, ttl * 5 // 6)).fetchall()
    return skipped


def renew_one(db: Database, token: str, thread: bytes, ttl: int) -> None:
    renewal = "UPDATE enfold_threads SET expires = {now} + ? WHERE id = ? AND token = ?"
    db.execute(renewal, (ttl, thread, token))


def read(db: Database, thread_id: str, everything: bool) -> tuple[ThreadInfo, list[bytes]] | None:
    start = "first" if everything else "base"
    rows = db.execute(  # one statement, so that it sees one moment
        f"SELECT {INFO}, t.seq - {start} + 1, entry FROM enfold_threads t "
        f"LEFT JOIN enfold_entries e ON thread = key AND e.seq >= {start} "
        "WHERE id = ? AND t.seq > 0 ORDER BY e.seq",
        (encode_id(thread_id),),
    ).fetchall()
    if not rows:
        return None
    *info, expected, first_entry = rows[0]
    if first_entry is None or len(rows) != expected:
        raise _damaged(db, thread_id)
    return info_of(info), [row[-1] for row in rows]


def read_entries(db: Database, thread_id: str, numbers: Sequence[int]) -> list[bytes]:
    entries: list[bytes] = []
    for start in range(0, len(numbers), ROWS_AT_ONCE):
        some = numbers[start : start + ROWS_AT_ONCE]
        rows = db.execute(
            "SELECT entry FROM enfold_threads JOIN enfold_entries e ON thread = key "
            f"WHERE id = ? AND e.seq IN ({', '.join('?' * len(some))}) ORDER BY e.seq",
            (encode_id(thread_id), *some),
        )
        entries += [entry for (entry,) in rows.fetchall()]
    return entries


def prune(db: Database, lease: Lease) -> Steps[None]:
    key, base = yield from _forget_before_base(db, lease)
    db.execute(f"{db.erase} WHERE thread = ? AND seq < ?", (key, base))


def delete(db: Database, lease: Lease) -> Steps[None]:
    key, _ = yield from _forget_before_base(db, lease)
    db.execute(f"{db.erase} WHERE thread = ?", (key,))
    db.execute("DELETE FROM enfold_threads WHERE key = ?", (key,))
    lease.held, lease.epoch, lease.seq = False, "", 0


def _forget_before_base(db: Database, lease: Lease) -> Steps[tuple[int, int]]:
    """Check the lease by a write, which keeps others out, and return the key and the base."""
    mine = encode_id(lease.thread_id), lease.token
    moved = yield db.execute(
        "UPDATE enfold_threads SET first = base WHERE id = ? AND token = ?", mine
    )
    if not moved.rowcount:
        raise stale(lease)
    key, base = db.execute("SELECT key, base FROM enfold_threads WHERE id = ?", mine[:1]).fetchone()
    return key, base


def _is_held(token: str, holder: str, time_left: int) -> bool:
    return bool(token) and time_left > 0 and not _holders.is_dead(holder, token)


def info_of(row: Sequence[Any]) -> ThreadInfo:
    thread_id, status, entries, updated, *lease = row
    return ThreadInfo(decode_id(thread_id), status, entries, updated / 1000, _is_held(*lease))


def encode_id(thread_id: str) -> bytes:
    return thread_id.encode("utf-8", "surrogatepass")


def decode_id(thread_id: bytes) -> str:
    return thread_id.decode("utf-8", "surrogatepass")


def _damaged(db: Database, thread_id: str) -> StoreFormatError:
    return StoreFormatError(
        f"Entries of thread {thread_id!r} are missing from {db.name}. Restore it from a backup."
    )
