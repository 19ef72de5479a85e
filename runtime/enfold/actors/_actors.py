"""`Actors`: the ways to send a message to a thread."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, Literal, Self, TypedDict, Unpack

import anyio

from .._api.middleware import Middleware
from .._api.requests import OutputT, RunResult
from .._api.run import current_run
from .._api.scope import SCOPED
from .._launch.event_stream import EventStream
from .._launch.runner import describe, new_messages, store_of
from .._run.spec import RunSpec
from .._run.streamer import Streamer
from .._run.view import RunView
from .._support.concurrency import reraise, run_to_end, task_group
from .._values.input import Input
from ..agent import Agent
from ..errors import ThreadBusyError
from ._envelopes import Envelope, OnBusy, checked_policy
from ._errors import ActorsClosedError
from ._supervisor import HANDLING, Failure, Settings, Supervisor


class ResumeOptions(TypedDict, total=False):
    context: Any
    middleware: Iterable[Middleware]
    on_busy: OnBusy | None


class SendOptions(ResumeOptions, total=False):
    state: Mapping[str, Any] | None
    discard_pause: bool


class Actors(Generic[OutputT]):
    """Gives each of an agent's threads a mailbox: `async with Actors(agent) as actors`.

    `on_busy` is what a message does on a busy thread: "queue", "reject", "interrupt" the running
    turn, or "steer" it. A thread holds `mailbox_size` waiting messages, and all together hold
    `max_pending`; past that, `on_full` has the sender "wait", or "reject"s the message. At most
    `max_running` turns run at once.

    A turn begun by `tell` that fails is restarted up to `max_restarts` times, after a delay that
    doubles from `restart_delay`. Then `on_error` gets a `Failure`, or else it is logged. Leaving
    the block waits up to `shutdown_timeout` seconds for the mail, and cancels what is left.
    """

    def __init__(
        self,
        agent: Agent[OutputT],
        *,
        on_busy: OnBusy = "queue",
        mailbox_size: int = 100,
        max_pending: int = 10_000,
        on_full: Literal["wait", "reject"] = "wait",
        max_running: int = 1000,
        on_error: Callable[[Failure], object] | None = None,
        max_restarts: int = 0,
        restart_delay: float = 1.0,
        shutdown_timeout: float | None = 30.0,
    ) -> None:
        if min(mailbox_size, max_pending, max_running) < 1:
            raise ValueError("mailbox_size, max_pending and max_running start at 1.")
        if min(max_restarts, restart_delay, shutdown_timeout or 0) < 0:
            raise ValueError("max_restarts, restart_delay and shutdown_timeout start at 0.")
        if on_full not in ("wait", "reject"):
            raise ValueError(f'on_full is "wait" or "reject", not {on_full!r}.')
        self.agent = agent
        self._on_busy, self._shutdown_timeout = checked_policy(on_busy), shutdown_timeout
        self._settings = Settings(
            mailbox_size,
            max_pending,
            max_running,
            on_full == "wait",
            on_error,
            max_restarts,
            restart_delay,
        )
        self._scoped: tuple[Middleware, ...] = ()
        self._supervisor: Supervisor | None = None
        self._block: AbstractAsyncContextManager[None] | None = None

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("These actors are open already. Share them, and enter them once.")
        self._block = self._supervise()
        await self._block.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        assert self._block is not None
        return await self._block.__aexit__(*exc_info)

    @asynccontextmanager
    async def _supervise(self) -> AsyncIterator[None]:
        try:
            async with self.agent, task_group() as tasks:
                self._scoped = SCOPED.get()
                supervisor = self._supervisor = Supervisor(self._settings, tasks)
                try:
                    yield
                    supervisor.closing = True
                    with anyio.move_on_after(self._shutdown_timeout):
                        await supervisor.drain()
                finally:
                    supervisor.close()
        finally:
            self._supervisor = self._block = None

    @property
    def is_open(self) -> bool:
        """Whether their `async with` block has been entered, and not yet left."""
        return self._supervisor is not None

    @property
    def active(self) -> list[str]:
        """The threads that have a turn or mail. Nothing is kept of the others."""
        return [*self._supervisor.actors] if self._supervisor else []

    async def ask(
        self, thread_id: str, input: Input, **options: Unpack[SendOptions]
    ) -> RunResult[OutputT]:
        """Send a message and wait for its turn to end. Cancelling the call cancels that turn.

        The options are those of `agent.run`, and `on_busy` for this message alone.
        """
        return await self._ask(self._message(thread_id, input, **options))

    async def tell(self, thread_id: str, input: Input, **options: Unpack[SendOptions]) -> None:
        """Send a message, and return once it is in the mailbox, which is in memory only."""
        envelope = self._message(thread_id, input, **options)
        envelope.told = True
        await self._open().post(envelope)

    async def resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunResult[OutputT]:
        """`agent.resume`, through the mailbox. It never interrupts or steers a running turn."""
        return await self._ask(self._answers(thread_id, answers, **options))

    def stream(
        self, thread_id: str, input: Input, **options: Unpack[SendOptions]
    ) -> EventStream[OutputT]:
        """`ask`, as events: `async with actors.stream(...) as events`."""
        envelope = self._message(thread_id, input, **options)
        return EventStream(self.agent.runner.sessions, partial(self._ask, envelope))

    def stream_resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> EventStream[OutputT]:
        """`resume`, as events."""
        envelope = self._answers(thread_id, answers, **options)
        return EventStream(self.agent.runner.sessions, partial(self._ask, envelope))

    async def cancel(self, thread_id: str, *, queued: bool = True) -> bool:
        """Stop the thread's turn and, if `queued`, drop its mail. Return whether it had any.

        When this returns, the turn has ended. Its sender gets a `TurnCancelledError`.
        """
        envelopes = self._open().stop_thread(thread_id, "it was cancelled", queued=queued)
        for envelope in envelopes:
            await envelope.done.wait()
        return bool(envelopes)

    async def drain(self) -> None:
        """Wait until every message sent so far, and any sent meanwhile, has been dealt with."""
        if self._open().calling_turn() is not None:
            raise RuntimeError("A turn that calls drain would wait for itself. Call it outside.")
        await self._open().drain()

    def _open(self) -> Supervisor:
        if self._supervisor is None:
            raise ActorsClosedError("Send messages inside `async with Actors(agent) as actors:`.")
        return self._supervisor

    def _message(
        self,
        thread_id: str,
        input: Input,
        *,
        context: Any = None,
        middleware: Iterable[Middleware] = (),
        on_busy: OnBusy | None = None,
        state: Mapping[str, Any] | None = None,
        discard_pause: bool = False,
    ) -> Envelope:
        messages, state = new_messages(input), dict(state or {})
        spec = describe(messages, thread_id, state, discard_pause, None, context, middleware)
        return self._envelope(spec, on_busy or self._on_busy)

    def _answers(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None,
        *,
        context: Any = None,
        middleware: Iterable[Middleware] = (),
        on_busy: OnBusy | None = None,
    ) -> Envelope:
        rejects = checked_policy(on_busy or self._on_busy) == "reject"
        policy: OnBusy = "reject" if rejects else "queue"
        spec = describe(
            thread_id=thread_id, answers=answers, context=context, middleware=middleware
        )
        return self._envelope(spec, policy)

    def _envelope(self, spec: RunSpec, on_busy: OnBusy) -> Envelope:
        """The sender's identity and scope travel, since the scope may hold a guard.

        An actor is a peer with a thread of its own, so it inherits nothing from a sender's run.
        """
        scoped = (*self._scoped, *(one for one in spec.scoped if one not in self._scoped))
        return Envelope(self.agent, spec.replace(scoped=scoped, parent=None, inherited=()), on_busy)

    async def _ask(
        self, envelope: Envelope, streamer: Streamer | None = None
    ) -> RunResult[OutputT]:
        supervisor = self._open()
        envelope.streamer, envelope.supervisor = streamer, supervisor
        _refuse_deadlock(envelope)
        if current_run() is None:
            envelope.variables = copy_context()  # as in `agent.run`: a parent span, a request id
        sender = envelope.sender = HANDLING.get()
        lender = envelope.lender = supervisor.calling_turn()
        if sender is not None:
            sender.asked.append(envelope)
        if lender is not None:
            lender.borrowers.append(envelope)
        try:
            await supervisor.post(envelope)
            try:
                await envelope.done.wait()
            except BaseException:
                supervisor.stop(envelope, "its sender was cancelled")
                if not envelope.done.is_set():
                    await run_to_end(envelope.done.wait)  # the turn must not outlive this call
                raise
        finally:
            if sender is not None:
                sender.asked.remove(envelope)
            if lender is not None:
                lender.borrowers.remove(envelope)
        if envelope.error is not None:
            reraise(envelope.error)
        assert envelope.result is not None
        return envelope.result


def _refuse_deadlock(envelope: Envelope) -> None:
    """Follow who waits for whom, and refuse an envelope that leads back to its sender."""
    run, held = current_run(), set()
    while isinstance(run, RunView):
        if run.agent is not None:
            held.add((store_of(run.turn.spec, run.turn.plan), run.thread_id))
        run = run.parent
    wanted, seen = [envelope] if held else [], set()
    while wanted:
        one = wanted.pop()
        if (one.agent.store, one.thread_id) in held:
            raise ThreadBusyError(
                f"A turn on thread {one.thread_id!r} asked its own thread, directly or through "
                "others, and would wait for itself. Use `tell`, which does not wait."
            )
        actor = one.supervisor.actors.get(one.thread_id)
        if actor is not None and actor.current is not None and actor not in seen:
            seen.add(actor)
            wanted += actor.current.asked
