"""One message to an actor, from being sent until its outcome is known."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import anyio

from .._api.requests import RunResult
from .._api.scope import SCOPED
from .._journal.journal import check_thread_id
from .._launch.runner import PreparedRun
from .._run.inbox import Inbox
from .._run.spec import RunSpec
from .._run.streamer import Streamer
from ..agent import Agent
from ..errors import StoreError, ThreadPausedError
from ..messages import Message

if TYPE_CHECKING:
    from ._supervisor import Supervisor

OnBusy = Literal["queue", "reject", "interrupt", "steer"]


def checked_policy(on_busy: OnBusy) -> OnBusy:
    if on_busy not in get_args(OnBusy):
        raise ValueError(f"on_busy is one of {', '.join(get_args(OnBusy))}, not {on_busy!r}.")
    return on_busy


class Slot:
    """One of the `max_running` places. A turn that asks another actor shares its own."""

    holders = 0


class Envelope:
    """The spec of a run, with what the supervisor knows of its delivery."""

    told = False  # whether it came by `tell`, so that nobody waits for the outcome
    streamer: Streamer | None = None
    variables: Context | None = None  # those of a sender that waits, outside any run
    sender: Envelope | None = None  # the turn of another actor that waits for this one
    lender: Envelope | None = None  # the nearest such turn under the same supervisor
    slot: Slot | None = None  # while its turn runs
    lent = False  # whether another turn is running in its slot
    begun = False  # whether its turn has got as far as a model call
    restarts = 0
    stopped = ""  # why it was cancelled
    scope: anyio.CancelScope | None = None  # while it has a task
    result: RunResult[Any] | None = None
    error: Exception | None = None
    supervisor: Supervisor
    done: anyio.Event

    def __init__(self, agent: Agent[Any], spec: RunSpec, on_busy: OnBusy) -> None:
        self.thread_id = cast(str, spec.thread_id)
        check_thread_id(self.thread_id)
        self.agent, self.spec, self.on_busy = agent, spec, checked_policy(on_busy)
        self.messages = [*spec.messages]
        self.asked: list[Envelope] = []  # what this turn waits for, from other actors
        self.borrowers: list[Envelope] = []  # the envelopes whose `lender` this is
        self.joined: list[Envelope] = []  # what was steered into this turn
        # Prepared now, so that a bad context or hook is the sender's error.
        self._run = PreparedRun(agent.runner, spec)

    def can_join(self, running: Envelope) -> bool:
        """A message must not be handled with another sender's permissions, or past its guards."""
        mine, theirs = self.spec, running.spec
        return (
            self.on_busy in ("steer", "interrupt")
            and not (mine.state or self.streamer)
            and mine.caller == theirs.caller
            and (mine.scoped, mine.middleware) == (theirs.scoped, theirs.middleware)
            and (mine.context is theirs.context or (mine.context == theirs.context) is True)
        )

    def interrupts(self, running: Envelope) -> bool:
        """A turn that has yet to record its message is joined instead, so that both are kept."""
        starting = running.messages and not running.begun
        return self.on_busy == "interrupt" and not (starting and self.can_join(running))

    async def run(self, fetch_steered: Callable[[], list[Message]]) -> RunResult[Any]:
        SCOPED.set(tuple(self.spec.scoped))  # for the runs that this one starts
        result: RunResult[Any] = await self._run.run(self.streamer, Inbox(fetch_steered))
        return result

    def prepare_restart(self, error: Exception) -> bool:
        """Get ready to go on from the journal, or to start over. False if neither is safe."""
        failed, spec = self._run, self._run.spec
        if failed.has_held_thread and isinstance(error, StoreError | ThreadPausedError):
            return False
        if failed.is_recorded:
            spec = spec.replace(messages=(), state=None, answers=None)
        self._run = PreparedRun(self.agent.runner, spec)
        self.restarts += 1
        return True
