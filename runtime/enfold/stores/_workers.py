"""The threads that talk to a database, so that no event loop has to.

They are the store's own: tools that fill anyio's thread limiter cannot hold up a commit, and a
blocked loop cannot stop a lease from being renewed. They serve any number of loops at once.

A job fails once it has waited for `timeout` seconds in which the database got nothing done. So a
long queue that moves fails nobody, and one that is stuck fails all of its jobs together.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

import anyio
import anyio.lowlevel

from ..errors import StoreError, StoreTimeoutError
from . import _tables
from ._database import Database, Undo

logger = logging.getLogger("enfold.stores")

Kind = Literal["read", "write", "erase", "tidy"]

# Seconds after which a group is cut short. Beside a loop that never rests, a worker waits for the
# GIL at every statement, and would keep other processes locked out and leases unrenewed.
_LONGEST_TRANSACTION = 0.25


class Signal:
    """An event that a task waits for and a worker thread sets."""

    __slots__ = ("event", "loop")

    def __init__(self) -> None:
        self.event = anyio.Event()
        self.loop: Any = anyio.lowlevel.current_token().native_token

    async def wait_to_end(self, seconds: float = math.inf) -> None:
        """Wait through any cancellation, `seconds` at most. A native one is raised afterwards."""
        cancelled = None
        deadline = anyio.current_time() + seconds
        while not self.event.is_set() and anyio.current_time() < deadline:
            try:
                # Shields the wait for a commit: the caller must learn whether it happened.
                with anyio.CancelScope(deadline=deadline, shield=True):
                    await self.event.wait()
            except anyio.get_cancelled_exc_class() as error:  # task.cancel() pierces a shield
                cancelled = error
        if cancelled is not None:
            try:
                raise cancelled
            finally:
                del cancelled  # the traceback holds this frame: avoid a cycle


def _send(signals: Iterable[Signal]) -> None:
    """Set signals, waking each loop once. `anyio.from_thread` would wait for the loop."""
    by_loop: dict[Any, list[anyio.Event]] = {}
    for signal in signals:
        by_loop.setdefault(signal.loop, []).append(signal.event)
    for loop, events in by_loop.items():
        call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        with contextlib.suppress(RuntimeError):  # the loop has ended, so nobody is waiting
            call_soon(_set_all, events)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()


class Job:
    """Work for one transaction. It runs again if a transaction that it shared was undone."""

    __slots__ = ("committed", "done", "error", "kind", "latest", "queued_at", "result", "work")

    def __init__(self, kind: Kind, work: Callable[[Database], Any], done: Signal | None) -> None:
        self.kind = kind
        self.work = work
        self.done = done
        self.queued_at = time.monotonic()
        self.latest = math.inf  # a deadline that no progress of other jobs puts off
        self.committed = False
        self.result: Any = None
        self.error: StoreError | None = None


class Workers:
    """Up to `size` threads, each with a connection. One commits up to `group` jobs at a time.

    The queue needs no bound of its own: each job in it has a task that waits for it.
    """

    def __init__(
        self, database: Callable[[], Database], *, size: int, group: int, ttl: float, timeout: float
    ) -> None:
        self.held: dict[str, str] = {}
        """The leases to keep alive: thread ids by token."""
        self._database = database
        self._size, self._group, self._ttl, self._timeout = size, group, ttl, timeout
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[Job] = deque()
        self._threads: list[threading.Thread] = []
        self._busy = self._ended = 0
        self._renew_at = time.monotonic() + ttl / 3
        self._closed: Signal | None = None
        self._progress_at = self._stalled_until = -math.inf

    @property
    def stalled(self) -> bool:
        """Whether a job timed out lately, and no write has got through since."""
        return time.monotonic() < self._stalled_until

    def submit(self, job: Job) -> None:
        with self._changed:
            idle = len(self._threads) - self._busy
            if len(self._threads) < self._size and idle <= len(self._queue):
                thread = threading.Thread(target=self._work, name="enfold store", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._queue.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Drop a job unless it has begun, and return whether it was dropped."""
        with self._changed, contextlib.suppress(ValueError):
            self._queue.remove(job)
            return True
        return False

    async def aclose(self) -> None:
        """Close the connections and end the threads. Nobody waits for a job any more."""
        if not self._threads:
            return
        with self._changed:
            closed = self._closed = Signal()
            self._queue.clear()
            self._changed.notify_all()
            if self._busy and self.stalled:
                return  # Each thread ends by itself, at its job's deadline.
        try:
            await closed.wait_to_end()
        finally:
            if closed.event.is_set():
                for thread in self._threads:
                    thread.join()  # it is past its last statement

    def _work(self) -> None:
        db = self._database()
        while jobs := self._take():
            self._commit(db, jobs)
            with self._changed:
                self._busy -= 1
                if any(isinstance(job.error, StoreTimeoutError) for job in jobs):
                    self._stalled_until = time.monotonic() + self._timeout
            _send(job.done for job in jobs if job.done)
            for job in jobs:
                if job.error and not job.done:
                    logger.warning("Leases could not be renewed. %s", job.error)
            del job, jobs  # an idle thread must not keep entries in memory
        db.close()
        with self._changed:
            self._ended += 1
            if self._closed and self._ended == len(self._threads):
                _send([self._closed])

    def _take(self) -> list[Job]:
        """Wait for jobs. None are left once the store is closed."""
        with self._changed:
            while True:
                now = time.monotonic()
                if now >= self._renew_at:
                    self._renew_at = now + self._ttl / 3
                    if self.held and not self._closed:
                        renewal = Job("write", self._renew, None)
                        if self._queue:  # It must not hold up the jobs behind it past their time.
                            renewal.queued_at = self._queue[0].queued_at
                        self._queue.appendleft(renewal)
                if self._queue or self._closed:
                    self._busy += 1
                    count = min(len(self._queue), self._group)
                    return [self._queue.popleft() for _ in range(count)]
                self._changed.wait(self._renew_at - now)

    def _renew(self, db: Database) -> None:
        _tables.renew(db, list(self.held.copy().items()), round(self._ttl * 1000))

    def _commit(self, db: Database, jobs: list[Job]) -> None:
        """Give each job its outcome. `jobs` is left as the list of those that now have one."""
        writes = any(job.kind != "read" for job in jobs)
        earliest = min(map(self._deadline, jobs))
        try:
            db.begin(writes, earliest)
        except Exception as error:
            db.close()
            if len(jobs) > 1 and isinstance(db.explain(error), StoreTimeoutError):
                due = max(earliest, time.monotonic())
                self._put_back([job for job in jobs if self._deadline(job) > due])
                jobs[:] = [job for job in jobs if self._deadline(job) <= due]
            for job in jobs:
                job.error = db.explain(error)
            return
        try:
            deadline = time.monotonic() + _LONGEST_TRANSACTION
            for index, job in enumerate(jobs):
                if index and time.monotonic() > deadline:
                    self._put_back(jobs[index:])
                    del jobs[index:]
                    break
                try:
                    job.result, job.error = job.work(db), None
                except StoreError as refusal:
                    job.error = refusal
            db.commit()
        except Exception as error:
            db.close()
            if len(jobs) == 1:
                jobs[0].error = error.refusal if isinstance(error, Undo) else db.explain(error)
                return
            # One job, such as an entry too large for the disk, must not fail the others.
            half = len(jobs) // 2
            parts = jobs[:half], jobs[half:]
            for part in parts:
                self._commit(db, part)
            jobs[:] = parts[0] + parts[1]
            return
        self._progress_at = time.monotonic()
        if writes:
            self._stalled_until = -math.inf
        for job in jobs:
            job.committed = job.error is None
        if any(job.kind == "tidy" for job in jobs):
            with contextlib.suppress(Exception):  # a failing database is reported by other jobs
                db.tidy()
        if erasures := [job for job in jobs if job.kind == "erase" and job.committed]:
            try:
                db.scrub()
            except Exception as error:
                for job in erasures:
                    job.error = db.explain(error)

    def _deadline(self, job: Job) -> float:
        return min(job.latest, max(job.queued_at, self._progress_at) + self._timeout)

    def _put_back(self, jobs: list[Job]) -> None:
        with self._changed:
            self._queue.extendleft(reversed(jobs))
