"""Short ways to drive a store through its contract."""

import contextlib
import sqlite3

from enfold.stores import Lease


async def take(store, thread_id="t"):
    lease = Lease(thread_id)
    assert await store.acquire(lease) is not None
    return lease


async def add(store, lease, entry, status="unfinished", *, base=False, release=False):
    await store.append(lease, entry, status, base=base or not lease.seq, release=release)


async def write(store, thread_id, *entries, status="done"):
    """Add entries and release the thread. An entry that starts with B is a base."""
    lease = await take(store, thread_id)
    for entry in entries:
        await add(store, lease, entry, status, base=entry.startswith(b"B"))
    await store.release(lease)
    return lease


async def entries(store, thread_id="t", **options):
    found = await store.read(thread_id, **options)
    return found and found[1]


def run_sql(location, statement):
    """Reach behind a store's back."""
    if str(location).startswith("postgresql://"):
        import psycopg

        connection = psycopg.connect(location, autocommit=True)
    else:
        connection = sqlite3.connect(location, isolation_level=None, timeout=60)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
