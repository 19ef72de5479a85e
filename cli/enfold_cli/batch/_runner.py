"""Running a job under a progress bar, until it ends or a signal comes."""

from __future__ import annotations

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from msgspec import Struct

from enfold import task_group
from enfold.batch import Batch
from enfold.batch.jobs import EngineOptions, Job, JobBatch

from ._progress import Progress


@contextmanager
def imports_frozen() -> Iterator[None]:
    """Spare the garbage collector all that exists now, such as pyarrow and the price list.

    Walking through those again and again takes a tenth of the time of a job with quick rows.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Runner(Struct):
    job: Job
    progress: Progress
    signal: int | None = None

    async def run(self, options: EngineOptions) -> None:
        async with JobBatch[Any](self.job, **options) as items, task_group() as tasks:
            tasks.start_soon(self._watch, items)
            async for _ in items:
                pass
            tasks.cancel_scope.cancel()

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
