"""The thread whose event loop holds an agent open, and the tasks that other threads give it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from contextvars import Context, ContextVar
from typing import Any, Generic, TypeVar

import anyio
import anyio.abc
from anyio.from_thread import BlockingPortal

from .._support.concurrency import reraise, task_group
from ..actors import Actors
from ..agent import Agent

logger = logging.getLogger("enfold")

T = TypeVar("T")

CLOSED = "This BlockingAgent is closed."

_INSIDE: ContextVar[Host | None] = ContextVar("enfold.blocking", default=None)


class _CutOff(Exception):
    """Leaves the actors' block as an error does, so that they do not finish their mail first."""


class Task(Generic[T]):
    """One call on the loop. Unlike a portal's own future, `done` waits for a cancelled call."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self._scope: anyio.CancelScope | None = None
        self._is_cancelled = False
        self.done: Future[T] = Future()

    async def run(self) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self._is_cancelled:
                    self.done.set_result(await self._function())
        except anyio.get_cancelled_exc_class() as error:
            # A stray one, as from awaiting a cancelled task, must not end the other threads' calls.
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.done.set_exception(error)
        except BaseException as error:  # Even a `SystemExit` is for the calling thread alone.
            self.done.set_exception(error)

    def cancel(self) -> None:
        """Call this on the loop."""
        self._is_cancelled = True
        if self._scope is not None:
            self._scope.cancel()


class Host:
    """One opening of an agent, or of its actors.

    It has a thread of its own in place of `start_blocking_portal`, whose generator a forked child
    would finalize, and then wait for ever for the parent's loop.
    """

    _portal: BlockingPortal
    _group: anyio.abc.TaskGroup
    _leave: anyio.Event
    _whole: anyio.CancelScope

    def __init__(self, agent: Agent[Any, Any], actors: Actors[Any] | None, backend: str) -> None:
        self._agent, self._actors, self._backend = agent, actors, backend
        self._ready: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._lock = threading.RLock()  # The collector may close a stream while this is held.
        self._tasks: set[Task[Any]] = set()
        self._senders = 0  # threads that are inside the portal
        self._is_reachable = self._is_closing = self._cuts_off = False
        self._thread: threading.Thread | None = None
        self.is_ending = False  # whether calls are being cancelled, by `close` or by a failure

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def is_inside(self) -> bool:
        """Whether this code is part of a call to this host, as a plain tool in its thread is."""
        return _INSIDE.get() is self and not self.has_ended

    def open(self, context: Context) -> None:
        """Start the loop in that context, and wait until the agent is open."""
        self._thread = threading.Thread(
            target=context.run, args=[self._run_loop], name="enfold loop", daemon=True
        )
        try:
            self._thread.start()
            self._ready.result()
        except BaseException:
            self._abort()
            if not self.has_ended:  # The thread could not be started.
                self._ended.set_result(None)
            raise

    def _run_loop(self) -> None:
        try:
            anyio.run(self._serve, backend=self._backend)
        except BaseException as error:
            if not self._ready.done():
                self._ready.set_exception(error)
            elif not self._is_closing:
                logger.error("A BlockingAgent failed. Its next call reopens it.", exc_info=error)
            else:
                self._ended.set_exception(error)
                return
        self._ended.set_result(None)

    async def _serve(self) -> None:
        self._leave, self._whole = anyio.Event(), anyio.CancelScope()
        _INSIDE.set(self)
        failure = None
        async with BlockingPortal() as self._portal:
            self._is_reachable = True
            try:
                with self._whole:
                    if not self._is_closing:
                        await self._hold_open()
            except BaseException as error:  # The portal would wrap it in a group.
                failure = error
            with self._lock:
                self._is_reachable = False
            # A call into a loop that has just stopped would never return, so see those out. Their
            # threads cannot set an event here without making another such call.
            while self._senders:  # noqa: ASYNC110
                await anyio.sleep(0.001)
        if failure is not None:
            reraise(failure)

    async def _hold_open(self) -> None:
        async with self._agent:
            with suppress(_CutOff):  # It is for the actors alone, and no lifespan should see it.
                async with self._actors or nullcontext():
                    await self._take_calls()
                    if self._cuts_off:
                        raise _CutOff

    async def _take_calls(self) -> None:
        async with task_group() as self._group:
            self._ready.set_result(None)
            try:
                await self._leave.wait()
            finally:
                self.is_ending = True
            self._group.cancel_scope.cancel()

    async def _run(self, task: Task[Any]) -> None:
        _INSIDE.set(self)
        try:
            await task.run()
        except anyio.get_cancelled_exc_class():
            self.is_ending = True  # Note it before the caller wakes, and calls again.
            raise
        finally:
            self._tasks.discard(task)
            if not task.done.done():
                task.done.set_exception(RuntimeError(f"{CLOSED} The call was cancelled."))

    def send(self, function: Callable[[], object]) -> bool:
        """Call a plain function on the loop. Return False if the loop has stopped."""
        if threading.current_thread() is self._thread:  # The collector has closed a stream here.
            function()
            return True
        with self._lock:
            if not self._is_reachable:
                return False
            self._senders += 1
        try:
            self._portal.call(function)
        finally:
            with self._lock:
                self._senders -= 1
        return True

    def start(self, task: Task[Any], *, even_if_closing: bool = False) -> None:
        """Start the task, which gets the calling thread's context variables."""

        def spawn() -> None:
            if self.is_ending or (self._is_closing and not (even_if_closing or self.is_inside())):
                raise RuntimeError(CLOSED)
            self._tasks.add(task)
            self._group.start_soon(self._run, task, name="enfold blocking call")

        if not self.send(spawn):
            raise RuntimeError(CLOSED)

    def call(self, function: Callable[[], Awaitable[T]], *, even_if_closing: bool = False) -> T:
        task = Task(function)
        try:
            self.start(task, even_if_closing=even_if_closing)
            task.done.exception()
        except BaseException:  # Ctrl-C, or what a signal handler raises, such as a time limit
            self.cancel(task)
            raise
        return task.done.result()

    def cancel(self, task: Task[Any]) -> None:
        """Wait for its end too, so that its thread is stored and free when the caller goes on."""
        self.send(task.cancel)
        if task in self._tasks and threading.current_thread() is not self._thread:
            task.done.exception()

    def close(self, timeout: float | None, *, cut_off: bool = False) -> None:
        """Take no new calls, give those under way `timeout` seconds, and close the agent."""
        self._is_closing, self._cuts_off = True, cut_off
        try:
            running: list[Task[Any]] = []
            self.send(lambda: running.extend(self._tasks))
            wait([task.done for task in running], timeout)
            self.send(self._leave.set)
            self._ended.exception()
        except BaseException:
            self._abort()
            raise
        self.join()
        self._ended.result()

    def _abort(self) -> None:
        """Cancel all that the loop does, even the agent's own opening or closing."""
        self._is_closing = True
        self.send(lambda: self._whole.cancel())
        self.join()

    def join(self) -> None:
        """Wait until the loop has ended."""
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
