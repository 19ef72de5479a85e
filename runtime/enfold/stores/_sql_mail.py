"""Mail in the database of a SQL store."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from . import _host_tables, _mail_tables, _tables
from ._base import Lease, Status
from ._database import Database, Steps
from ._holders import live_tokens
from ._mail import (
    EventBatch,
    Host,
    Listing,
    Mailboxes,
    MailChanges,
    MailRow,
    News,
    Query,
    Refusal,
)

if TYPE_CHECKING:
    from ._sql import SQLStore, Work

_BATCHES_AT_ONCE = 64  # each takes a lock


class SQLMailboxes(Mailboxes):
    """Entries still go through the store's own methods, which a subclass may have overridden."""

    durable = True

    def __init__(self, store: SQLStore) -> None:
        self._store, self.heartbeat = store, store.lease_ttl / 4

    async def post(self, mail: MailRow, size: int) -> MailRow | Refusal:
        thread = _tables.encode_id(mail.thread_id)
        return await self._store.transact(
            lambda db: _mail_tables.post(db, mail, size), names=[thread]
        )

    async def get(self, ids: Sequence[str]) -> list[MailRow]:
        return await self._store.query(lambda db: _mail_tables.get(db, ids))

    async def find(
        self, what: Listing, agent: str | None, thread_id: str | None, limit: int
    ) -> list[MailRow]:
        return await self._store.query(
            lambda db: _mail_tables.find(db, what, agent, thread_id, limit) if db.has_mail else []
        )

    async def stop(
        self, ids: Sequence[str], why: str, outcome: bytes, *, force: bool = False
    ) -> list[MailRow]:
        return await self._store.transact(
            lambda db: _mail_tables.stop(db, ids, why, outcome, force)
        )

    async def revive(self, mail: MailRow) -> None:
        thread = _tables.encode_id(mail.thread_id)
        await self._store.transact(lambda db: _mail_tables.revive(db, mail), names=[thread])

    async def claim(self, lease: Lease, agent: str) -> tuple[list[bytes], list[MailRow]] | None:
        mail: list[MailRow] = []

        def read(db: Database, draft: Lease) -> Steps[None]:
            mail[:] = (
                (yield from _mail_tables.claimed(db, lease.thread_id, agent)) if draft.held else []
            )

        with self._store.along_with_next_write(lease, read):
            entries = await self._store.acquire(lease)
        return None if entries is None else (entries, mail)

    async def append(
        self,
        lease: Lease,
        entry: bytes,
        status: Status,
        changes: MailChanges,
        *,
        base: bool,
        release: bool,
    ) -> None:
        def change(db: Database, draft: Lease) -> Steps[None]:
            return _mail_tables.change(db, changes)

        with self._store.along_with_next_write(lease, change):
            await self._store.append(lease, entry, status, base=base, release=release)

    async def update(self, lease: Lease, changes: MailChanges, *, release: bool) -> None:
        def update(db: Database, draft: Lease) -> Steps[None]:
            yield from _mail_tables.check_lease(db, draft)
            yield from _mail_tables.change(db, changes)
            if release:
                yield from _tables.release(db, draft)

        await self._store.write_under_lease("write", update, lease)

    async def beat(self, host: Host) -> None:
        live_tokens.add(host.id)
        ttl = round(self._store.lease_ttl * 1000)
        while await self._store.transact(lambda db: _host_tables.beat(db, host, ttl)):
            pass
        await self._store.tidy()

    async def leave(self, host: Host) -> None:
        live_tokens.discard(host.id)
        await self._store.transact(lambda db: _host_tables.leave(db, host.id, host.agent))

    async def poll(self, query: Query) -> News:
        return await self._store.query(lambda db: _host_tables.poll(db, query))

    async def watch(self, turns: Sequence[str], seconds: float) -> None:
        await self._store.transact(lambda db: _host_tables.watch(db, turns, round(seconds * 1000)))

    async def write_events(self, batches: Sequence[EventBatch]) -> None:
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            some = batches[start : start + _BATCHES_AT_ONCE]
            threads = [_tables.encode_id(batch.thread_id) for batch in some]
            work: Work[None] = partial(_mail_tables.write_events, batches=some)
            await self._store.transact(work, names=threads)

    def erase(self, thread_id: str, *, only_outcomes: bool) -> None:
        """`SQLStore.delete` and `SQLStore.prune` have done it."""
