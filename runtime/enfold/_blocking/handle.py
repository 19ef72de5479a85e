"""`BlockingAgent`: its methods, and when it opens and closes in each process."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack

import anyio

from .._api.middleware import Middleware
from .._api.requests import OutputT, RunResult
from .._values.input import Input
from ..actors import Actors
from ..agent import Agent, ContextT, RunOptions
from ..messages import Message
from ..stores._mailboxes import mailboxes_of
from .host import CLOSED, Host
from .stream import BlockingStream
from .views import BlockingActors, BlockingThreads

P = ParamSpec("P")
T = TypeVar("T")


class ResumeOptions(TypedDict, Generic[ContextT], total=False):
    by: str | None
    context: ContextT | Mapping[str, Any] | None
    middleware: Iterable[Middleware]


class _InProcess:
    """What a handle is in one process. A forked child shares none of this, not even the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.host: Host | None = None
        self.is_closed = False


class BlockingAgent(Generic[OutputT, ContextT]):
    """An agent for synchronous code. Any number of threads may call it at once.

    It holds the agent open on one event loop, in a thread of its own. That starts with the first
    call in each process, so a server may fork after it has imported the handle. Given `Actors`, it
    holds those open too. `backend` is "asyncio" or "trio".
    """

    def __init__(
        self, agent: Agent[OutputT, ContextT] | Actors[OutputT], *, backend: str = "asyncio"
    ) -> None:
        if not isinstance(agent, Agent | Actors):
            raise TypeError(f"Give an Agent or its Actors, not {type(agent).__name__}.")
        if backend not in anyio.get_all_backends():
            raise ValueError(f'backend is "asyncio" or "trio", not {backend!r}.')
        self.agent: Agent[OutputT, ContextT] = agent.agent if isinstance(agent, Actors) else agent
        self._actors = agent if isinstance(agent, Actors) else None
        self._backend = backend
        self._by_pid: dict[int, _InProcess] = {}

    # Calls

    def run(self, input: Input, **options: Unpack[RunOptions[ContextT]]) -> RunResult[OutputT]:
        """`Agent.run`. Ctrl-C cancels the run, and is raised once that has ended."""
        return self.call(self.agent.run, input, **options)

    def resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions[ContextT]],
    ) -> RunResult[OutputT]:
        """`Agent.resume`."""
        return self.call(self.agent.resume, thread_id, answers, **options)

    def stream(
        self, input: Input, **options: Unpack[RunOptions[ContextT]]
    ) -> BlockingStream[OutputT]:
        """`run`, as events: `with agent.stream(...) as events`. Leaving early cancels the run."""
        return BlockingStream(self._host, partial(self.agent.stream, input, **options))

    def stream_resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions[ContextT]],
    ) -> BlockingStream[OutputT]:
        """`resume`, as events."""
        make = partial(self.agent.stream_resume, thread_id, answers, **options)
        return BlockingStream(self._host, make)

    def history(self, thread_id: str) -> list[Message]:
        """`Agent.history`."""
        return self.call(self.agent.history, thread_id)

    def state(self, thread_id: str) -> Mapping[str, Any]:
        """`Agent.state`."""
        return self.call(self.agent.state, thread_id)

    @property
    def threads(self) -> BlockingThreads:
        """`Agent.threads`, with methods that block."""
        return BlockingThreads(self._host, self.agent.threads)

    @property
    def actors(self) -> BlockingActors:
        """The `Actors` that the handle was given, with methods that block."""
        if self._actors is None:
            raise AttributeError("This handle has no actors. Use BlockingAgent(Actors(agent)).")
        return BlockingActors(self._host, self._actors)

    def call(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await any async function on the agent's loop, such as another agent's `run`."""
        return self._host().call(partial(function, *args, **kwargs))

    # Opening and closing

    def open(self) -> None:
        """Open the agent now, in the current `middleware_scope`, even if it has been closed."""
        self._host(reopen=True)

    def close(self, timeout: float | None = 30.0) -> None:
        """Refuse new calls, cancel those that take over `timeout` seconds, and close the agent."""
        self._close(timeout)

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._close(0, cut_off=True)
        else:
            self.close()

    def _here(self) -> _InProcess:
        return self._by_pid.setdefault(os.getpid(), _InProcess())

    def _host(self, *, reopen: bool = False) -> Host:
        _refuse_on_a_loop()
        here = self._here()
        # These come before the lock, which `close` holds while it waits for the calls.
        if here.host is not None and here.host.is_inside():
            return here.host
        if here.is_closed and not reopen:
            raise RuntimeError(CLOSED)
        with here.lock:
            if here.is_closed and not reopen:
                raise RuntimeError(CLOSED)
            if here.host is not None and here.host.is_ending:
                here.host.join()
            if here.host is None or here.host.has_ended:
                self._refuse_if_forked_open(here)
                here.host = Host(self.agent, self._actors, self._backend)
                # The scope and variables of whichever request comes first are not for all others.
                here.host.open(copy_context() if reopen else Context())
                atexit.register(self._close_at_exit)
            here.is_closed = False
            return here.host

    def _refuse_if_forked_open(self, here: _InProcess) -> None:
        others = (one.host for one in [*self._by_pid.values()] if one is not here)
        if any(host is not None and not host.has_ended for host in others):
            raise RuntimeError(
                "This process was forked while its BlockingAgent was open, and two processes "
                "cannot share the agent's connections. Call close() before the fork, or make the "
                "first call after it."
            )

    def _close(self, timeout: float | None, *, cut_off: bool = False) -> None:
        here = self._here()
        if here.host is not None and here.host.is_inside():
            raise RuntimeError("A call that closes its BlockingAgent would wait for itself.")
        here.is_closed = True
        with here.lock:
            here.is_closed = True  # An `open` may have come between.
            atexit.unregister(self._close_at_exit)
            if here.host is not None and not here.host.has_ended:
                here.host.close(timeout, cut_off=cut_off)

    def _close_at_exit(self) -> None:
        # Only daemon threads are left to wait for a call. And Python's thread pools, which look up
        # host names, have stopped: a turn could fail now, so mail that can wait in the store does.
        self._close(0, cut_off=self._actors is not None and mailboxes_of(self.agent.store).durable)


def _refuse_on_a_loop() -> None:
    try:
        anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return
    raise RuntimeError("An event loop is running here, and must not block. Await the agent itself.")
