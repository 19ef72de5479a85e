"""The consumer's end of a streamed run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, Generic, NoReturn, Self

import anyio

from .._api.requests import OutputT, RunResult
from .._run.streamer import Streamer
from .._support.channel import Channel
from .._support.concurrency import reraise, run_to_end, task_group
from ..events import Event
from .sessions import Sessions


class EventStream(Generic[OutputT]):
    """A run in a task of its own. Iterate inside `async with`; leaving early cancels the run.

    The run's error is raised by the iteration, after the events that came before it.
    """

    def __init__(
        self, sessions: Sessions, run: Callable[[Streamer], Awaitable[RunResult[OutputT]]]
    ) -> None:
        self._sessions = sessions
        self._run = run
        self._entered = False
        self._result: RunResult[OutputT] | None = None
        self._error: BaseException | None = None

    @property
    def result(self) -> RunResult[OutputT]:
        if self._result is None:
            raise RuntimeError("The run has not finished. Iterate to the end of the stream first.")
        return self._result

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("A stream runs once. Call agent.stream again for another run.")
        self._entered = True
        self._channel: Channel[Event] = Channel()
        self._scope, self._done = anyio.CancelScope(), anyio.Event()
        self._stack = AsyncExitStack()
        # In an open agent the consumer holds no cancel scope, so it may yield from a generator.
        session = self._sessions.find()
        tasks = session.tasks if session else await self._stack.enter_async_context(task_group())
        tasks.start_soon(self._produce, name="enfold stream")
        return self

    async def _produce(self) -> None:
        try:
            with self._scope:
                self._result = await self._run(Streamer(self._channel))
        except Exception as error:
            self._error = error
        except anyio.get_cancelled_exc_class() as error:
            # A stray one, as from awaiting a cancelled task, must not cancel the whole group.
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._error = error
        finally:
            self._channel.close()
            self._done.set()

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: Any) -> None:
        self._scope.cancel()
        self._channel.close()
        async with self._stack:
            if not self._done.is_set():
                await run_to_end(self._done.wait)  # the run must not outlive the block
        if self._error is not None and kind is None:
            self._raise()

    def __aiter__(self) -> Self:
        if not self._entered:
            raise RuntimeError("Enter the stream first: `async with agent.stream(...) as events:`.")
        return self

    async def __anext__(self) -> Event:
        channel = self._channel
        if channel.items or await channel.refill():
            return channel.items.popleft()
        if self._error is not None:
            self._raise()
        if self._result is None:
            await anyio.lowlevel.checkpoint()  # the same cancellation may be on its way here
            raise RuntimeError("The run was cancelled. Did its `async with agent` block end?")
        raise StopAsyncIteration

    def _raise(self) -> NoReturn:
        error, self._error = self._error, None
        assert error is not None
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the stream
            raise RuntimeError("A tool or a hook raised StopAsyncIteration.") from error
        reraise(error)
