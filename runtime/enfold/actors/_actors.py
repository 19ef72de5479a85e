"""`Actors`: the ways to send a message to a thread, and to follow or stop its turn."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from copy import copy
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, Literal, Self, TypedDict, Unpack, get_args

from msgspec import Struct

from .._api.middleware import Middleware
from .._api.requests import OutputT, RunResult
from .._journal.journal import check_thread_id
from .._journal.mail import Mail
from .._launch.runner import describe, new_messages
from .._run.spec import RunSpec
from .._values.input import Input
from ..agent import Agent
from ..stores._mail import OnBusy
from . import _control
from ._envelopes import Waiter, work_of
from ._errors import ActorsClosedError
from ._event_log import Place
from ._hosting import Hosting, hosting
from ._replica import Replica, Settings
from ._reports import Failure
from ._sending import Draft
from ._turn_events import TurnEvents
from ._waiting import asking, outcome_of, until_done

MAX_KEY = 1024


class Receipt(Struct, frozen=True):
    """A message has been stored. `due` is when a timer goes off, in seconds since the epoch."""

    id: str
    thread_id: str
    due: float | None = None


class _Options(TypedDict, total=False):
    context: Any
    middleware: Iterable[Middleware]
    on_busy: OnBusy | None
    key: str | None


class ResumeOptions(_Options, total=False):
    by: str | None
    detach: bool


class SendOptions(_Options, total=False):
    state: Mapping[str, Any] | None
    discard_pause: bool


class AskOptions(SendOptions, total=False):
    detach: bool


class Actors(Generic[OutputT]):
    """Gives each of an agent's threads a mailbox in its store: `async with Actors(agent)`.

    Any number of processes may open the actors of one agent on one store. Each of them runs
    waiting mail, and takes over the turns of those that have died.

    Args:
        on_busy: What a message does on a busy thread: "queue", "reject", "interrupt" the running
            turn, or "steer" it.
        mailbox_size: The waiting messages of one thread, and also its timers.
        max_pending: The waiting and running messages of all threads.
        on_full: Past those two, whether the sender has to "wait", or the message is "reject"ed.
        max_running: The turns that run at once in this process.
        on_error: Gets a `Failure` for each told message that does not finish. Else it is logged.
        max_restarts: How often a told turn that fails goes on from its journal.
        restart_delay: Seconds before the first restart. It doubles for each further one.
        shutdown_timeout: Seconds that leaving the block waits for turns, before it cuts them off.
        context_factory: Makes a turn's context from its `Mail`, when the sender's is not at hand.
    """

    def __init__(
        self,
        agent: Agent[OutputT, Any],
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
        context_factory: Callable[[Mail], Any] | None = None,
    ) -> None:
        if min(mailbox_size, max_pending, max_running) < 1:
            raise ValueError("mailbox_size, max_pending and max_running start at 1.")
        if min(max_restarts, restart_delay, shutdown_timeout or 0) < 0:
            raise ValueError("max_restarts, restart_delay and shutdown_timeout start at 0.")
        if on_full not in ("wait", "reject"):
            raise ValueError(f'on_full is "wait" or "reject", not {on_full!r}.')
        self.agent, self.context_factory = agent, context_factory
        self._on_busy, self._shutdown_timeout = _checked_policy(on_busy), shutdown_timeout
        self._settings = Settings(
            mailbox_size,
            max_pending,
            max_running,
            on_full == "wait",
            on_error,
            max_restarts,
            restart_delay,
            context_factory,
        )
        self._host: Hosting | None = None
        self._block: AbstractAsyncContextManager[None] | None = None

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("These actors are open already. Share them, and enter them once.")
        self._block = self._hold()
        await self._block.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        assert self._block is not None
        return await self._block.__aexit__(*exc_info)

    @asynccontextmanager
    async def _hold(self) -> AsyncIterator[None]:
        try:
            opening = hosting(self.agent, self._settings, self._shutdown_timeout)
            async with self.agent, opening as self._host:
                yield
        finally:
            self._host = self._block = None

    @property
    def is_open(self) -> bool:
        """Whether their `async with` block has been entered, and not yet left."""
        return self._host is not None

    @property
    def active(self) -> list[str]:
        """The threads that have a turn in this process, or wait here for one."""
        return [*self._host.supervisor.actors] if self._host else []

    # Sending

    async def tell(
        self,
        thread_id: str,
        input: Input,
        *,
        delay: float | timedelta | None = None,
        at: float | datetime | None = None,
        **options: Unpack[SendOptions],
    ) -> Receipt:
        """Send a message, and return once it is stored.

        The options are those of `agent.run`, and `on_busy` for this message alone. A `key` that
        the thread has had within a day gives the same receipt, and sends nothing. With `delay` in
        seconds, or `at`, the message is a timer.
        """
        draft = self._message(thread_id, input, **options)
        draft.due, sender = _due(delay, at), self._open().sender
        async with sender.in_order(draft):
            row = await sender.post(await sender.envelope(draft))
        return Receipt(row.id, thread_id, row.due or None)

    async def ask(
        self, thread_id: str, input: Input, **options: Unpack[AskOptions]
    ) -> RunResult[OutputT]:
        """Send a message and wait for its turn to end.

        Cancelling the call cancels that turn, unless `detach` is true.
        """
        return await self._ask(self._message(thread_id, input, asked=True, **options))

    async def resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunResult[OutputT]:
        """`agent.resume`, through the mailbox. It never interrupts or steers a running turn."""
        return await self._ask(self._answers(thread_id, answers, **options))

    def stream(
        self, thread_id: str, input: Input, **options: Unpack[AskOptions]
    ) -> TurnEvents[OutputT]:
        """`ask`, as events: `async with actors.stream(...) as events`."""
        draft = self._message(thread_id, input, asked=True, **options)
        return TurnEvents(partial(self._stream, draft))

    def stream_resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> TurnEvents[OutputT]:
        """`resume`, as events."""
        return TurnEvents(partial(self._stream, self._answers(thread_id, answers, **options)))

    # Following and stopping, from any process

    async def result(self, id: str) -> RunResult[OutputT]:
        """Wait for the outcome of the message with that receipt's id. Raise its error, if any."""
        host = self._open()
        async with _control.following(host, None, id) as (replica, waiter):
            assert waiter is not None
            await until_done(waiter)
            return await outcome_of(replica, waiter)

    def attach(
        self, thread_id: str, *, after: str | None = None, turn: str | None = None
    ) -> TurnEvents[OutputT]:
        """The events of the thread's running turn: `async with actors.attach(...) as events`.

        They start at the turn's start, or `after` the `cursor` of earlier events. `turn` is the id
        of a receipt, to follow that message. Leaving or lagging does not affect the turn.
        """
        check_thread_id(thread_id)
        place = Place(turn or "") if after is None else Place.parse(after)
        if turn not in (None, place.turn):
            raise ValueError("The cursor is one of another turn. Give `after` or `turn`, not both.")
        host = self._open()
        return TurnEvents(lambda at: _control.following(host, thread_id, at.turn), place)

    async def cancel(self, thread_id: str, *, turn: str | None = None, queued: bool = True) -> bool:
        """Stop the thread's turn and, if `queued`, drop its waiting mail. Timers stay.

        With `turn`, the id of a receipt, stop that one message or timer and nothing else. Return
        whether there was anything to stop. By then it has ended, with a `TurnCancelledError`.
        """
        check_thread_id(thread_id)
        return await _control.cancel(self._open(), thread_id, turn, queued)

    async def retry(
        self, id: str, *, context: Any = None, middleware: Iterable[Middleware] = ()
    ) -> Receipt:
        """Run a message that is parked or stuck, given the context and middleware that it needs."""
        spec = describe(context=context, middleware=middleware)
        row = await _control.retry(self._open(), id, self._for_actor(spec))
        return Receipt(row.id, row.thread_id, row.due or None)

    async def timers(self, thread_id: str | None = None, *, limit: int = 100) -> Sequence[Mail]:
        """The timers that have yet to go off, the soonest first."""
        return await self.agent.threads.timers(thread_id, agent=self.agent.name, limit=limit)

    async def drain(self) -> None:
        """Wait until no mail is left in any process, but for what is not due or cannot run."""
        host = self._open()
        if work_of(host.replica.host.id) is not None:
            raise RuntimeError("A turn that calls drain would wait for itself. Call it outside.")
        await host.drain()

    def _replica(self) -> Self:
        """Unopened actors with the same settings, which never cut a turn off as they close."""
        replica = copy(self)
        replica._host = replica._block = replica._shutdown_timeout = None
        return replica

    def _open(self) -> Hosting:
        if self._host is None:
            raise ActorsClosedError("Use actors inside `async with Actors(agent) as actors:`.")
        return self._host

    def _message(
        self,
        thread_id: str,
        input: Input,
        *,
        context: Any = None,
        middleware: Iterable[Middleware] = (),
        on_busy: OnBusy | None = None,
        key: str | None = None,
        state: Mapping[str, Any] | None = None,
        discard_pause: bool = False,
        asked: bool = False,
        detach: bool = False,
        replaces: bool = False,
    ) -> Draft:
        messages, state = new_messages(input), dict(state or {})
        spec = describe(messages, thread_id, state, discard_pause, None, context, middleware)
        if replaces:
            spec, on_busy = spec.replace(replaces=True), "interrupt"
        policy = _checked_policy(on_busy or self._on_busy)
        return Draft(self._for_actor(spec), policy, _checked_key(key), 0.0, asked, detach)

    def _answers(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None,
        *,
        context: Any = None,
        middleware: Iterable[Middleware] = (),
        on_busy: OnBusy | None = None,
        key: str | None = None,
        by: str | None = None,
        detach: bool = False,
    ) -> Draft:
        rejects = _checked_policy(on_busy or self._on_busy) == "reject"
        spec = describe((), thread_id, None, False, answers, context, middleware, by)
        policy: OnBusy = "reject" if rejects else "queue"
        return Draft(self._for_actor(spec), policy, _checked_key(key), 0.0, True, detach)

    def _for_actor(self, spec: RunSpec) -> RunSpec:
        """The sender's identity and scope travel, since the scope may hold a guard.

        An actor is a peer with a thread of its own, so it inherits nothing from a sender's run.
        """
        own = self._open().replica.scoped
        scoped = (*own, *(one for one in spec.scoped if one not in own))
        return spec.replace(scoped=scoped, parent=None, inherited=())

    async def _ask(self, draft: Draft) -> RunResult[OutputT]:
        host = self._open()
        async with asking(host.supervisor, host.sender, draft) as waiter:
            await until_done(waiter)
        return await outcome_of(host.replica, waiter)

    @asynccontextmanager
    async def _stream(self, draft: Draft, place: Place) -> AsyncIterator[tuple[Replica, Waiter]]:
        host, pacer = self._open(), None if draft.detach else place
        async with asking(host.supervisor, host.sender, draft, pacer) as waiter:
            yield host.replica, waiter


def _checked_policy(on_busy: OnBusy) -> OnBusy:
    if on_busy not in get_args(OnBusy):
        raise ValueError(f"on_busy is one of {', '.join(get_args(OnBusy))}, not {on_busy!r}.")
    return on_busy


def _checked_key(key: str | None) -> str | None:
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= MAX_KEY):
        raise ValueError(f"A key is a string of 1 to {MAX_KEY} characters.")
    return key


def _due(delay: float | timedelta | None, at: float | datetime | None) -> float:
    """0 for a message that is due at once."""
    if delay is not None and at is not None:
        raise ValueError("A timer has one time. Give delay or at, not both.")
    if isinstance(at, datetime):
        if at.utcoffset() is None:
            raise ValueError("`at` needs a time zone, as datetime.now(UTC) has.")
        at = at.timestamp()
    now = time.time()
    if at is None:
        at = now + (delay.total_seconds() if isinstance(delay, timedelta) else delay or 0)
    if not at < now + 100 * 365 * 86400:
        raise ValueError("`at` and `delay` are in seconds, and reach a hundred years at most.")
    return math.ceil(at * 1000) / 1000 if at > now else 0.0
