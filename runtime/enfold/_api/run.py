"""`Run`: what hooks and tools know of the run that they are in, and what they can do to it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .._run.pauses import Asker
from .._support.connections import C
from ..errors import MiddlewareError
from ..events import Interrupt, Progress

if TYPE_CHECKING:
    from .._run.turn import Turn
    from .._values.state import State
    from ..agent import Agent
    from ..messages import ToolCall, Usage
    from .middleware import Hook, Middleware
    from .tool import Tool

CURRENT: ContextVar[Run | None] = ContextVar("enfold.run", default=None)
CALLER: ContextVar[str | None] = ContextVar("enfold.caller", default=None)


def current_run() -> Run | None:
    """The run that this code is inside, if any."""
    run = CURRENT.get()
    return None if run is None or run._turn.over else run


class Run:
    """One run of an agent. Each tool call has its own `Run`, a view of the same run."""

    __slots__ = ("__weakref__", "_asker", "_inner_ran", "_turn")

    _in_body = False  # whether this is a tool call whose function is running

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._inner_ran = False  # whether the call that the current wrap hooks surround was made
        self._asker: Asker | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def id(self) -> str:
        """Unique to the run, and the same after a pause or a crash."""
        return self._turn.id

    @property
    def thread_id(self) -> str | None:
        return self._turn.thread_id

    @property
    def agent(self) -> Agent[Any] | None:
        """None around a wrapped function, or a `model.ask` outside any run."""
        return self._turn.agent

    @property
    def context(self) -> Any:
        """What the caller passed as `context`. It is never stored."""
        return self._turn.context

    @property
    def caller(self) -> str | None:
        """Behind routes that have an `identity`, who sent the request."""
        return self._turn.caller

    @property
    def state(self) -> State:
        return self._turn.state

    @property
    def tools(self) -> Mapping[str, Tool]:
        return MappingProxyType(self._turn.tools)

    @property
    def middleware(self) -> Sequence[Middleware]:
        """All of this run's middleware: scoped, inherited, the agent's and per-call."""
        return self._turn.plan.middleware

    @property
    def inherited(self) -> Sequence[Middleware]:
        """The middleware that came down from the parent run, with those that they wrap."""
        return self._turn.plan.inherited

    @property
    def hooks(self) -> Mapping[str, Sequence[Hook]]:
        """This run's hooks of each kind, in the order in which they run."""
        return MappingProxyType(self._turn.plan.hooks)

    @property
    def usage(self) -> Usage:
        """Tokens so far, with those of side calls and nested runs."""
        return self._turn.usage

    @property
    def step(self) -> int:
        """The round that the run is in, from 1. It is 0 before the first."""
        return self._turn.step

    @property
    def parent(self) -> Run | None:
        """The run that this one was started inside."""
        return self._turn.parent

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    def streaming(self) -> bool:
        return self._turn.narrator is not None

    @property
    def streamed_tokens(self) -> int:
        """An estimate of what models have streamed to this run, to count a reply that is cut."""
        narrator = self._turn.narrator
        return 0 if narrator is None else narrator.tokens

    @property
    def answered(self) -> Sequence[Interrupt]:
        """In a resumed tool call, its hooks' questions whose answers no hook has read yet."""
        return ()

    def _has_asked(self, id: str) -> bool:
        return False

    @property
    def tool_call(self) -> ToolCall | None:
        """In a tool or a tool hook, the call as the model made it."""
        return None

    @property
    def idempotency_key(self) -> str:
        """Unique to a tool call, and the same across its retries, pauses and crashes."""
        return f"{self.id}:{self.step}"

    @property
    def locals(self) -> dict[Any, Any]:
        """Scratch space, lost at a pause. A middleware keys its part by `self` or its id."""
        turn = self._turn
        if turn.locals is None:
            turn.locals = {}
        return turn.locals

    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Change the state, with the keys that a node hook may return.

        A tool call sees its own changes at once. The rest of the run sees them when all calls
        of the reply are done, merged in call order. Around a `run_alone` call, where calls take
        turns, each also sees the changes of those before it.
        """
        self._update({**(changes or {}), **more})

    def _update(self, changes: dict[str, Any]) -> None:
        self._turn.update(changes)

    def keep(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set state keys for good, as a count of what was spent needs.

        Unlike those of `update`, the values take effect at once, even in a tool call, and are
        stored even if the run then pauses, fails or is cancelled. No guard sees them first.
        """
        self._turn.keep({**(changes or {}), **more})

    async def emit(self, data: Any) -> None:
        """Send a `Progress` event, if the run is streamed."""
        if (narrator := self._turn.narrator) is not None:
            await narrator.send(Progress(data))

    def interrupt(
        self,
        payload: Any = None,
        *,
        key: str | None = None,
        answer_type: Any = None,
        validate: Callable[[Any], object] | None = None,
    ) -> Any:
        """Pause the run with a question; once it is resumed, return the answer.

        The hook or tool call then runs again from its start. A function's questions are told
        apart by their order, or by `key`.
        `answer_type` is a type or a JSON Schema. If `validate` raises
        `ValueError` for an answer, the run pauses again with that as the interrupt's `error`.
        """
        source = sys._getframe(1).f_code.co_qualname.rpartition("<locals>.")[2]
        return self._ask().one(self, payload, key, source, answer_type, validate)

    def forward(self, interrupts: Sequence[Interrupt]) -> dict[str, Any]:
        """Pause with another run's questions, then return the answers given, by their ids."""
        return self._ask().forward(self, interrupts)

    def _ask(self) -> Asker:
        turn = self._turn
        outside = turn.plan.call_agent is not None and not turn.looping
        place = "agent" if outside else f"{turn.step}:{turn.phase}:{turn.hook}"
        if self._asker is None or self._asker.place != place:
            self._asker = Asker(place, shared=not turn.hook)
        return self._asker

    def connection(self, key: Hashable, make: Callable[[], C]) -> C:
        """A shared pool, made on first use and closed with the open agent, or else the run."""
        return self._turn.connections.get(key, make)

    def resource(self, middleware: Middleware) -> Any:
        """What that middleware's `lifespan` yielded."""
        try:
            return self._turn.resources[id(middleware)]
        except KeyError:
            raise MiddlewareError(
                f"No lifespan of {middleware.name} is open. If it is bound to a model that "
                "another middleware calls, list that model in the other's `models`."
            ) from None
