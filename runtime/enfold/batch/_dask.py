"""Talking to Dask from either event loop. Its client runs asyncio on a thread of its own."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import anyio
import distributed

from .._support.concurrency import run_to_end
from ._items import BatchError


class Dask:
    """What a batch asks of a cluster."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._threads = anyio.CapacityLimiter(math.inf)  # one for each call under way

    async def workers(self) -> list[str]:
        try:
            return sorted(await self._wait(self._client.nthreads(asynchronous=True)))
        except Exception as error:
            raise BatchError(f"The Dask scheduler does not answer: {error}") from error

    async def call(self, worker: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on one worker. If that is gone, this raises `OSError` or hangs."""
        call = self._client.run(function, *args, workers=[worker], asynchronous=True)
        return (await self._wait(call))[worker]

    def submit(
        self,
        key: tuple[str, int],
        workers: list[str] | None,
        function: Callable[..., Any],
        *args: Any,
    ) -> Future[Any]:
        """Make a task, by preference for these workers. Cancelling the future withdraws it."""

        async def result() -> Any:
            place = {"workers": workers, "allow_other_workers": True} if workers else {}
            # Earlier tasks go first, so that items come roughly in order.
            task = self._client.submit(function, *args, key=key, priority=-key[1], **place)
            gathering = asyncio.ensure_future(self._client.gather(task, asynchronous=True))
            gathering.add_done_callback(lambda done: done.cancelled() or done.exception())
            try:
                # The shield protects the client's other users: Dask joins gathers into one request.
                return await asyncio.shield(gathering)
            finally:
                task.release()

        return self._start(result())

    def _start(self, call: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(call, self._client.loop.asyncio_loop)

    async def _wait(self, call: Coroutine[Any, Any, Any]) -> Any:
        future = self._start(call)
        try:
            return await anyio.to_thread.run_sync(
                future.result, abandon_on_cancel=True, limiter=self._threads
            )
        finally:
            future.cancel()  # which frees the waiting thread at once


@asynccontextmanager
async def connect(scheduler: Any, workers: int | None) -> AsyncIterator[Dask]:
    """Use the caller's client, connect to an address, or start a cluster on this machine."""
    stack = ExitStack()
    try:
        # Opening must end before closing starts, and closing must end: else processes stay behind.
        yield Dask(await run_to_end(anyio.to_thread.run_sync, _open, stack, scheduler, workers))
    finally:
        await run_to_end(anyio.to_thread.run_sync, stack.close)


def _open(stack: ExitStack, scheduler: Any, workers: int | None) -> Any:
    dask: Any = distributed  # it is only partly annotated
    if isinstance(scheduler, dask.Client):
        if scheduler.asynchronous:
            raise BatchError("Pass a Dask client made without asynchronous=True, or its address.")
        return scheduler
    if scheduler is None:
        cluster = dask.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # A chunk is split after its second lost worker, in case one of its rows is the cause.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "allowed_failures": 1},
            silence_logs=logging.CRITICAL,
        )
        scheduler = stack.enter_context(cluster)
    # Made in two steps, so that one that fails to connect is closed too. Left to the garbage
    # collector, it would hold up the interpreter's exit for a minute.
    client = dask.Client.__new__(dask.Client)
    stack.callback(client.close)
    try:
        client.__init__(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BatchError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. Give the address that "
            "`dask scheduler` prints, as in tcp://HOST:8786."
        ) from error
    return client
