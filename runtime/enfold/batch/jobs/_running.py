"""Running the rows of a job that have no result, and writing each result as it comes."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Unpack

import anyio

from ..._api.requests import OutputT
from ..._support.concurrency import run_to_end, task_group
from ..._support.notifier import Notifier
from ...errors import StoreError
from .._batch import Batch
from .._items import BatchItem
from .._options import EngineOptions
from .._provider_batches import batch_model_of
from ._job import Job

_UNWRITTEN = 4096  # No row starts while more results than this wait for the disk.
_GATHER = 0.03  # seconds between writes, since each costs a trip to a thread


class JobBatch(Batch[OutputT]):
    """A result is kept once its run has finished, whether or not anyone takes its item."""

    def __init__(self, job: Job, **options: Unpack[EngineOptions]) -> None:
        super().__init__(job.agent, self._pending(), **options)
        self.job = job
        # A stream cannot be sorted afterwards, so there a line waits for those before it.
        in_order = options.get("ordered") and job.stream is not None
        self._waiting: dict[int, tuple[int, bytes]] | None = {} if in_order else None
        self._due = 0
        self._added, self._written = Notifier(), Notifier()
        self._write_failed = False

    async def _pending(self) -> AsyncIterator[Any]:
        log = self.job.log
        with closing(self.job.pending()) as pages:
            while rows := await self._in_thread(next, pages, None):
                for row in rows:
                    while len(log.unwritten) > _UNWRITTEN:
                        await self._written.wait()
                    yield row

    async def _in_thread(self, function: Any, *args: Any) -> Any:
        """Protects the job's files: none is closed while a thread still reads or writes it."""
        # With a limiter of its own, sync tools that fill the thread pool cannot delay it.
        limiter = anyio.CapacityLimiter(1)
        return await run_to_end(lambda: anyio.to_thread.run_sync(function, *args, limiter=limiter))

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        log = self.job.log
        if self._cap is not None:
            self._cap.cost, self._cap.tokens = self.job.totals.cost, self.job.totals.tokens
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._write, name="enfold batch results")
                async with super()._running():
                    yield
                tasks.cancel_scope.cancel()
        finally:
            for _, (position, line) in sorted((self._waiting or {}).items()):
                log.add(position, line)
            if not self._write_failed:  # Or else more lines would follow a torn one.
                await self._flush()
        await self._forget_replies()

    async def _forget_replies(self) -> None:
        """Once every row has a result, a `BatchModel` must ask anew for one that is run again."""
        job, model = self.job, batch_model_of(self.job.agent)
        if model is not None and job.output is not None and job.totals.rows == job.rows.count:
            await self._in_thread(lambda: job.log.write(b"", sync=True))
            with suppress(StoreError):  # Another job is using the record, and may need them.
                await model.forget()

    async def _write(self) -> None:
        while True:
            while not self.job.log.unwritten:
                await self._added.wait()
            await self._flush()
            self._written.notify()
            await anyio.sleep(_GATHER)

    async def _flush(self) -> None:
        try:
            await self._in_thread(self.job.log.write, self.job.log.take())
        except Exception:
            self._write_failed = True
            raise

    def _finish(self, item: BatchItem[OutputT]) -> None:
        log, recorded = self.job.log, self.job.record(item)
        if self._waiting is None:
            log.add(*recorded)
        else:
            self._waiting[item.index] = recorded
            while self._due in self._waiting:
                log.add(*self._waiting.pop(self._due))
                self._due += 1
        self._added.notify()
        super()._finish(item)
