"""A worker's share of a batch: one open agent, to which Dask's tasks hand their rows.

The agent has an event loop and a thread of its own, so a run that hogs the CPU cannot stop the
worker's heartbeat.
"""

from __future__ import annotations

import threading
import time
from bisect import bisect
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from math import inf
from sys import maxsize
from typing import Any, Literal

import anyio
from msgspec import Struct, structs

from .._api.middleware import Middleware
from .._api.model import BoundModel
from .._api.run import CALLER
from .._api.scope import middleware_scope
from .._launch.runner import Runnable
from .._support.concurrency import task_group
from .._support.notifier import Notifier
from ..models import Model
from ._batch import Batch
from ._items import BatchError, BatchInput, BatchItem, Price, failed
from ._pickling import Codec

LEASE = 30.0  # After this many seconds without word from the client, a worker closes its agent.
_DRAIN = 10.0  # Runs under an earlier division of the limits get this long to end.
_LATE = 0.3  # An item that has waited this long for the rest of its chunk is sent ahead.
_KEPT = 2.0  # A finished chunk is kept this long, in case the batch stops before it is gathered.
_POLL = 0.02

Rows = list[tuple[int, bytes]]  # These are pickled inputs or items, each with its index.


class WorkerSetup(Struct, frozen=True):
    """What every worker needs."""

    agent: Runnable | Callable[[], Runnable]
    timeout: float | None
    price: Price | None
    scoped: tuple[Middleware, ...] = ()
    caller: str | None = None
    backend: str = "asyncio"


class Terms(Struct, frozen=True):
    """What the client tells a worker. `parts` is the number of workers that share the limits."""

    parts: int
    concurrency: int = 0
    answered: frozenset[int] = frozenset()  # A task that is run again skips these rows.
    stop: bool = False


class Report(Struct, frozen=True):
    """The worker's reply. `parts` is the division that its runs keep to, if they have limits."""

    stage: Literal["opening", "open", "closed"]
    running: int = 0
    parts: int | None = None
    items: Rows = []
    failure: bytes | None = None


class _Chunk:
    def __init__(self, size: int) -> None:
        self.left = size
        self.items: Rows = []
        self.times: list[float] = []  # When each item was finished.
        self.sent = 0  # This many items have been sent ahead.
        self.has_made_room, self.is_done = threading.Event(), threading.Event()
        self.returned: float | None = None

    def finish(self, index: int, item: bytes | None) -> None:
        if item is not None:
            self.items.append((index, item))
            self.times.append(time.monotonic())
        self.left -= 1
        if not self.left:
            self.is_done.set()
            self.has_made_room.set()

    def take_items(self, before: float) -> Rows:
        start, self.sent = self.sent, max(self.sent, bisect(self.times, before))
        return self.items[start : self.sent]


class Share:
    """A worker's share of one batch. Dask's threads call `add`, `wait_for` and `report`."""

    def __init__(self, terms: Terms, worker: Any) -> None:
        self.terms, self._worker = terms, worker
        self.stage: Literal["opening", "open", "closed"] = "opening"
        self._codec = Codec()
        self._inbox: deque[tuple[_Chunk, Rows]] = deque()
        self._chunks: set[_Chunk] = set()
        self._running = 0
        self._parts: int | None = None  # The division of the limits that the runs keep to.
        self._failure: bytes | None = None
        self._heard = time.monotonic()
        self._room = Notifier()
        self._batches: list[Batch[Any]] = []
        self._is_stopping = False

    def add(self, rows: Rows) -> _Chunk:
        self._chunks.add(chunk := _Chunk(len(rows)))
        self._inbox.append((chunk, rows[::-1]))
        return chunk

    def wait_for(self, event: threading.Event) -> None:
        while not event.wait(0.1) and self.stage != "closed":
            pass

    def report(self, terms: Terms) -> Report:
        self.terms, now = terms, time.monotonic()
        self._heard = now
        stage, items = self.stage, []  # The stage is read first: once closed, no item is added.
        for chunk in self._chunks.copy():
            if terms.stop or chunk.returned is None:
                items += chunk.take_items(inf if terms.stop else now - _LATE)
            elif chunk.returned < now - _KEPT:
                self._chunks.remove(chunk)
        return Report(stage, self._running, self._parts, items, self._failure)

    def is_abandoned(self) -> bool:
        is_closing = self._worker.status.name in ("closing", "closed")
        return is_closing or time.monotonic() - self._heard > LEASE

    def run(self, pickled: bytes) -> None:
        try:
            setup, self._codec = Codec.load_setup(pickled)
            agent = setup.agent() if callable(setup.agent) else setup.agent
            anyio.run(self._serve, setup, agent, backend=setup.backend)
        except BaseException as error:  # This is the top of a thread. The client raises it.
            self._failure = self._codec.dumps(self._codec.portable(error))
        finally:
            self.stage = "closed"

    async def _serve(self, setup: WorkerSetup, agent: Runnable) -> None:
        """Run a local batch, and start another whenever the limits must be divided anew."""
        CALLER.set(setup.caller)
        async with AsyncExitStack() as stack:
            while not self._must_stop():
                divide = _Divider(parts := self.terms.parts)
                part = agent.replace(
                    model=divide.model(agent.model), middleware=divide.all(agent.middleware)
                )
                scoped, sessions = divide.all(setup.scoped), part.runner.sessions
                # A block inside another shares all that the outer one has opened.
                await sessions.enter(part.runner.plans.get(tuple(scoped)), part.store)
                stack.push_async_exit(sessions.exit)
                tasks = await stack.enter_async_context(task_group())
                is_outdated = anyio.Event()
                with middleware_scope(*scoped):
                    tasks.start_soon(self._run_rows, setup, part, is_outdated)
                self._parts, self.stage = parts if divide.has_limits else None, "open"
                await self._wait_while(lambda: self._parts in (None, self.terms.parts))
                is_outdated.set()
                with anyio.move_on_after(_DRAIN):  # Else the old and the new limits would add up.
                    await self._wait_while(lambda: self._running > 0)
            for batch in self._batches:
                batch.cancel()

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._must_stop():  # noqa: ASYNC110 (other threads change it)
            await anyio.sleep(_POLL)

    def _must_stop(self) -> bool:
        self._is_stopping |= self.terms.stop or self.is_abandoned()
        return self._is_stopping

    async def _run_rows(
        self, setup: WorkerSetup, agent: Runnable, is_outdated: anyio.Event
    ) -> None:
        # `_inputs` keeps to the concurrency, which changes as workers come and go.
        inputs = self._inputs(is_outdated)
        batch: Batch[Any] = Batch(
            agent, inputs, concurrency=maxsize, timeout=setup.timeout, price=setup.price
        )
        async with batch:
            self._batches.append(batch)
            async for item in batch:
                chunk, index = item.tag
                chunk.finish(index, self._pack(item))
                self._running -= 1
                self._room.notify()
            self._batches.remove(batch)

    async def _inputs(self, is_outdated: anyio.Event) -> AsyncIterator[BatchInput]:
        delay = 0.001
        while not is_outdated.is_set():
            if not self._inbox or self._running >= self.terms.concurrency:
                with anyio.move_on_after(delay):  # Other threads change these, so poll.
                    await self._room.wait()
                delay = min(2 * delay, _POLL)
                continue
            delay = 0.001
            chunk, rows = self._inbox[0]
            if not rows:
                self._inbox.popleft()
                chunk.has_made_room.set()
                continue
            index, data = rows.pop()
            if index in self.terms.answered:
                chunk.finish(index, None)
                continue
            try:
                given = structs.replace(self._codec.loads(data), tag=(chunk, index))
            except Exception as error:
                chunk.finish(index, self._pack(failed(index, BatchInput(""), error)))
            else:
                self._running += 1
                yield given

    def _pack(self, item: BatchItem[Any]) -> bytes:
        error = None if item.error is None else self._codec.portable(item.error)
        try:
            return self._codec.dumps((item.result, error, item.usage, item.cost))
        except Exception as problem:
            error = BatchError(
                f"The run finished, but its output or state cannot be pickled: {problem}. "
                "Keep to plain data in both."
            )
            return self._codec.dumps((None, error, item.usage, item.cost))


class _Divider:
    """Swaps each middleware for one worker's part of it."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self.has_limits = False
        self._made: dict[int, Middleware] = {}  # one that is listed twice is still one limit

    def all(self, middleware: Sequence[Middleware]) -> list[Middleware]:
        for one in middleware:
            if id(one) not in self._made:
                self._made[id(one)] = self._part_of(one)
        return [self._made[id(one)] for one in middleware]

    def _part_of(self, whole: Middleware) -> Middleware:
        if self._parts == 1:
            self.has_limits |= type(whole).divided is not Middleware.divided
            return whole
        part = whole.divided(self._parts)
        self.has_limits |= part is not whole
        return part

    def model(self, model: Model) -> Model:
        if isinstance(model, BoundModel):
            return BoundModel(self.model(model.model), self.all(model.middleware))
        return model
