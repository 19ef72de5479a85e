"""What `SQLiteStore` and `PostgresStore` share: the store contract, handed to worker threads."""

from __future__ import annotations

import os
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar, TypeVarTuple, cast

from msgspec import structs

from ..errors import StoreTimeoutError
from . import _listing_tables, _mail_tables, _records, _tables, _tally_rows
from ._base import Lease, Status, ThreadInfo
from ._database import Database, Steps
from ._holders import live_tokens
from ._jobs import Job, Kind
from ._mail import Mailboxes
from ._mailboxes import HasMailboxes
from ._signals import Signal
from ._sql_mail import SQLMailboxes
from ._tally_rows import Addition, TallyRow, TallyRows
from ._workers import Workers

T = TypeVar("T")
Args = TypeVarTuple("Args")
Work = Callable[[Database], Steps[T]] | Callable[[Database], T]
Extra = Callable[[Database, Lease], Steps[None]]

_TIDY_EVERY = 60.0


class _Use:
    """Who has a store open in this process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.users = 0
        self.workers: Workers | None = None
        self.extras: dict[str, Extra] = {}  # by the token of the lease
        self.tidy_at = 0.0


class SQLStore(HasMailboxes, TallyRows):
    """The methods that `Store` lacks are for enfold's own tables, such as those of mail."""

    keeps_history = True
    _group = 1  # jobs in one transaction
    _size = 1  # connections
    _is_concurrent = False  # whether the database lets transactions write side by side

    def __init__(self, *, create: bool, timeout: float, lease_ttl: float, lease_wait: float):
        if not (0 < timeout <= 86_400 and 0 < lease_ttl <= 86_400):
            raise ValueError("timeout and lease_ttl are in seconds: above 0, and a day at most.")
        if not lease_wait >= 0:
            raise ValueError("lease_wait is in seconds, and cannot be negative.")
        self.create = create
        self.timeout = timeout
        self.lease_ttl = lease_ttl
        self.lease_wait = lease_wait
        self._use = _Use()

    @abstractmethod
    def _database(self) -> Database:
        """A connection that is not yet made. Called on the thread that will use it."""

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_use"}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings, _use=_Use())

    async def __aenter__(self) -> Self:
        self._enter()
        try:
            if self._use.users == 1:
                # Connect now, so that a wrong file or address is reported where it is opened.
                await self.query(lambda db: None)
        except BaseException:
            await self._leave()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._leave()

    async def acquire(self, lease: Lease) -> list[bytes] | None:
        return await self.write_under_lease(
            "write", _tables.acquire, lease, round(self.lease_ttl * 1000)
        )

    async def append(
        self, lease: Lease, entry: bytes, status: Status, *, base: bool, release: bool
    ) -> None:
        await self.write_under_lease("write", _tables.append, lease, entry, status, base, release)

    async def release(self, lease: Lease) -> None:
        # If the database cannot be told, the lease is given up all the same: no longer renewed,
        # it is free at once for this process, and for others when it expires.
        lease.held = False
        await self.write_under_lease("write", _tables.release, lease)

    async def read(
        self, thread_id: str, *, everything: bool = False
    ) -> tuple[ThreadInfo, list[bytes]] | None:
        return await self.query(lambda db: _read(db, thread_id, everything))

    async def read_entries(self, thread_id: str, numbers: Sequence[int]) -> list[bytes]:
        return await self.query(lambda db: _tables.read_entries(db, thread_id, numbers))

    async def threads(
        self, *, status: Status | None = None, prefix: str = "", after: str = "", limit: int = 100
    ) -> list[ThreadInfo]:
        return await self.query(
            lambda db: _listing_tables.threads(db, status, prefix, after, limit)
        )

    async def recent_threads(
        self,
        *,
        status: Status | None = None,
        prefix: str = "",
        before: tuple[float, str] | None = None,
        limit: int = 100,
    ) -> list[ThreadInfo]:
        return await self.query(
            lambda db: _listing_tables.recent(db, status, prefix, before, limit)
        )

    async def update_metadata(
        self, thread_id: str, changes: Mapping[str, Any], *, expected: bool = False
    ) -> dict[str, Any] | None:
        return await self.transact(
            lambda db: _listing_tables.update_metadata(db, thread_id, changes, expected),
            names=[_tables.encode_id(thread_id)],
        )

    async def prune(self, lease: Lease) -> None:
        await self.write_under_lease("erase", _prune, lease)

    async def delete(self, lease: Lease) -> None:
        await self.write_under_lease("erase", _delete, lease)

    async def read_record(self, name: str) -> bytes | None:
        return await self.query(lambda db: _records.read(db, _records.key_of(name)))

    async def swap_record(
        self, name: str, old: bytes | None, new: bytes | None, *, erase: bool = False
    ) -> bool:
        await self.tidy()
        key = _records.key_of(name)
        kind: Kind = "erase" if erase else "write"
        return await self.transact(
            lambda db: _records.swap(db, key, old, new), kind, [key.encode()]
        )

    async def read_tally(self, id: bytes) -> TallyRow:
        return await self.query(lambda db: _tally_rows.read(db, id))

    async def add_to_tally(self, id: bytes, ends: float | None, addition: Addition) -> bool:
        return await self.transact(lambda db: _tally_rows.add(db, id, ends, addition), names=[id])

    def mailboxes(self) -> Mailboxes:
        return SQLMailboxes(self)

    @contextmanager
    def along_with_next_write(self, lease: Lease, extra: Extra) -> Iterator[None]:
        """Have `extra` follow the lease's next write, in its transaction, unless that fails."""
        self._use.extras[lease.token] = extra
        try:
            yield
        finally:
            self._use.extras.pop(lease.token, None)

    async def transact(self, work: Work[T], kind: Kind = "write", names: Sequence[bytes] = ()) -> T:
        """Run a write that needs no lease, to its end. `names` are as for a `Job`."""
        done = Signal()
        job = Job(kind, work, done, names)
        workers = self._enter()
        try:
            if workers.stalled:
                await self._try_briefly(workers, job, done)
            else:
                workers.submit_soon(job, done)
                await done.wait_to_end()
        finally:
            await self._leave()
        return cast(T, _outcome(job))

    async def tidy(self) -> None:
        if time.monotonic() >= self._use.tidy_at:
            self._use.tidy_at = time.monotonic() + _TIDY_EVERY
            await self.transact(lambda db: None, "tidy")

    def _enter(self) -> Workers:
        if self._use.pid != os.getpid():
            self._use = _Use()  # threads do not survive a fork
        use = self._use
        with use.lock:
            if use.workers is None:
                use.workers = Workers(
                    self._database,
                    size=self._size,
                    group=self._group,
                    is_concurrent=self._is_concurrent,
                    ttl=self.lease_ttl,
                    timeout=self.timeout,
                )
            use.users += 1
            return use.workers

    async def _leave(self) -> None:
        use = self._use
        with use.lock:
            use.users -= 1
            if use.users:
                return
            workers, use.workers = use.workers, None  # whoever enters next starts afresh
        if workers is not None:
            live_tokens.difference_update(workers.held)
            await workers.aclose()

    async def query(self, work: Work[T]) -> T:
        """Run work that changes nothing, and that the caller may therefore abandon."""
        done = Signal()
        job = Job("read", work, done)
        workers = self._enter()
        try:
            workers.submit(job)
            await done.event.wait()
        except BaseException:
            workers.withdraw(job)
            raise
        finally:
            await self._leave()
        return cast(T, _outcome(job))

    async def write_under_lease(
        self,
        kind: Kind,
        write: Callable[[Database, Lease, *Args], Steps[T]],
        lease: Lease,
        *args: *Args,
    ) -> T:
        """Run a write to its end. It works on a copy of the lease, which counts once committed."""
        draft, extra = lease, self._use.extras.pop(lease.token, None)

        def work(db: Database) -> Steps[T]:
            nonlocal draft
            draft = structs.replace(lease)
            result = yield from write(db, draft, *args)
            if extra is not None:
                yield from extra(db, draft)
            return result

        done = Signal()
        job = Job(kind, work, done, (_tables.encode_id(lease.thread_id),))
        workers = self._enter()
        live_tokens.add(lease.token)  # before others can see it, or they would take it for dead
        try:
            if workers.stalled and lease.token in workers.held:
                await self._try_briefly(workers, job, done)
            else:
                workers.submit_soon(job, done)
                await done.wait_to_end()
        finally:
            if job.committed:
                lease.held, lease.epoch, lease.seq = draft.held, draft.epoch, draft.seq
                lease.taken_over = draft.taken_over
            if lease.held:
                workers.held[lease.token] = lease.thread_id
            else:
                workers.held.pop(lease.token, None)
                live_tokens.discard(lease.token)
            await self._leave()
        return cast(T, _outcome(job))

    async def _try_briefly(self, workers: Workers, job: Job, done: Signal) -> None:
        """A run that has waited out one timeout must not wait out another as it cleans up."""
        seconds = self.timeout / 4
        job.latest = job.queued_at + seconds
        workers.submit(job)
        try:
            await done.wait_to_end(seconds)
        finally:
            if workers.withdraw(job):
                job.error = StoreTimeoutError(
                    f"{self!r} is still locked or silent, so this write was not made. Check the "
                    "database, then try again."
                )
            else:
                await done.wait_to_end()


def _read(db: Database, thread_id: str, everything: bool) -> tuple[ThreadInfo, list[bytes]] | None:
    found = _tables.read(db, thread_id, everything)
    return found and (_listing_tables.with_metadata(db, [found[0]])[0], found[1])


def _prune(db: Database, lease: Lease) -> Steps[None]:
    yield from _tables.prune(db, lease)
    _mail_tables.erase(db, lease.thread_id, only_outcomes=True)


def _delete(db: Database, lease: Lease) -> Steps[None]:
    yield from _tables.delete(db, lease)
    _mail_tables.erase(db, lease.thread_id, only_outcomes=False)
    _listing_tables.erase_metadata(db, lease.thread_id)


def _outcome(job: Job) -> Any:
    if job.error is not None:
        raise job.error
    return job.result
