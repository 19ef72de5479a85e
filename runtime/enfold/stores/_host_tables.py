"""The statements by which the hosts of actors learn of each other, and of mail to run."""

from __future__ import annotations

from collections.abc import Sequence

from . import _holders
from ._database import Database
from ._mail import HOST_ID_LENGTH, Host, News, Notice, Query, Ready
from ._mail_tables import OUTCOME, in_groups
from ._migrations import OPEN_BY_AGENT
from ._tables import decode_id

_EXPIRED_AT_ONCE = 2000
_HOSTS = "SELECT id, agent, signature, leaving, holder, expires - {now} FROM enfold_hosts"
_HELD_BY = f"substr(token, 1, {HOST_ID_LENGTH})"
_LEASES_OF = (
    f"SELECT DISTINCT thread FROM enfold_mail WHERE agent = ? AND {OPEN_BY_AGENT} "
    f"AND due <= {{now}} AND (SELECT {_HELD_BY} FROM enfold_threads t WHERE t.id = thread) = ?"
)
# With `id > ''` the hosts are read by their index. A scan, which PostgreSQL is told to avoid, would
# get so high a cost that all plans for the rest of the statement looked alike.
_MAY_TAKE = (
    "stop <> '' OR keeper NOT IN "
    "(SELECT id FROM enfold_hosts WHERE id > '' AND id <> ? AND leaving = 0 AND expires > {now})"
)
_READY = f"""SELECT * FROM (
    SELECT thread, count(*) AS size, min(place) AS oldest, max(place) AS newest,
        count(CASE WHEN {_MAY_TAKE} THEN 1 END) AS mine, max(length(stop)) AS stopped,
        CASE WHEN coalesce(max(t.expires), 0) <= {{now}} THEN 1 ELSE 0 END AS free
    FROM enfold_mail m LEFT JOIN enfold_threads t ON t.id = thread
    WHERE agent = ? AND m.{OPEN_BY_AGENT} AND due <= {{now}}
        AND (coalesce(status, '') <> 'paused' OR passes = 1 OR state = 'running')
    GROUP BY thread
) threads WHERE free * mine >= ? ORDER BY oldest LIMIT ?"""


def beat(db: Database, host: Host, ttl: int) -> bool:
    """Return whether more mail has expired than was erased."""
    db.execute(
        "INSERT INTO enfold_hosts VALUES (?, ?, ?, ?, ?, {now} + ?) "
        "ON CONFLICT (id) DO UPDATE SET leaving = excluded.leaving, expires = excluded.expires",
        (host.id, host.agent, host.signature, int(host.leaving), _holders.this_process(), ttl),
    )
    for id, agent, _, _, holder, time_left in db.execute(f"{_HOSTS} ORDER BY id").fetchall():
        if _is_dead(id, holder, time_left):
            leave(db, id, agent)
    expired = db.execute(
        "SELECT id FROM enfold_mail WHERE expires > 0 AND expires < {now} "
        "ORDER BY expires LIMIT ? {unlocked}",
        (_EXPIRED_AT_ONCE,),
    )
    ids = sorted(id for (id,) in expired.fetchall())
    for some, marks in in_groups(ids):
        db.execute(f"{db.erase_contents} WHERE mail IN ({marks})", some)
        db.execute(f"DELETE FROM enfold_mail WHERE id IN ({marks})", some)
    return len(ids) == _EXPIRED_AT_ONCE


def leave(db: Database, host_id: str, agent: str) -> None:
    """Its leases end too. The store's thread would renew them even while its loop is stuck.

    A frozen host may have rows locked. Waiting for them would cost this host its own heartbeat, so
    the dead one stays listed, and a later beat does the rest.
    """
    if not db.execute("SELECT 1 FROM enfold_hosts WHERE id = ? {unlocked}", (host_id,)).fetchone():
        return
    threads = [thread for (thread,) in db.execute(_LEASES_OF, (agent, host_id)).fetchall()]
    revoked = 0
    for some, marks in in_groups(threads):
        revoked += db.execute(
            "UPDATE enfold_threads SET token = 'revoked', expires = 0 WHERE key IN (SELECT key "
            f"FROM enfold_threads WHERE id IN ({marks}) AND {_HELD_BY} = ? {{unlocked}})",
            (*some, host_id),
        ).rowcount
    if revoked == len(threads):
        db.execute("DELETE FROM enfold_hosts WHERE id = ?", (host_id,))


def poll(db: Database, query: Query) -> News:
    news, me = News(), query.host
    if query.hosts:
        news.hosts = []
        for id, agent, signature, leaving, *life in db.execute(_HOSTS).fetchall():
            if _is_dead(id, *life):
                news.has_dead_hosts = True
            elif agent == me.agent and id != me.id:
                news.hosts.append(Host(id, agent, signature, bool(leaving)))
    if query.threads:
        ready = db.execute(_READY, (me.id, me.agent, int(not query.held_too), query.threads))
        for thread, size, oldest, newest, mine, stopped, free in ready.fetchall():
            version = size, oldest, newest, mine, stopped
            news.ready.append(
                Ready(decode_id(thread), size, version, bool(free and mine), not mine)
            )
    if query.notices:
        urgent = db.execute(
            "SELECT m.id, thread, stop, watched - {now} FROM enfold_mail m "
            "JOIN enfold_threads t ON t.id = thread WHERE agent = ? AND urgent = 1 "
            f"AND m.{OPEN_BY_AGENT} AND due <= {{now}} AND {_HELD_BY} = ? ORDER BY place",
            (me.agent, me.id),
        )
        for id, thread, stop, watched_for in urgent.fetchall():
            news.notices.append(Notice(id, decode_id(thread), stop, watched_for > 0))
    for some, marks in in_groups(query.awaited):
        still_open = f"SELECT id, turn FROM enfold_mail WHERE id IN ({marks}) AND expires = 0"
        news.still_open.update(db.execute(still_open, some).fetchall())
    # Events are read last, so that those of a turn which was seen to have ended are all there.
    for turn, after in query.followed.items():
        batches = db.execute(
            "SELECT mail, number, data FROM enfold_contents WHERE mail = ? AND number > ? "
            "ORDER BY number",
            (turn, max(after, OUTCOME)),
        )
        news.batches += batches.fetchall()
    return news


def watch(db: Database, turns: Sequence[str], milliseconds: int) -> None:
    for turn in sorted(turns):
        db.execute(
            "UPDATE enfold_mail SET watched = {now} + ?, urgent = 1 WHERE id = ? AND expires = 0",
            (milliseconds, turn),
        )


def _is_dead(id: str, holder: str, time_left: int) -> bool:
    return time_left <= 0 or _holders.is_dead(holder, id)
