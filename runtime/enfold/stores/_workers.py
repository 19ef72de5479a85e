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
import random
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import StoreTimeoutError
from . import _tables
from ._database import Database, Undo
from ._jobs import Job, JobQueue, run_in_step, run_in_turn
from ._signals import Signal, send

logger = logging.getLogger("enfold.stores")

# Seconds after which a group is cut short. Beside a loop that never rests, a worker waits for the
# GIL at every statement, and would keep other processes locked out and leases unrenewed.
_LONGEST_TRANSACTION = 0.25


class Workers:
    """Up to `size` threads, each with a connection. One commits up to `group` jobs at a time."""

    def __init__(
        self,
        database: Callable[[], Database],
        *,
        size: int,
        group: int,
        is_concurrent: bool,
        ttl: float,
        timeout: float,
    ) -> None:
        self.held: dict[str, str] = {}
        """The leases to keep alive: thread ids by token."""
        self._database, self._is_concurrent = database, is_concurrent
        self._size, self._group, self._ttl, self._timeout = size, group, ttl, timeout
        self._changed = threading.Condition(threading.Lock())
        self._queue = JobQueue(group, is_concurrent=is_concurrent)
        self._arriving: dict[Any, list[Job]] = {}  # by loop; each is touched by its loop only
        self._threads: list[threading.Thread] = []
        self._busy = self._ended = 0
        self._renew_at = time.monotonic() + ttl / 3
        self._closed: Signal | None = None
        self._progress_at = self._stalled_until = -math.inf

    @property
    def stalled(self) -> bool:
        """Whether a job timed out lately, and no write has got through since."""
        return time.monotonic() < self._stalled_until

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self._wake_one()  # first, so that nothing is queued if no thread can be started
            for job in jobs:
                self._queue.add(job)

    def submit_soon(self, job: Job, done: Signal) -> None:
        """Submit it together with those of the loop's other ready tasks. It cannot be withdrawn.

        A worker that woke for the first would commit it alone, and vie with the loop for the GIL.
        """
        if not self._threads:
            self.submit(job)
        elif (jobs := self._arriving.get(done.loop)) is not None:
            jobs.append(job)
        else:
            self._arriving[done.loop] = [job]
            done.call_soon(self._submit_arrivals)

    def _submit_arrivals(self, loop: Any) -> None:
        jobs, now = self._arriving.pop(loop), time.monotonic()
        for job in jobs:
            job.queued_at = now  # A blocked loop is not a silent database.
        self.submit(*jobs)

    def _wake_one(self) -> None:
        if self._busy == len(self._threads) < self._size and not self._closed:
            thread = threading.Thread(target=self._work, name="enfold store", daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:
                if not self._threads:  # else those that run will get to it
                    raise
        self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Drop a job unless it has begun, and return whether it was dropped."""
        with self._changed:
            return self._queue.remove(job)

    async def aclose(self) -> None:
        """Close the connections and end the threads. Nobody waits for a job any more."""
        if not self._threads:
            return
        with self._changed:
            closed = self._closed = Signal()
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
            first, started = jobs[0], time.monotonic()
            self._commit(db, jobs)
            with self._changed:
                self._busy -= 1
                self._queue.finish(first)
                if any(isinstance(job.error, StoreTimeoutError) for job in jobs):
                    self._stalled_until = time.monotonic() + self._timeout
                elif self._is_concurrent:  # Jobs that are in step cannot be cut short.
                    is_slow = time.monotonic() - started > self._timeout / 10
                    group = self._queue.group // 2 if is_slow else self._queue.group + 4
                    self._queue.group = max(1, min(group, self._group))
            send(job.done for job in jobs if job.done)
            if failed := [job.error for job in jobs if job.error and not job.done]:
                logger.warning("Leases could not be renewed. %s", failed[0])
            del first, failed, jobs  # an idle thread must not keep entries in memory
        db.close()
        with self._changed:
            self._ended += 1
            if self._closed and self._ended == len(self._threads):
                send([self._closed])

    def _take(self) -> list[Job]:
        """Wait for jobs. None are left once the store is closed."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                if now >= self._renew_at:
                    self._renew_at = now + self._ttl / 3
                    if self.held:
                        self._queue.add_first(Job("write", self._renew, None))
                if jobs := self._queue.take(now):
                    self._busy += 1
                    if self._queue.next_at() < math.inf:
                        self._wake_one()
                    return jobs
                self._changed.wait(min(self._renew_at, self._queue.next_at()) - now)
            return []

    def _renew(self, db: Database) -> None:
        """Waiting for one row while holding others could deadlock, so such a row gets a job."""
        ttl = round(self._ttl * 1000)
        for token, thread in _tables.renew(db, list(self.held.copy().items()), ttl):
            work = partial(_tables.renew_one, token=token, thread=thread, ttl=ttl)
            self.submit(Job("write", work, None, [thread]))

    def _commit(self, db: Database, jobs: list[Job]) -> None:
        """Give each job its outcome. `jobs` is left as the list of those that now have one."""
        now = time.monotonic()
        for job in jobs:
            job.error = db.explain(TimeoutError()) if now >= job.gives_up_at else None
        if not (due := [job for job in jobs if job.error is None]):
            return
        again = self._transact(db, due)
        if again:
            waiting = set(again)
            jobs[:] = [job for job in jobs if job not in waiting]
            with self._changed:
                self._queue.put_back(again)
        if any(job.kind == "tidy" and job.committed for job in jobs):
            with contextlib.suppress(Exception):  # a failing database is reported by other jobs
                db.tidy()
        if erasures := [job for job in jobs if job.kind == "erase" and job.committed]:
            try:
                db.scrub()
            except Exception as error:
                for job in erasures:
                    job.error = db.explain(error)

    def _transact(self, db: Database, jobs: list[Job]) -> list[Job]:
        """Return the jobs that have to be run again."""
        writes = any(job.kind != "read" for job in jobs)
        earliest = min(map(self._deadline, jobs))
        try:
            busy = db.begin(writes, earliest, (name for job in jobs for name in job.names))
        except Exception as error:
            db.close()
            return self._fail(db, jobs, error, earliest)
        again, db.known = [], {}
        if busy:
            again = self._postpone([job for job in jobs if not busy.isdisjoint(job.names)])
            jobs = [job for job in jobs if busy.isdisjoint(job.names)]
        try:
            run = run_in_step if self._is_concurrent and jobs else run_in_turn
            left = run(db, jobs, time.monotonic() + _LONGEST_TRANSACTION)
            if left:
                again, unrun = again + left, set(left)
                jobs = [job for job in jobs if job not in unrun]
            db.commit()
        except Exception as error:
            return self._undo(db, jobs, error, earliest) + again
        if jobs:
            self._progress_at = time.monotonic()
            if writes:
                self._stalled_until = -math.inf
        for job in jobs:
            job.committed = job.error is None
        return again

    def _undo(self, db: Database, jobs: list[Job], error: Exception, earliest: float) -> list[Job]:
        is_in_doubt = db.is_in_doubt
        if db.gave_way(error):
            db.rollback()
            for job in jobs:
                job.company = max(1, len(jobs) // 8)
            return self._postpone(jobs)
        if isinstance(error, Undo):
            db.rollback()
        else:
            db.close()
        if len(jobs) < 2 or is_in_doubt:  # What may have been committed must not be run again.
            for job in jobs:
                job.error = error.refusal if isinstance(error, Undo) else db.explain(error)
            return []
        if isinstance(db.explain(error), StoreTimeoutError):
            return self._fail(db, jobs, error, earliest)
        # One job, such as an entry too large for the disk, must not fail the others.
        for job in jobs:
            job.company = len(jobs) // 2
        return jobs

    def _fail(self, db: Database, jobs: list[Job], error: Exception, earliest: float) -> list[Job]:
        """Fail the jobs. If the time of some ran out, spare and return those that have more."""
        timed_out = isinstance(db.explain(error), StoreTimeoutError)
        due, spared = max(earliest, time.monotonic()), []
        for job in jobs:
            if timed_out and len(jobs) > 1 and self._deadline(job) > due:
                spared.append(job)
            else:
                job.error = db.explain(error)
        return spared

    def _postpone(self, jobs: list[Job]) -> list[Job]:
        """They have met another transaction's lock, and wait for it without a connection."""
        now, jitter = time.monotonic(), random.uniform(0.5, 1.5)
        for job in jobs:
            job.gives_up_at = min(job.gives_up_at, job.latest, now + self._timeout)
            job.tries += 1
            job.queued_at, job.retry_at = now, now + min(0.001 * job.tries, 0.03) * jitter
        return jobs

    def _deadline(self, job: Job) -> float:
        return min(job.latest, max(job.queued_at, self._progress_at) + self._timeout)
