"""The statements that read and write mail in the SQL stores. `_tables` says how they are run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from ._base import Lease, stale
from ._database import Database, Steps, T, Undo
from ._mail import (
    CLAIMED_AT_ONCE,
    KEYED,
    EventBatch,
    Listing,
    MailChanges,
    MailRow,
    Refusal,
    is_surely_welcome,
    refusal_of,
    withdrawn,
)
from ._migrations import OPEN_BY_AGENT, PRESSING
from ._tables import ROWS_AT_ONCE, decode_id, encode_id

BODY, OUTCOME = 0, 1  # numbers in enfold_contents; batches of events follow

_CONTENT = "(SELECT data FROM enfold_contents WHERE mail = m.id AND number = %d)"
_ROW = (
    f"SELECT id, thread, agent, {_CONTENT % BODY}, timer * due, on_busy, passes, keeper, digest, "
    "keep, state, turn, stop, notes, %s FROM enfold_mail m"
)
_OPEN_ROW, _ANY_ROW = _ROW % "NULL", _ROW % (_CONTENT % OUTCOME)
_IN_TIME = "(timer = 0 OR due <= {now})"
_DUE = f"expires = 0 AND {_IN_TIME}"
_CLAIM = f"{_OPEN_ROW} WHERE thread = ? AND agent = ? AND {_IN_TIME} AND %s ORDER BY place"
_NEXT_IN_LINE, _PRESSING = f"{_CLAIM % 'expires = 0'} LIMIT {CLAIMED_AT_ONCE}", _CLAIM % PRESSING
_HOLDS = "UPDATE enfold_threads SET token = token WHERE id = ? AND token = ?"
_LISTINGS = {
    "due": _DUE,
    "timers": "expires = 0 AND timer = 1 AND due > {now}",
    "parked": "state = 'parked'",
}


def post(db: Database, mail: MailRow, size: int) -> Steps[MailRow | Refusal]:
    thread = encode_id(mail.thread_id)
    if mail.id.startswith(KEYED) and (found := (yield from get(db, [mail.id]))):
        return found[0]
    if not mail.due:  # The last in line shows if there is room for sure, which spares a count.
        last = yield db.execute(
            "SELECT place, ahead + 1 FROM enfold_mail WHERE thread = ? AND expires = 0 "
            "AND timer = 0 ORDER BY place DESC LIMIT 1",
            (thread,),
        )
        last_place, at_most = last.fetchone() or (0, 0)
        if is_surely_welcome(mail, size, at_most):
            _insert(db, mail, last_place, at_most)
            return mail
    refusal = yield from _count_and_insert(db, mail, size, passing_only=False)
    # Mail that waits behind a pause must not keep out the answer that ends the pause.
    paused = "SELECT 1 FROM enfold_threads WHERE id = ? AND status = 'paused'"
    if refusal and mail.passes_pause and db.execute(paused, (thread,)).fetchone():
        refusal = yield from _count_and_insert(db, mail, size, passing_only=True)
    return refusal or mail


def _count_and_insert(
    db: Database, mail: MailRow, size: int, *, passing_only: bool
) -> Steps[Refusal | None]:
    due = round(mail.due * 1000)
    counts = yield db.execute(
        "SELECT count(*), count(CASE WHEN state = 'waiting' AND passes >= ? THEN 1 END), "
        "count(CASE WHEN state = 'running' THEN 1 END), "
        "max(CASE WHEN timer = 0 OR due = ? THEN place END) FROM enfold_mail "
        "WHERE thread = ? AND expires = 0 AND (timer = ? OR state = 'running')",
        (int(passing_only), due, encode_id(mail.thread_id), int(bool(due))),
    )
    ahead, waiting, running, last_place = counts.fetchone()
    if (refusal := refusal_of(mail, size, waiting, running)) is None:
        _insert(db, mail, last_place or 0, ahead)
    return refusal


def _insert(db: Database, mail: MailRow, last_place: int, ahead: int) -> None:
    """A place is a time in microseconds, and follows the last one even if the clock goes back."""
    due = round(mail.due * 1000) or None
    db.execute(
        "INSERT INTO enfold_mail (id, thread, agent, place, ahead, due, timer, on_busy, passes, "
        "urgent, keeper, digest, keep) VALUES (?, ?, ?, {greatest}(coalesce(?, {now}) * 1000, ?), "
        "?, coalesce(?, {now}), ?, ?, ?, ?, ?, ?, ?)",
        (
            *(mail.id, encode_id(mail.thread_id), mail.agent, due, last_place + 1, ahead, due),
            *(int(bool(due)), mail.on_busy, int(mail.passes_pause), int(mail.is_urgent)),
            *(mail.keeper, mail.digest, round(mail.keep * 1000)),
        ),
    )
    _put(db, mail.id, BODY, mail.body)


def get(db: Database, ids: Sequence[str]) -> Steps[list[MailRow]]:
    rows: list[Any] = []
    for some, marks in in_groups(ids):
        rows += (yield db.execute(f"{_ANY_ROW} WHERE id IN ({marks})", some)).fetchall()
    return [*map(_row, rows)]


def find(
    db: Database, what: Listing, agent: str | None, thread_id: str | None, limit: int
) -> list[MailRow]:
    if thread_id is None and what != "parked":
        # The index of open mail is by agent and time, so each agent's first are merged.
        when = "due <= {now}" if what == "due" else "timer = 1 AND due > {now}"
        first = f"{_ROW % 'place'} WHERE agent = ? AND {OPEN_BY_AGENT} AND {when}"
        rows = [
            row
            for name in (_agents(db) if agent is None else [agent])
            for row in db.execute(f"{first} ORDER BY due, place LIMIT ?", (name, limit)).fetchall()
        ]
        rows.sort(key=lambda row: (row[-1], row[0]))
        return [_row((*row[:-1], None)) for row in rows[:limit]]
    where, values = f"{_LISTINGS[what]} AND agent = coalesce(?, agent)", list[object]([agent])
    if thread_id is not None:
        where, values = f"{where} AND thread = ?", [agent, encode_id(thread_id)]
    found = db.execute(f"{_ANY_ROW} WHERE {where} ORDER BY place, id LIMIT ?", (*values, limit))
    return [*map(_row, found.fetchall())]


def _agents(db: Database) -> Iterator[str]:
    """Those with open mail. DISTINCT would read all of that mail."""
    lowest = f"SELECT min(agent) FROM enfold_mail WHERE {OPEN_BY_AGENT}"
    (agent,) = db.execute(lowest).fetchone()
    while agent is not None:
        yield agent
        (agent,) = db.execute(f"{lowest} AND agent > ?", (agent,)).fetchone()


def stop(
    db: Database, ids: Sequence[str], why: str, outcome: bytes, force: bool
) -> Steps[list[MailRow]]:
    ended = []
    for mail in sorted((yield from get(db, ids)), key=lambda mail: mail.id):
        if mail.state == "parked":
            _reopen(db, structs.replace(mail, state="waiting"))
        stopped = structs.replace(mail, state="ended", outcome=outcome)
        if (yield from _end(db, stopped, only_waiting=not force)):
            ended.append(mail)
        else:
            db.execute(
                "UPDATE enfold_mail SET stop = ?, urgent = 1 "
                "WHERE id = ? AND expires = 0 AND turn = id",
                (why, mail.id),
            )
    return ended


def revive(db: Database, mail: MailRow) -> None:
    """It gets its old place back, so the line that it joins is counted anew."""
    _reopen(db, mail)
    line = "FROM enfold_mail WHERE thread = ? AND expires = 0"
    db.execute(
        f"UPDATE enfold_mail SET ahead = (SELECT count(*) {line}) WHERE id IN (SELECT id {line})",
        (encode_id(mail.thread_id),) * 2,
    )


def _reopen(db: Database, mail: MailRow) -> None:
    changed = db.execute(
        "UPDATE enfold_mail SET agent = ?, keeper = ?, state = ?, notes = ?, keep = ?, "
        "expires = 0 WHERE id = ? AND state IN ('parked', ?)",
        (mail.agent, mail.keeper, mail.state, mail.notes, round(mail.keep * 1000), mail.id,
         mail.state),
    )  # fmt: skip
    if changed.rowcount:
        db.execute(f"{db.erase_contents} WHERE mail = ? AND number <= ?", (mail.id, OUTCOME))
        _put(db, mail.id, BODY, mail.body)


def claimed(db: Database, thread_id: str, agent: str) -> Steps[list[MailRow]]:
    values = encode_id(thread_id), agent
    rows = (yield db.execute(_NEXT_IN_LINE, values)).fetchall()
    if len(rows) == CLAIMED_AT_ONCE:
        first = {row[0] for row in rows}
        pressing = (yield db.execute(_PRESSING, values)).fetchall()
        rows += [row for row in pressing if row[0] not in first]
    return [*map(_row, rows)]


def check_lease(db: Database, lease: Lease) -> Steps[None]:
    """Check it by a write, which keeps others out until the commit."""
    if not (yield db.execute(_HOLDS, (encode_id(lease.thread_id), lease.token))).rowcount:
        raise stale(lease)


def change(db: Database, changes: MailChanges) -> Steps[None]:
    for mail in changes.save:
        if not mail.is_open:
            yield from _end(db, mail, only_waiting=False)
            continue
        saved = yield db.execute(
            "UPDATE enfold_mail SET state = ?, turn = ?, keeper = ?, notes = ? "
            "WHERE id = ? AND expires = 0",
            (mail.state, mail.turn, mail.keeper, mail.notes, mail.id),
        )
        if not saved.rowcount and mail.state == "running":
            raise Undo(withdrawn(mail))
    for id in changes.drop:
        dropped = yield db.execute(
            "DELETE FROM enfold_mail WHERE id = ? AND state = 'waiting'", (id,)
        )
        if dropped.rowcount:
            db.execute(f"{db.erase_contents} WHERE mail = ?", (id,))
    for mail in changes.add:
        _insert(db, mail, 0, 0)
    if changes.events is not None:
        yield from _put_events(db, changes.events)


def _end(db: Database, mail: MailRow, *, only_waiting: bool) -> Steps[bool]:
    ended = yield db.execute(
        "UPDATE enfold_mail SET state = ?, turn = ?, notes = ?, expires = {now} + ? "
        "WHERE id = ? AND state IN ('waiting', ?)",
        (mail.state, mail.turn, mail.notes, round(mail.keep * 1000), mail.id,
         "waiting" if only_waiting else "running"),
    )  # fmt: skip
    if ended.rowcount:
        if mail.state != "parked":
            db.execute(f"{db.erase_contents} WHERE mail = ? AND number = ?", (mail.id, BODY))
        _put(db, mail.id, OUTCOME, mail.outcome)
    return bool(ended.rowcount)


def write_events(db: Database, batches: Sequence[EventBatch]) -> Steps[None]:
    checks = [db.execute(_HOLDS, (encode_id(one.thread_id), one.token)) for one in batches]
    for batch, check in zip(batches, checks, strict=True):
        if check.rowcount:
            yield from _put_events(db, batch)


def _put_events(db: Database, batch: EventBatch) -> Steps[None]:
    newest = "SELECT max(number) FROM enfold_contents WHERE mail = ?"
    number = max((yield db.execute(newest, (batch.turn,))).fetchone()[0] or 0, OUTCOME) + 1
    if batch.replaces:
        db.execute(f"{db.erase_contents} WHERE mail = ? AND number > ?", (batch.turn, OUTCOME))
    _put(db, batch.turn, number, batch.data)


def erase(db: Database, thread_id: str, only_outcomes: bool) -> None:
    thread = encode_id(thread_id)
    which = "thread = ? AND state = 'ended'" if only_outcomes else "thread = ?"
    ids = f"SELECT id FROM enfold_mail WHERE {which}"
    db.execute(f"{db.erase_contents} WHERE mail IN ({ids})", (thread,))
    if not only_outcomes:
        db.execute("DELETE FROM enfold_mail WHERE thread = ?", (thread,))


def _put(db: Database, id: str, number: int, data: bytes) -> None:
    db.execute("INSERT INTO enfold_contents VALUES (?, ?, ?)", (id, number, data))


def in_groups(ids: Sequence[T]) -> Iterator[tuple[Sequence[T], str]]:
    """Some of the ids at a time, with their placeholders."""
    for start in range(0, len(ids), ROWS_AT_ONCE):
        some = ids[start : start + ROWS_AT_ONCE]
        yield some, ", ".join("?" * len(some))


def _row(row: Sequence[Any]) -> MailRow:
    id, thread, agent, body, due, on_busy, passes, keeper, digest, keep, *progress, outcome = row
    state, turn, stop, notes = progress
    return MailRow(
        id, decode_id(thread), agent, body or b"", due / 1000, on_busy, bool(passes), keeper,
        digest, keep / 1000, state, turn, stop, notes, outcome or b"",
    )  # fmt: skip
