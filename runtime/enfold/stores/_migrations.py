"""The tables of the SQL stores, as numbered migrations.

To change the tables, add an item to `MIGRATIONS`, and never edit one that is released. The
database runs each in a transaction of its own, under a lock, together with the change of the
format's number. So a process that is killed midway leaves the earlier format whole.
"""

from __future__ import annotations

from ..errors import StoreFormatError
from ._database import Database

# Ids are UTF-8 bytes, which sort by code point whatever the database's locale, and may hold any
# character. Times are in milliseconds. Entries `first` to `seq` are kept. A free thread has no
# token.
THREADS = """CREATE TABLE enfold_threads (
    key {key} PRIMARY KEY,
    id {bytes} NOT NULL UNIQUE,
    epoch TEXT NOT NULL,
    first BIGINT NOT NULL DEFAULT 1,
    base BIGINT NOT NULL DEFAULT 1,
    seq BIGINT NOT NULL DEFAULT 0,
    status TEXT NOT NULL DEFAULT 'unfinished',
    updated BIGINT NOT NULL DEFAULT 0,
    token TEXT NOT NULL,
    holder TEXT NOT NULL,
    expires BIGINT NOT NULL
)"""
ENTRIES = """CREATE TABLE enfold_entries (
    thread BIGINT,
    seq BIGINT NOT NULL,
    entry {bytes} NOT NULL,
    PRIMARY KEY (thread, seq)
)"""
# `MailRow` describes the columns. Mail is open while `expires` is 0, and runs in the order of
# `place`. At most `ahead` of the thread's open messages come before it, not counting timers.
# `watched` is the time until which a reader elsewhere wants its events.
MAIL = """CREATE TABLE enfold_mail (
    id TEXT PRIMARY KEY,
    thread {bytes} NOT NULL,
    agent TEXT NOT NULL,
    place BIGINT NOT NULL,
    ahead BIGINT NOT NULL DEFAULT 0,
    due BIGINT NOT NULL,
    timer INTEGER NOT NULL,
    on_busy TEXT NOT NULL,
    passes INTEGER NOT NULL,
    urgent INTEGER NOT NULL,
    keeper TEXT NOT NULL,
    digest TEXT NOT NULL,
    keep BIGINT NOT NULL,
    state TEXT NOT NULL DEFAULT 'waiting',
    turn TEXT NOT NULL DEFAULT '',
    stop TEXT NOT NULL DEFAULT '',
    notes TEXT NOT NULL DEFAULT '',
    watched BIGINT NOT NULL DEFAULT 0,
    expires BIGINT NOT NULL DEFAULT 0
)"""
# Content has a table of its own, whose rows never move, so that SQLite leaves no copies of it.
CONTENTS = """CREATE TABLE enfold_contents (
    mail TEXT,
    number BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (mail, number)
)"""
HOSTS = """CREATE TABLE enfold_hosts (
    id TEXT PRIMARY KEY,
    agent TEXT NOT NULL,
    signature TEXT NOT NULL,
    leaving INTEGER NOT NULL,
    holder TEXT NOT NULL,
    expires BIGINT NOT NULL
)"""
TALLIES = """CREATE TABLE enfold_tallies (
    id {bytes} PRIMARY KEY,
    expires BIGINT,
    sums {bytes} NOT NULL
)"""

# Only a statement that says "open" in these words can use the indexes of an agent's open mail. Else
# a planner that last saw them empty would read them whole, to find one message or one thread.
OPEN_BY_AGENT = "expires + 0 = 0"
# The mail that a claim must see wherever it is in a long line, in the words of its index.
PRESSING = "(state = 'running' OR (state = 'waiting' AND urgent = 1))"

MIGRATIONS = {
    1: [THREADS, ENTRIES],
    2: [
        "ALTER TABLE enfold_threads ADD COLUMN writer TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX enfold_threads_recent ON enfold_threads (updated, id) WHERE seq > 0",
        "CREATE INDEX enfold_threads_folder ON enfold_threads ({folder}, updated, id) "
        "WHERE seq > 0",
        MAIL,
        "CREATE INDEX enfold_mail_thread ON enfold_mail (thread, expires, place)",
        f"CREATE INDEX enfold_mail_pressing ON enfold_mail (thread, place) WHERE {PRESSING}",
        f"CREATE INDEX enfold_mail_due ON enfold_mail (agent, due) WHERE {OPEN_BY_AGENT}",
        "CREATE INDEX enfold_mail_urgent ON enfold_mail (agent, urgent, due) "
        f"WHERE {OPEN_BY_AGENT} AND urgent = 1",
        "CREATE INDEX enfold_mail_expires ON enfold_mail (expires) WHERE expires > 0",
        "CREATE INDEX enfold_mail_parked ON enfold_mail (place) WHERE state = 'parked'",
        CONTENTS,
        HOSTS,
        TALLIES,
        "CREATE INDEX enfold_tallies_expires ON enfold_tallies (expires)",
    ],
}
FORMAT = max(MIGRATIONS)


def check_format(found: int, name: str) -> None:
    if found > FORMAT:
        raise StoreFormatError(
            f"{name} is in format {found}, and this version of enfold reads up to format "
            f"{FORMAT}. Upgrade enfold to open it."
        )


def migrate(db: Database, number: int) -> None:
    """Make format `number` from the one before it. The caller holds the lock, and commits."""
    for statement in MIGRATIONS[number]:
        db.execute(statement)
    if number > 1:
        _shut_out_older_writers(db, number)
    db.set_format(number)


def writer(token: str) -> str:
    """What a holder puts into the column `writer` as it takes a lease."""
    return f"{FORMAT}:{token}"


def _shut_out_older_writers(db: Database, number: int) -> None:
    """A process checks the format only as it connects, so the database must stop one that runs.

    Such a process can still renew and release a lease. So no other run takes the thread while
    its tool is at work, and none has to wait once it has failed.
    """
    message = (
        f"the store has been upgraded to format {number}, which this version of enfold cannot "
        "write. Nothing was written. Upgrade enfold in this process"
    )
    prefix = f"'{number}:' ||"
    db.refuse(
        "enfold_old_insert",
        "INSERT ON enfold_threads",
        f"NEW.token <> '' AND NEW.writer <> {prefix} NEW.token",
        message,
    )
    db.refuse(
        "enfold_old_update",
        "UPDATE OF epoch, seq, first ON enfold_threads",
        f"NEW.writer <> {prefix} coalesce(nullif(NEW.token, ''), OLD.token)",
        message,
    )
