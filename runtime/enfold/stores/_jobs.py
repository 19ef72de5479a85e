"""Work for a database: how it waits, and how the jobs of one transaction are run.

A job that writes to a thread has the thread's id among its `names`, and no two transactions have
the same name at once. Its work may be a generator that yields each cursor before it reads it. On
PostgreSQL such jobs advance in step, so one exchange with the server serves them all.
"""

from __future__ import annotations

import contextlib
import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import GeneratorType
from typing import Any, Literal

from ..errors import StoreError
from ._database import Cursor, Database, Steps
from ._signals import Signal

Kind = Literal["read", "write", "erase", "tidy"]

# Seconds for which jobs gather behind a group that is under way, before another connection takes
# them. Larger groups cost less, but one slow transaction must not hold up everybody.
_GATHER = 0.02


class Job:
    """Work for one transaction. It runs again if that transaction was undone."""

    __slots__ = (
        "committed", "company", "done", "error", "gives_up_at", "kind", "latest", "names",
        "queued_at", "result", "retry_at", "tries", "work",
    )  # fmt: skip

    def __init__(
        self,
        kind: Kind,
        work: Callable[[Database], Any],
        done: Signal | None,
        names: Sequence[bytes] = (),
    ) -> None:
        self.kind, self.work, self.done, self.names = kind, work, done, names
        self.queued_at = self.retry_at = time.monotonic()
        self.latest = math.inf  # a deadline that no progress of other jobs puts off
        self.gives_up_at = math.inf  # if it has met a lock, when it stops trying
        self.company = math.inf  # the most jobs that its transaction may have
        self.tries = 0
        self.committed = False
        self.result: Any = None
        self.error: StoreError | None = None

    def __lt__(self, other: Job) -> bool:
        return self.retry_at < other.retry_at


class JobQueue:
    """It needs no bound of its own: each job in it has a task that waits for it."""

    def __init__(self, group: int, *, is_concurrent: bool) -> None:
        self.group = group
        self._is_concurrent = is_concurrent
        self._grouped: deque[Job] = deque()
        self._single: deque[Job] = deque()
        self._later: list[Job] = []  # a heap
        self._groups, self._gathers_until = 0, -math.inf

    def _line_for(self, job: Job) -> deque[Job]:
        """Where transactions run side by side, only the short writes to threads share one."""
        is_single = self._is_concurrent and not (job.names and job.kind == "write")
        return self._single if is_single else self._grouped

    def add(self, job: Job) -> None:
        self._line_for(job).append(job)

    def add_first(self, job: Job) -> None:
        """It must not hold up the jobs behind it past their time."""
        for line in self._grouped, self._single:
            job.queued_at = min(job.queued_at, line[0].queued_at if line else math.inf)
        self._line_for(job).appendleft(job)

    def put_back(self, jobs: Sequence[Job]) -> None:
        now = time.monotonic()
        for job in reversed(jobs):
            if job.retry_at > now:
                heapq.heappush(self._later, job)
            else:
                self._line_for(job).appendleft(job)

    def remove(self, job: Job) -> bool:
        for line in self._line_for(job), self._later:
            with contextlib.suppress(ValueError):
                line.remove(job)
                heapq.heapify(self._later)
                return True
        return False

    def next_at(self) -> float:
        """When `take` will give something."""
        if self._single or len(self._grouped) >= self.group or (self._grouped and not self._groups):
            return -math.inf
        gathered = self._gathers_until if self._grouped else math.inf
        return min(gathered, self._later[0].retry_at if self._later else math.inf)

    def take(self, now: float) -> list[Job]:
        """Jobs for one transaction, if any are due. Pass the first of them to `finish` later."""
        while self._later and self._later[0].retry_at <= now:
            job = heapq.heappop(self._later)
            self._line_for(job).appendleft(job)
        line, single = self._grouped, self._single
        is_due = line and (
            not self._groups or len(line) >= self.group or now >= self._gathers_until
        )
        if single and not (is_due and line[0].queued_at < single[0].queued_at):
            return [single.popleft()]
        if not is_due:
            return []
        self._groups, self._gathers_until = self._groups + 1, now + _GATHER
        jobs: list[Job] = []
        most: float = self.group
        while line and len(jobs) < (most := min(most, line[0].company)):
            jobs.append(line.popleft())
        return jobs

    def finish(self, first: Job) -> None:
        self._groups -= self._line_for(first) is self._grouped


def run_in_turn(db: Database, jobs: list[Job], until: float) -> list[Job]:
    """Run each job to its end. Return those that were not begun by `until`."""
    for index, job in enumerate(jobs):
        if index and time.monotonic() > until:
            return jobs[index:]
        try:
            result = job.work(db)
            job.result = _to_the_end(result) if isinstance(result, GeneratorType) else result
        except StoreError as refusal:
            job.error = refusal
    return []


def _to_the_end(steps: Steps[Any]) -> Any:
    try:
        cursor = next(steps)
        while True:
            cursor = steps.send(cursor)
    except StopIteration as end:
        return end.value


def run_in_step(db: Database, jobs: list[Job], until: float) -> list[Job]:
    """The same, with all jobs advancing together, save that those with one name take turns."""
    first = jobs[0]
    while jobs:
        running: list[tuple[Job, Steps[Any], Cursor]] = []
        behind, taken = [], set[bytes]()
        for job in jobs:
            if taken.isdisjoint(job.names) and (job is first or time.monotonic() <= until):
                _advance(db, job, None, None, running)
            else:
                behind.append(job)
            taken.update(job.names)
        while running:
            db.flush()
            waiting, running = running, []
            for job, steps, cursor in waiting:
                _advance(db, job, steps, cursor, running)
        if any(len(job.names) > 1 for job in jobs):
            db.flush()  # Its lane does not keep such a job in order with those of its other names.
        if time.monotonic() > until:
            return behind
        jobs = behind
    return []


def _advance(
    db: Database,
    job: Job,
    steps: Steps[Any] | None,
    cursor: Any,
    running: list[tuple[Job, Steps[Any], Cursor]],
) -> None:
    db.lane = job.names[0] if job.names else None
    try:
        if steps is None and not isinstance(steps := job.work(db), GeneratorType):
            job.result = steps
        else:
            running.append((job, steps, steps.send(cursor)))
    except StopIteration as end:
        job.result = end.value
    except StoreError as refusal:
        job.error = refusal
