"""Running a batch's items as tasks of this event loop."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar

import anyio

from .._api.middleware import Middleware, ModelFlow
from .._api.requests import ModelRequest
from .._api.scope import SCOPED, middleware_scope
from .._launch.runner import PreparedRun, Runnable, describe, new_messages
from .._launch.sessions import Sessions
from .._run.spec import RunSpec
from .._support.concurrency import run_to_end, task_group
from .._values.history import stop_reason
from ..messages import NO_USAGE
from ..models._batch import INPUT_KEY
from ._items import BatchError, BatchInput, BatchItem, Finish, Price, error_of
from ._provider_batches import JobThreads
from ._retry import take_back_reply


class _Meter(Middleware):
    """Prices each model call of an item, those of its fallbacks and subagents too."""

    def __init__(self, price: Price) -> None:
        self.price = price
        self.costs: ContextVar[list[float]] = ContextVar("enfold.batch.costs")

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        reply = yield request
        cost = self.price(request.model, reply.usage)
        self.costs.get().append(math.nan if cost is None else float(cost))


class LocalExecutor:
    """Gives each item a task, so that none sees another's context variables."""

    def __init__(
        self,
        agent: Runnable,
        finish: Finish,
        concurrency: int,
        timeout: float | None,
        price: Price | None,
    ) -> None:
        self.capacity = concurrency
        self.sessions = agent.runner.sessions
        self._agent = agent
        self._finish = finish
        self._timeout = timeout
        self._meter = None if price is None else _Meter(price)
        self._job_threads = JobThreads.of(agent)

    async def open_agent(self, stack: AsyncExitStack) -> None:
        """Open for the whole batch what the agent needs and does not have open."""
        plan = self._agent.runner.plans.get(SCOPED.get())
        session = self.sessions.find()
        if session is None:
            # Other tasks would take up an `async with agent` here, and be cut off at its end.
            self.sessions = Sessions()
        elif plan.lifespan_owners <= session.resources.keys():
            return
        await self.sessions.enter(plan, self._agent.store)
        stack.push_async_exit(self.sessions.exit)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            with middleware_scope(self._meter) if self._meter else nullcontext():
                async with task_group() as self._tasks:
                    yield
        finally:
            if self._job_threads:  # A batch that is stopped must leave no copies behind either.
                await run_to_end(self._job_threads.erase_replies)

    def start(self, index: int, given: BatchInput) -> None:
        self._tasks.start_soon(self._run, index, given, name="enfold batch item")

    async def _run(self, index: int, given: BatchInput) -> None:
        run = result = cost = None
        error: Exception | None = None
        costs: list[float] = []
        if self._meter:
            self._meter.costs.set(costs)
        try:
            if self._job_threads:
                given = await self._job_threads.with_thread(given)
            with nullcontext() if self._timeout is None else anyio.move_on_after(self._timeout):
                run = PreparedRun(self._agent.runner, await self._describe(given), self.sessions)
                result = await run.run()
            if result is None:
                error = TimeoutError(f"The run took longer than {self._timeout:g} seconds.")
        except Exception as failure:
            error = failure
        except anyio.get_cancelled_exc_class() as cancelled:
            if anyio.current_effective_deadline() == -math.inf:
                raise
            # On asyncio, awaiting a cancelled future ends this task alone. It still owes an item.
            error = BatchError("The run was cancelled from within, as by a cancelled future.")
            error.__cause__ = cancelled
        if result is not None:
            error = error_of(result)
            if self._job_threads and result.status == "done":
                self._job_threads.note_done(given)
        if self._meter and not math.isnan(total := math.fsum(costs)):
            cost = total
        usage = run.usage if run else NO_USAGE
        self._finish(
            BatchItem(index, given.input, result, error, usage, cost, given.thread_id, given.tag)
        )
        del error  # its traceback holds this frame: avoid a cycle

    async def _describe(self, given: BatchInput) -> RunSpec:
        """A new turn; or, if the thread has had an input with the same key, that turn again."""
        state = given.state
        if given.key is not None:
            if await self._can_resume(given):
                return describe(thread_id=given.thread_id, context=given.context)
            state = {**(state or {}), INPUT_KEY: given.key}
        return describe(new_messages(given.input), given.thread_id, state, context=given.context)

    async def _can_resume(self, given: BatchInput) -> bool:
        if given.thread_id is None:
            raise ValueError("An input's key is kept in its thread. Give it a thread_id too.")
        thread = await self._agent.threads.get(given.thread_id)
        if thread is None or thread.state.get(INPUT_KEY) != given.key:
            return False
        reason = stop_reason(thread.messages) if thread.status == "done" else None
        if reason == "moderation":
            return False  # it may have removed the input, which has to be sent and checked again
        if reason is not None:
            await take_back_reply(self._agent.store, given.thread_id)
        return True
