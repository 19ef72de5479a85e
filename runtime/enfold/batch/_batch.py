"""Taking inputs as there is room for them, and handing out their items."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self

import anyio
import anyio.abc
from msgspec import structs

from .._api.requests import OutputT
from .._launch.runner import Runnable
from .._support.concurrency import reraise, run_to_end, task_group
from .._support.extras import needs_extra
from .._support.notifier import Notifier
from .._values.input import Input
from ..messages import NO_USAGE
from ._cap import SpendingCap, listed_price
from ._failures import Failures
from ._items import BatchInput, BatchItem, Inputs, Price, RowError
from ._local import LocalExecutor
from ._options import check_count, check_inputs

if TYPE_CHECKING:
    from distributed import Client

_TURN = 256  # the most items that are started, or handed out, before other tasks get a turn


class _Executor(Protocol):
    @property
    def capacity(self) -> int: ...
    def running(self) -> AbstractAsyncContextManager[None]: ...
    def start(self, index: int, given: BatchInput) -> None: ...


class Batch(Generic[OutputT]):
    """Runs of one agent. Iterate inside `async with`; leaving the block cancels the rest.

    At most `concurrency` runs are in flight, each for at most `timeout` seconds. Items come as
    they finish, or with `ordered` as the inputs came. At most `window` inputs are taken ahead of
    the consumer. Once the share of failures among the latest items is above `max_failure_rate`,
    no more are started. `price(model, usage)` gives items their `cost`. None is started once the
    items have spent `token_budget`, or `max_cost`, which without `price` uses the price list.

    `workers` runs the items in that many processes, through Dask: on this machine, or on the
    cluster of `scheduler`. Each gets a pickled copy of the agent, or else calls `build`.

    A failure of the batch itself, or of `inputs`, is raised after the items that came before it.
    """

    def __init__(
        self,
        agent: Runnable,
        inputs: Inputs,
        *,
        concurrency: int = 16,
        ordered: bool = False,
        window: int | None = None,
        timeout: float | None = None,
        max_failure_rate: float | None = None,
        price: Price | None = None,
        max_cost: float | None = None,
        token_budget: int | None = None,
        workers: int | None = None,
        scheduler: str | Client | None = None,
        build: Callable[[], Runnable] | None = None,
    ) -> None:
        check_inputs(inputs)
        check_count("concurrency", concurrency)
        if window is not None:
            check_count("window", window)
        if workers is not None:
            check_count("workers", workers)
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, or None; not {timeout!r}.")
        if max_failure_rate is not None and not 0 <= max_failure_rate < 1:
            raise ValueError("max_failure_rate is a share from 0 to below 1, such as 0.5, or None.")
        if token_budget is not None:
            check_count("token_budget", token_budget)
        if max_cost is not None and not max_cost > 0:
            raise ValueError(f"max_cost is an amount above 0, or None; not {max_cost!r}.")
        if max_cost is not None and price is None:
            if listed_price(agent.model, NO_USAGE) is None:
                raise ValueError(
                    f"max_cost needs the price of {agent.model.id}, which is unknown. Pass "
                    "price=lambda model, usage: ..., or use token_budget."
                )
            price = listed_price
        is_capped = max_cost or token_budget
        self._cap = SpendingCap(max_cost, token_budget, agent.model.batched) if is_capped else None
        self._executor: _Executor
        if workers is None and scheduler is None:
            if build is not None:
                raise ValueError(
                    "build makes the agent of a worker. Pass workers or scheduler too."
                )
            self._executor = LocalExecutor(agent, self._finish, concurrency, timeout, price)
        elif agent.model.batched:
            raise ValueError("One process sends a provider's batches. Leave out the workers.")
        else:
            with needs_extra("dask"):
                from ._cluster import ClusterExecutor
                from ._share import WorkerSetup

            setup = WorkerSetup(build or agent, timeout, price)
            self._executor = ClusterExecutor(setup, self._finish, concurrency, workers, scheduler)
        self._agent = agent
        self._inputs = inputs
        self._window = window
        self._failures = (
            None if max_failure_rate is None else Failures(max_failure_rate, concurrency)
        )
        self._taken = self._finished = self._handed_out = 0
        self._ready: deque[BatchItem[OutputT]] = deque()
        self._early: dict[int, BatchItem[OutputT]] | None = {} if ordered else None
        self._room, self._news = Notifier(), Notifier()
        self._scope: anyio.CancelScope | None = None
        self._over = self._cut_off = False
        self._error: Exception | None = None

    async def __aenter__(self) -> Self:
        self._check_unused()
        self._scope, self._done = anyio.CancelScope(), anyio.Event()
        self._stack = AsyncExitStack()
        (await self._task_group()).start_soon(self._drive, self._scope, name="enfold batch")
        return self

    def _check_unused(self) -> None:
        if self._scope is not None:
            raise RuntimeError("A batch runs once. Call agent.batch again for another.")

    async def _task_group(self) -> anyio.abc.TaskGroup:
        """In an open agent the consumer holds no cancel scope, so it may yield from a generator."""
        if isinstance(self._executor, LocalExecutor):
            await self._executor.open_agent(self._stack)
            session = self._executor.sessions.find()
        else:
            session = self._agent.runner.sessions.find()
        return session.tasks if session else await self._stack.enter_async_context(task_group())

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: Any) -> None:
        self.cancel()
        async with self._stack:
            if not self._over:
                await run_to_end(self._done.wait)  # no run may outlive the block
        if kind is None:
            self._raise_failure()

    def cancel(self) -> None:
        """Cancel the runs in flight and start no more. Items that have finished still come."""
        self._entered().cancel()

    async def table(self) -> Any:
        """Run the rest, and return the table that was given, with the results as more columns."""
        raise TypeError("Only a batch over a pandas, Polars or Arrow table can give one back.")

    def _entered(self) -> anyio.CancelScope:
        if self._scope is None:
            raise RuntimeError("Enter the batch first: `async with agent.batch(...) as items:`.")
        return self._scope

    def __aiter__(self) -> Self:
        self._entered()
        return self

    async def __anext__(self) -> BatchItem[OutputT]:
        if self._handed_out % _TURN == _TURN - 1:
            await anyio.lowlevel.checkpoint()
        while not self._ready:
            if self._over:
                await anyio.lowlevel.checkpoint()  # what ended the batch may be on its way here
                self._raise_failure()
                if self._cut_off:
                    raise RuntimeError("The batch was cancelled. Did `async with agent` end?")
                raise StopAsyncIteration
            await self._news.wait()
        self._handed_out += 1
        self._room.notify()
        return self._ready.popleft()

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            reraise(error)

    async def _drive(self, scope: anyio.CancelScope) -> None:
        self._cut_off = True
        try:
            with scope:
                async with self._running():
                    try:
                        await self._feed()
                    except Exception as error:
                        self._error = error  # what is in flight is paid for, so let it finish
                    await self._drain()
            self._cut_off = False
        except Exception as error:
            self._error, self._cut_off = error, False
        finally:
            if self._early:  # they wait for an item that will never come
                self._ready.extend(self._early.pop(index) for index in sorted(self._early))
            self._over = True
            self._news.notify()
            self._done.set()

    def _running(self) -> AbstractAsyncContextManager[None]:
        return self._executor.running()

    async def _feed(self) -> None:
        async with aclosing(_each(self._inputs)) as inputs:
            await anyio.lowlevel.checkpoint()
            async for given in inputs:
                if self._failures is not None and self._failures.too_many:
                    await self._drain()  # failures come back first, so hear the others too
                    self._failures.check()
                if isinstance(given, BatchItem):  # A job's row that cannot run keeps its place.
                    self._taken += 1
                    self._finish(structs.replace(given, index=self._taken - 1))
                else:
                    while self._cap and not self._cap.has_room(self._taken - self._finished):
                        await self._room.wait()
                    self._taken += 1
                    given = given if isinstance(given, BatchInput) else BatchInput(given)
                    self._executor.start(self._taken - 1, given)
                if self._taken % _TURN == 0:
                    await anyio.lowlevel.checkpoint()
                while self._full():
                    await self._room.wait()

    def _full(self) -> bool:
        capacity = self._executor.capacity
        window = self._window or (capacity if self._early is None else 4 * capacity)
        return self._taken - self._finished >= capacity or self._taken - self._handed_out >= window

    async def _drain(self) -> None:
        while self._finished < self._taken:
            await self._room.wait()

    def _finish(self, item: BatchItem[OutputT]) -> None:
        self._finished += 1
        if self._failures is not None and type(item.error) is not RowError:
            self._failures.note(item.error)
        if self._cap is not None:
            self._cap.note(item)
        if self._early is None:
            self._ready.append(item)
        else:
            self._early[item.index] = item
            while (due := self._handed_out + len(self._ready)) in self._early:
                self._ready.append(self._early.pop(due))
        self._news.notify()
        self._room.notify()


async def _each(inputs: Inputs) -> AsyncGenerator[Input | BatchInput]:
    if not isinstance(inputs, AsyncIterable):
        for given in inputs:
            yield given
        return
    iterator = aiter(inputs)
    try:
        async for given in iterator:
            yield given
    finally:
        if inspect.isasyncgen(iterator):
            await iterator.aclose()
