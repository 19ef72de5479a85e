"""One message to an actor, from being sent until its outcome is known."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import Context
from typing import TYPE_CHECKING, Any, Literal, get_args

import anyio

from .._api.requests import RunResult
from .._api.run import CALLER, CURRENT, Run
from .._api.scope import SCOPED
from .._journal.journal import check_thread_id
from .._loop.lifecycle import resume, start
from ..errors import StoreError, ThreadPausedError

if TYPE_CHECKING:
    from .._api.middleware import Middleware
    from .._run.streaming import Narrator
    from .._run.turn import Turn
    from ..agent import Agent
    from ..messages import Message
    from ._supervisor import Supervisor

OnBusy = Literal["queue", "reject", "interrupt", "steer"]


def checked_policy(on_busy: OnBusy) -> OnBusy:
    if on_busy not in get_args(OnBusy):
        raise ValueError(f"on_busy is one of {', '.join(get_args(OnBusy))}, not {on_busy!r}.")
    return on_busy


class Slot:
    """One of the `max_running` places. A turn that asks another actor shares its own."""

    holders = 0


class Letter:
    """With `messages`, it starts a turn. Without, it resumes the thread with `answers`."""

    told = False  # whether it came by `tell`, so that nobody waits for the outcome
    narrator: Narrator | None = None
    variables: Context | None = None  # those of a sender that waits, outside any run
    asker: Letter | None = None  # the turn of another actor that waits for this one
    lender: Letter | None = None  # the nearest such turn under the same supervisor
    slot: Slot | None = None  # while its turn runs
    lent = False  # whether another turn is running in its slot
    begun = False  # whether its turn has got as far as a model call
    restarts = 0
    stopped = ""  # why it was cancelled
    scope: anyio.CancelScope | None = None  # while it has a task
    result: RunResult[Any] | None = None
    error: Exception | None = None
    _attempt: tuple[list[Message], list[Message]] | None = None
    supervisor: Supervisor
    done: anyio.Event

    def __init__(
        self,
        agent: Agent[Any],
        thread_id: str,
        on_busy: OnBusy,
        outer_scope: tuple[Middleware, ...],
        context: Any,
        middleware: Iterable[Middleware],
        *,
        messages: list[Message] | None = None,
        state: Mapping[str, Any] | None = None,
        discard_pause: bool = False,
        answers: Mapping[str, Any] | None = None,
    ) -> None:
        check_thread_id(thread_id)
        self.agent, self.thread_id, self.on_busy = agent, thread_id, checked_policy(on_busy)
        self.context, self.middleware = context, tuple(middleware)
        self.messages, self.state = messages or [], dict(state or {})
        # Two context variables always travel: who the sender is, and its scope, with any guard.
        self.caller = CALLER.get()
        self.scoped = (*outer_scope, *(one for one in SCOPED.get() if one not in outer_scope))
        self.asked: list[Letter] = []  # what this turn waits for, from other actors
        self.borrowers: list[Letter] = []  # the letters whose `lender` this is
        self.joined: list[Letter] = []  # what was steered into this turn
        self._body: Callable[..., Awaitable[RunResult[Any]]] = start if messages else resume
        self._args = (messages, self.state, discard_pause) if messages else (answers,)
        self.turn = self._new_turn()  # now, so that a bad context or hook is the sender's error

    def _new_turn(self) -> Turn:
        # An actor is a peer with a thread of its own, so it inherits nothing from a sender's run.
        token, sender = SCOPED.set(self.scoped), CURRENT.set(None)
        try:
            return self.agent._turn(self.thread_id, self.context, self.middleware)
        finally:
            CURRENT.reset(sender)
            SCOPED.reset(token)

    def can_join(self, running: Letter) -> bool:
        """A message must not be handled with another sender's permissions, or past its guards."""
        return (
            self.on_busy in ("steer", "interrupt")
            and not (self.state or self.narrator)
            and self.caller == running.caller
            and (self.scoped, self.middleware) == (running.scoped, running.middleware)
            and (self.context is running.context or (self.context == running.context) is True)
        )

    def interrupts(self, running: Letter) -> bool:
        """A turn that has yet to record its message is joined instead, so that both are kept."""
        starting = running.messages and not running.begun
        return self.on_busy == "interrupt" and not (starting and self.can_join(running))

    def dropped(self) -> list[Message]:
        """The steered messages that a `wrap_agent` hook has just undone by starting over."""
        earlier, self._attempt = self._attempt, self.turn.attempt
        if earlier is None or earlier is self._attempt or not earlier[1]:
            return []
        return [message for letter in self.joined for message in letter.messages]

    async def play(self, inbox: Callable[[], list[Message]]) -> RunResult[Any]:
        SCOPED.set(self.scoped)
        self.turn.inbox, self.turn.narrator = inbox, self.narrator
        return await self.agent._conduct(self.turn, self._narrated)

    async def _narrated(self, run: Run) -> RunResult[Any]:
        result = await self._body(run, *self._args)
        if self.narrator is not None:
            await self.narrator.finish(run, result)
        return result

    def prepare_restart(self, error: Exception) -> bool:
        """Get ready to go on from the journal, or to start over. False if neither is safe."""
        journal = self.turn.journal
        if journal is not None:
            if isinstance(error, StoreError | ThreadPausedError):
                return False
            if self.turn.run_id and journal.saved.at.run == self.turn.run_id:
                self._body, self._args = resume, (None,)
        self.turn = self._new_turn()
        self.restarts += 1
        return True
