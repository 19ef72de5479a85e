"""Running the rows that have no result yet, and writing each result as it comes."""

from __future__ import annotations

import hashlib
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from msgspec import Struct

from enfold import Agent, task_group
from enfold.batch import Batch, BatchInput, BatchOptions

from ._cap import SpendingCap
from ._output import Output
from ._pending import PendingRows
from ._progress import Progress
from ._results import Result, Totals
from ._rows import Row

_UNWRITTEN = 1024  # the most results that wait for the disk


class RowRunner(Struct):
    """`threads` says whether rows without a thread id get one. `stopped` is the cap's reason."""

    pending: PendingRows
    output: Output
    totals: Totals
    progress: Progress
    cap: SpendingCap | None
    context: Any
    threads: bool
    stopped: str | None = None
    signal: int | None = None
    _in_flight: int = 0
    _recorded: anyio.Event | None = None

    async def run(self, agent: Agent[Any], options: BatchOptions) -> None:
        send, receive = anyio.create_memory_object_stream[bytes](_UNWRITTEN)
        failure = None
        async with task_group() as writer:
            writer.start_soon(self._write, receive)
            with send:
                try:
                    async with agent.batch(self._inputs(), **options) as items, task_group() as ui:
                        ui.start_soon(self._watch, items)
                        async for item in items:
                            line = self._record(Result.of(item))
                            try:
                                send.send_nowait(line)
                            except anyio.WouldBlock:
                                await send.send(line)
                        ui.cancel_scope.cancel()
                except Exception as error:
                    # Raise it later. Here it would cancel the writer, and lose results that were
                    # paid for.
                    failure = error
        if failure is not None:
            raise failure

    async def _inputs(self) -> AsyncIterator[BatchInput]:
        while page := await anyio.to_thread.run_sync(self.pending.next_page):
            for row in page:
                if self.cap is not None and not await self._affordable(self.cap):
                    return
                self._in_flight += 1
                yield self._input(row)

    async def _affordable(self, cap: SpendingCap) -> bool:
        while not (reason := cap.reached()) and not cap.has_room(self._in_flight):
            self._recorded = anyio.Event()
            await self._recorded.wait()
        self.stopped = reason
        return reason is None

    def _input(self, row: Row) -> BatchInput:
        context = self.context if row.context is None else row.context
        if row.thread_id is None and not self.threads:
            return BatchInput(row.input, context=context, tag=row.id)
        name = str(row.id)
        if len(name) > 64 or not name.isprintable():
            name = hashlib.sha256(name.encode()).hexdigest()
        key = f"batch-{self.output.job_name}-{name}"
        return BatchInput(row.input, row.thread_id or key, context, key=key, tag=row.id)

    def _record(self, result: Result) -> bytes:
        line = result.encode()
        self.totals.add(result)
        self._in_flight -= 1
        if self.cap is not None:
            self.cap.note(result)
        if self._recorded is not None:
            self._recorded.set()
        return line

    async def _write(self, receive: MemoryObjectReceiveStream[bytes]) -> None:
        """Write all that has come in since the last write."""
        # Use a separate limiter, so that sync tools which fill the thread pool cannot delay writes.
        limiter = anyio.CapacityLimiter(1)
        with receive:
            async for first in receive:
                waiting = receive.statistics().current_buffer_used
                lines = b"".join([first, *(receive.receive_nowait() for _ in range(waiting))])
                await anyio.to_thread.run_sync(self.output.write, lines, limiter=limiter)

    async def _watch(self, items: Batch[Any]) -> None:
        while self.signal is None:
            self.progress.show()
            await anyio.sleep(0.1)
        items.cancel()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM ends the job in good order, and a second ends it at once."""

        def note(number: int, frame: object) -> None:
            self.signal = number
            for one in before:
                signal.signal(one, signal.SIG_DFL)

        main = threading.current_thread() is threading.main_thread()
        before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if main}
        for number in before:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
