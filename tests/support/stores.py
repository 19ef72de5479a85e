"""Short ways to drive a store through its contract."""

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
