"""Running a batch's items on Dask workers.

Inputs and items are traded with each worker a few times a second, rather than sent as tasks of
many inputs each. So a slow run holds back no other, and a lost worker costs only what it held.
The client alone knows which worker holds which input, so that each gives exactly one item.
"""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import cloudpickle  # type: ignore[import-untyped,unused-ignore]
from msgspec import Struct, structs

from .._api.run import CALLER, current_run
from .._api.scope import SCOPED
from .._launch.runner import inherited_from
from .._support.asyncio_backend import native_task
from .._support.concurrency import reraise, run_to_end, task_group
from . import _worker
from ._dask import connect
from ._items import BatchError, BatchInput, BatchItem, Finish, WorkerLostError, failed

PATIENCE = 60.0  # seconds that a batch waits while it has no worker
_LOSSES = 3  # an input that this many workers died with may be what kills them
_MOST_AHEAD = 5000  # inputs that wait on one worker


class _Input(Struct):
    index: int
    given: BatchInput
    data: bytes
    losses: int = 0


class _Lane:
    """One worker, and the inputs that it holds."""

    def __init__(self, address: str, concurrency: int) -> None:
        self.address = address
        self.concurrency = concurrency
        self.held: dict[int, _Input] = {}
        self.pace = 0.0  # items for each exchange, lately
        self.scope = anyio.CancelScope()

    @property
    def capacity(self) -> int:
        """Enough that the worker does not run dry between exchanges."""
        return self.concurrency + min(int(3 * self.pace), _MOST_AHEAD)


class ClusterExecutor:
    def __init__(
        self,
        setup: _worker.WorkerSetup,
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
        self._name = os.urandom(8).hex()
        self._waiting: deque[_Input] = deque()
        self._lanes: dict[str, _Lane] = {}
        self._vacant: list[int] = []  # the concurrency of each part that has no worker
        self._false_starts = 0  # workers lost in a row before they took any input
        self.capacity = concurrency

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        backend = "trio" if native_task() is None else "asyncio"
        around = (*SCOPED.get(), *inherited_from(current_run()))
        setup = structs.replace(self._setup, scoped=around, caller=CALLER.get(), backend=backend)
        _pickled(setup)  # fail before any process starts
        async with connect(self._scheduler, self._workers) as self._dask:
            parts = self._parts = await self._count_workers()
            self._pickled_setup = _pickled(structs.replace(setup, parts=parts))
            self._vacant = [len(range(n, self._concurrency, parts)) for n in range(parts)]
            self._tick = max(0.1, 0.01 * parts)  # all exchanges pass through one scheduler
            try:
                async with task_group() as self._tasks:
                    self._tasks.start_soon(self._follow_workers)
                    yield
                    self._tasks.cancel_scope.cancel()
            except ExceptionGroup as errors:
                reraise(errors.exceptions[0])  # workers that fail together fail alike
            finally:
                await run_to_end(self._close)  # no run may outlive the block

    def start(self, index: int, given: BatchInput) -> None:
        key = given.key
        if key is None and given.thread_id is not None:
            key = f"{self._name}:{index}"  # so that a second worker resumes the turn
        try:
            data = cloudpickle.dumps(structs.replace(given, key=key, tag=None))
        except Exception as error:
            problem = f"This input, or its context or state, cannot be pickled: {error}"
            self._finish(failed(index, given, BatchError(problem)))
        else:
            self._waiting.append(_Input(index, given, data))

    async def _count_workers(self) -> int:
        wanted = self._workers or 1
        deadline = anyio.current_time() + PATIENCE
        while (count := len(await self._dask.workers())) < wanted:
            if anyio.current_time() > deadline:
                raise BatchError(
                    f"After {PATIENCE:g} seconds the Dask cluster has {count} worker(s), and the "
                    f"batch needs {wanted}. Start more with `dask worker`."
                )
            await anyio.sleep(0.2)
        return self._workers or min(count, self._concurrency)

    async def _follow_workers(self) -> None:
        """Drop the workers that the scheduler has lost, and give their parts to new ones."""
        deadline = anyio.current_time() + PATIENCE
        while True:
            alive = await self._dask.workers()
            for address in self._lanes.keys() - alive:
                self._lanes[address].scope.cancel()
            for address in alive:
                if self._vacant and address not in self._lanes:
                    lane = self._lanes[address] = _Lane(address, self._vacant.pop())
                    self._tasks.start_soon(self._serve, lane)
            if self._lanes:
                deadline = anyio.current_time() + PATIENCE
            elif anyio.current_time() > deadline:
                raise BatchError(f"The Dask cluster has had no worker for {PATIENCE:g} seconds.")
            await anyio.sleep(0.5)

    async def _serve(self, lane: _Lane) -> None:
        stage: _worker.Stage = "opening"
        with lane.scope, suppress(OSError):  # either way, the worker is lost
            own = self._scheduler is None
            try:
                await self._dask.call(
                    lane.address,
                    _worker.begin,
                    self._name,
                    self._pickled_setup,
                    lane.concurrency,
                    own,
                )
            except ImportError as error:
                raise BatchError(
                    f"The worker {lane.address} lacks {error.name}. Install enfold[dask] there."
                ) from error
            while stage != "closed":
                await anyio.sleep(self._tick)
                stage = await self._exchange(lane, self._take(lane) if stage == "open" else [])
                if stage == "open":
                    self._false_starts = 0
        self._false_starts += stage == "opening"
        if self._false_starts >= _LOSSES * self._parts:
            raise BatchError("Workers keep dying while they open the agent. See their logs.")
        self._lose(lane)

    def _lose(self, lane: _Lane) -> None:
        del self._lanes[lane.address]
        self._vacant.append(lane.concurrency)
        for lost in reversed(lane.held.values()):
            lost.losses += 1
            if lost.losses < _LOSSES:
                self._waiting.appendleft(lost)
            else:
                problem = (
                    f"{_LOSSES} workers died while they held this input. If it, or one beside it, "
                    "crashes them or fills their memory, a concurrency of 1 shows which."
                )
                self._finish(failed(lost.index, lost.given, WorkerLostError(problem)))

    def _take(self, lane: _Lane) -> list[tuple[int, bytes]]:
        taken = []
        while self._waiting and len(lane.held) < lane.capacity:
            one = self._waiting.popleft()
            lane.held[one.index] = one
            taken.append((one.index, one.data))
        return taken

    async def _exchange(
        self, lane: _Lane, inputs: list[tuple[int, bytes]], *, stop: bool = False
    ) -> _worker.Stage:
        report: _worker.Report = await self._dask.call(
            lane.address, _worker.exchange, self._name, inputs, stop
        )
        stage, items, failure = report
        lane.pace = (lane.pace + len(items)) / 2
        wanted = sum(other.capacity for other in self._lanes.values())
        self.capacity = max(self._concurrency, wanted)
        for index, data in items:
            self._finish(_unpacked(lane.held.pop(index), data))
        if failure is not None:
            error = pickle.loads(failure)
            raise BatchError(
                f"The agent failed on the worker {lane.address}. {type(error).__name__}: {error}"
            ) from error
        return stage

    async def _close(self) -> None:
        """Have each worker cancel its runs, and collect the items that it has finished."""

        async def close(lane: _Lane) -> None:
            with suppress(Exception):  # a worker out of reach gives up its share by itself
                while await self._exchange(lane, [], stop=True) != "closed":  # noqa: ASYNC110
                    await anyio.sleep(0.05)

        with anyio.move_on_after(_worker.LEASE):
            async with task_group() as tasks:
                for lane in self._lanes.values():
                    tasks.start_soon(close, lane)


def _pickled(setup: _worker.WorkerSetup) -> bytes:
    try:
        return bytes(cloudpickle.dumps(setup))
    except Exception as error:
        raise BatchError(
            f"The agent cannot be pickled for the workers: {error}. Pass build=, a function that "
            "makes the agent, and each worker calls that."
        ) from error


def _unpacked(one: _Input, data: bytes) -> BatchItem[Any]:
    given = one.given
    try:
        result, error, usage, cost = pickle.loads(data)
    except Exception as problem:
        return failed(one.index, given, BatchError(f"The item cannot be unpickled: {problem}"))
    return BatchItem(one.index, given.input, result, error, usage, cost, given.thread_id, given.tag)
