"""A Dask worker's side of a batch: an ordinary batch, on an event loop and a thread of its own.

Dask's own loop only calls `exchange`, so a run that hogs the CPU cannot stop its heartbeat.
"""

from __future__ import annotations

import pickle
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import anyio
import cloudpickle  # type: ignore[import-untyped,unused-ignore]
from msgspec import Struct, structs

from .._api.middleware import Middleware
from .._api.model import BoundModel
from .._api.run import CALLER
from .._api.scope import middleware_scope
from .._launch.runner import Runnable
from .._support.concurrency import task_group
from ..models import Model
from ._batch import Batch
from ._items import BatchError, BatchInput, BatchItem, Price, failed

LEASE = 30.0  # seconds without word from the client, after which a worker gives up its share
_POLL = 0.02

Stage = Literal["opening", "open", "closed"]
Report = tuple[Stage, list[tuple[int, bytes]], bytes | None]


class WorkerSetup(Struct, frozen=True):
    """What every worker needs. `parts` is the number of workers that share the limits."""

    agent: Runnable | Callable[[], Runnable]
    timeout: float | None
    price: Price | None
    scoped: tuple[Middleware, ...] = ()
    caller: str | None = None
    backend: str = "asyncio"
    parts: int = 1


_shares: dict[str, _Share] = {}


def begin(name: str, setup: bytes, concurrency: int, own_process: bool) -> None:
    if own_process and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the client, which ends us
    if (earlier := _shares.get(name)) is not None:
        earlier.stopping = True  # the client took it for lost, and has its inputs again
    share = _shares[name] = _Share(name, setup, concurrency)
    threading.Thread(target=share.run, name="enfold batch", daemon=True).start()


def exchange(name: str, inputs: list[tuple[int, bytes]], stop: bool) -> Report:
    """Take more inputs, and return the stage, the items finished and the share's own failure."""
    if (share := _shares.get(name)) is None:
        return "closed", [], None
    share.heard = time.monotonic()
    share.stopping |= stop
    share.inbox.extend(inputs)
    stage = share.stage  # read first: once it is "closed", the outbox is complete
    items = [share.outbox.popleft() for _ in range(len(share.outbox))]
    if stage == "closed":
        del _shares[name]
    return stage, items, share.failure


class _Share:
    """The client bounds both boxes, since it sends inputs only as it gets items back."""

    def __init__(self, name: str, setup: bytes, concurrency: int) -> None:
        self.name, self.setup, self.concurrency = name, setup, concurrency
        self.inbox: deque[tuple[int, bytes]] = deque()
        self.outbox: deque[tuple[int, bytes]] = deque()
        self.stage: Stage = "opening"
        self.failure: bytes | None = None
        self.stopping = False
        self.heard = time.monotonic()

    @property
    def orphaned(self) -> bool:
        return time.monotonic() - self.heard > LEASE

    def run(self) -> None:
        try:
            setup = pickle.loads(self.setup)
            agent = setup.agent() if callable(setup.agent) else setup.agent
            anyio.run(self._serve, setup, agent, backend=setup.backend)
        except BaseException as error:  # the top of a thread: the client raises it
            self.failure = cloudpickle.dumps(_portable(error))
        finally:
            self.stage = "closed"
            if self.orphaned and _shares.get(self.name) is self:
                del _shares[self.name]

    async def _serve(self, setup: WorkerSetup, agent: Runnable) -> None:
        CALLER.set(setup.caller)
        divide = _Divider(setup.parts)
        agent = agent.replace(
            model=divide.model(agent.model), middleware=divide.all(agent.middleware)
        )
        batch: Batch[Any] = Batch(
            agent,
            self._inputs(),
            concurrency=self.concurrency,
            timeout=setup.timeout,
            price=setup.price,
        )
        with middleware_scope(*divide.all(setup.scoped)):
            async with batch, task_group() as tasks:
                self.stage = "open"
                tasks.start_soon(self._watch, batch)
                async for item in batch:
                    self.outbox.append((item.tag, _pack(item)))
                tasks.cancel_scope.cancel()

    async def _watch(self, batch: Batch[Any]) -> None:
        while not (self.stopping or self.orphaned):  # noqa: ASYNC110 (set by another thread)
            await anyio.sleep(_POLL)
        batch.cancel()

    async def _inputs(self) -> AsyncIterator[BatchInput]:
        while True:
            while not self.inbox:  # noqa: ASYNC110 (filled by another thread)
                await anyio.sleep(_POLL)
            index, data = self.inbox.popleft()
            try:
                given = structs.replace(pickle.loads(data), tag=index)
            except Exception as error:
                self.outbox.append((index, _pack(failed(index, BatchInput(""), error))))
            else:
                yield given


class _Divider:
    """Swaps each middleware for one worker's part of it."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._made: dict[int, Middleware] = {}  # one that is listed twice is still one limit

    def all(self, middleware: Sequence[Middleware]) -> list[Middleware]:
        for one in middleware:
            if id(one) not in self._made and self._parts > 1:
                self._made[id(one)] = one.divided(self._parts)
        return [self._made.get(id(one), one) for one in middleware]

    def model(self, model: Model) -> Model:
        if isinstance(model, BoundModel):
            return BoundModel(self.model(model.model), self.all(model.middleware))
        return model


def _pack(item: BatchItem[Any]) -> bytes:
    error = None if item.error is None else _portable(item.error)
    data: bytes
    try:
        data = cloudpickle.dumps((item.result, error, item.usage, item.cost))
    except Exception as problem:
        error = BatchError(
            f"The run finished, but its output or state cannot be pickled: {problem}. "
            "Keep to plain data in both."
        )
        data = cloudpickle.dumps((None, error, item.usage, item.cost))
    return data


def _portable(error: BaseException) -> Exception:
    """The error if it survives pickling, or else its words; either with its traceback as a note."""
    copy: Exception = BatchError(f"{type(error).__name__}: {error}")
    with suppress(Exception):
        loaded = pickle.loads(cloudpickle.dumps(error))
        if isinstance(loaded, Exception) and str(loaded) == str(error):
            copy = loaded
    copy.add_note("On the worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy
