"""Running a batch's items on Dask, as tasks of a few rows each.

Dask places the tasks, and runs again those of a lost worker. So a row's item may arrive twice, and
only the first is used.
"""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from itertools import count
from math import ceil
from typing import Any

import anyio
from distributed import KilledWorker
from msgspec import Struct, structs

from .._api.run import CALLER, current_run
from .._api.scope import SCOPED
from .._launch.runner import inherited_from
from .._support.asyncio_backend import native_task
from .._support.concurrency import reraise, run_to_end, task_group
from ._dask import connect
from ._items import BatchError, BatchInput, BatchItem, Finish, WorkerLostError, failed
from ._pickling import Codec
from ._share import Rows, WorkerSetup
from ._team import Team

PATIENCE = 60.0  # A batch waits this many seconds while it has rows and no worker.
_TICK = 0.02
_CHUNK_SECONDS = 0.4  # Dask's own cost of a few milliseconds for each task is then small.
_CHUNK_ROWS, _CHUNK_BYTES = 1000, 2**20
_MOST_AHEAD = 5000  # At most this many rows wait in tasks, for each worker.
_STILL_HERE = 2.0


class _Row(Struct):
    index: int
    given: BatchInput
    data: bytes
    is_suspect: bool = False  # Workers have died with its chunk, so it now runs in a task alone.


class ClusterExecutor:
    def __init__(
        self,
        setup: WorkerSetup,
        finish: Finish,
        concurrency: int,
        workers: int | None,
        scheduler: Any,
    ) -> None:
        self._setup = setup
        self._finish = finish
        self._concurrency = concurrency
        self._workers = workers and min(workers, concurrency)
        self._scheduler = scheduler
        self._name = f"enfold-{os.urandom(8).hex()}"
        self._numbers = count()
        self._unanswered: dict[int, _Row] = {}
        self._waiting: deque[_Row] = deque()
        self._suspects: deque[_Row] = deque()
        self._tasks: dict[Future[Rows], list[_Row]] = {}
        self._finished = 0
        self._progress: deque[tuple[float, int]] = deque(maxlen=100)  # times and counts
        self._chunk_size = 1
        self.capacity = concurrency

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        backend = "trio" if native_task() is None else "asyncio"
        around = (*SCOPED.get(), *inherited_from(current_run()))
        setup = structs.replace(self._setup, scoped=around, caller=CALLER.get(), backend=backend)
        pickled, self._codec = _pickled(setup)  # This fails before any process starts.
        async with connect(self._scheduler, self._workers) as self._dask:
            self._team = Team(
                self._dask,
                self._name,
                pickled,
                self._codec,
                self._concurrency,
                self._workers or self._concurrency,
                own_processes=self._scheduler is None,
                deliver=self._deliver_early,
            )
            try:
                async with task_group() as tasks:
                    await tasks.start(self._team.follow)
                    tasks.start_soon(self._dispatch)
                    yield
                    tasks.cancel_scope.cancel()
            except ExceptionGroup as errors:
                reraise(errors.exceptions[0])  # Workers that fail together fail alike.
            finally:
                for task in self._tasks:
                    if not task.cancel() and task.exception() is None:
                        self._deliver(task.result())
                await run_to_end(self._team.close)  # No run may outlive the block.

    def start(self, index: int, given: BatchInput) -> None:
        key = given.key
        if key is None and given.thread_id is not None:
            key = f"{self._name}:{index}"  # With a key, a second worker resumes the turn.
        try:
            data = self._codec.dumps(structs.replace(given, key=key, tag=None))
        except Exception as error:
            problem = f"This input, or its context or state, cannot be pickled: {error}"
            self._finish(failed(index, given, BatchError(problem)))
        else:
            row = self._unanswered[index] = _Row(index, given, data)
            self._waiting.append(row)

    async def _dispatch(self) -> None:
        last_task = last_worker = anyio.current_time()
        while True:
            for task in [task for task in self._tasks if task.done()]:
                self._settle(task, self._tasks.pop(task))
            self._pace(now := anyio.current_time())
            self._submit_waiting()
            if self._suspects and not any(rows[0].is_suspect for rows in self._tasks.values()):
                self._submit([self._suspects.popleft()])
            if self._tasks:
                last_task = now
            elif now - last_task > _STILL_HERE:
                # While the inputs or the consumer are slow, a scheduler must not think it is idle.
                self._dask.submit((f"wait-{self._name}", next(self._numbers)), None, int)
                last_task = now
            if self._team.size or not self._tasks:
                last_worker = now
            elif now - last_worker > PATIENCE:
                raise BatchError(
                    f"The Dask cluster has had no worker for {PATIENCE:g} seconds. Start some "
                    "with `dask worker`."
                )
            await anyio.sleep(_TICK)

    def _pace(self, now: float) -> None:
        """Size the chunks, and the backlog of tasks, by the rate of the last few seconds."""
        self._progress.append((now, self._finished))
        then, before = self._progress[0]
        rate, workers = (self._finished - before) / max(now - then, 0.5), self._team.size or 1
        # Before there is a rate, a chunk is half of a worker's concurrency.
        size = max(rate * _CHUNK_SECONDS, self._concurrency / 2) / workers
        self._chunk_size = min(ceil(size), _CHUNK_ROWS)
        # An adaptive cluster grows only if its tasks would take over five seconds.
        ahead = int(rate * (2 if self._scheduler is None else 10))
        self.capacity = self._concurrency + min(ahead, 4 * self._finished, _MOST_AHEAD * workers)

    def _submit_waiting(self) -> None:
        """Wait for whole chunks while the workers have enough to do. Else spread what there is."""
        size, workers = self._chunk_size, self._team.size or 1
        in_tasks = len(self._unanswered) - len(self._waiting) - len(self._suspects)
        is_urgent = in_tasks < self._concurrency + size * workers
        if not self._tasks:
            size = min(size, ceil(len(self._waiting) / workers))
        while self._waiting and (is_urgent or len(self._waiting) >= size):
            rows, used = list[_Row](), 0
            while self._waiting and len(rows) < size and used < _CHUNK_BYTES:
                rows.append(self._waiting.popleft())
                used += len(rows[-1].data)
            self._submit(rows)

    def _submit(self, rows: list[_Row]) -> None:
        key, given = (self._name, next(self._numbers)), [(row.index, row.data) for row in rows]
        # Dask would search a list for other tasks, and it passes bytes on as they are.
        task = self._dask.submit(
            key, self._team.preferred, _task(), self._name, pickle.dumps(given)
        )
        self._tasks[task] = rows

    def _settle(self, task: Future[Rows], rows: list[_Row]) -> None:
        was_killed = False
        try:
            self._deliver(task.result())
        except KilledWorker:
            was_killed = True
        except Exception as error:
            raise BatchError(f"A Dask task failed. {type(error).__name__}: {error}") from error
        self._team.answered.difference_update(row.index for row in rows)
        for row in (row for row in rows if row.index in self._unanswered):
            if was_killed and row.is_suspect:
                del self._unanswered[row.index]
                problem = (
                    "Workers kept dying while they ran this input. It, or one beside it, may "
                    "crash them or fill their memory."
                )
                self._finish(failed(row.index, row.given, WorkerLostError(problem)))
            else:
                row.is_suspect |= was_killed
                (self._suspects if row.is_suspect else self._waiting).append(row)

    def _deliver_early(self, items: Rows) -> None:
        self._team.answered.update(index for index, _ in items if index in self._unanswered)
        self._deliver(items)

    def _deliver(self, items: Rows) -> None:
        for index, data in items:
            if (row := self._unanswered.pop(index, None)) is not None:
                self._finished += 1
                self._finish(self._unpacked(row, data))

    def _unpacked(self, row: _Row, data: bytes) -> BatchItem[Any]:
        index, given = row.index, row.given
        try:
            result, error, usage, cost = self._codec.loads(data)
        except Exception as problem:
            return failed(index, given, BatchError(f"The item cannot be unpickled: {problem}"))
        return BatchItem(index, given.input, result, error, usage, cost, given.thread_id, given.tag)


def _task() -> Callable[[str, bytes], Rows]:
    """A nested function is pickled whole, so the scheduler can read it without having enfold."""

    def run_rows(name, rows):  # type: ignore[no-untyped-def]
        from ._worker import run_chunk

        return run_chunk(name, rows)

    return run_rows


def _pickled(setup: WorkerSetup) -> tuple[bytes, Codec]:
    try:
        return Codec.dump_setup(setup)
    except Exception as error:
        raise BatchError(
            f"The agent cannot be pickled for the workers: {error}. Pass build=, a function that "
            "makes the agent, and each worker calls that."
        ) from error
