"""The `Run` that hooks get: a view of a `Turn`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from datetime import timedelta
from types import MappingProxyType
from typing import Any

from .._api.middleware import Hook, Middleware
from .._api.model import dispatch
from .._api.requests import ModelRequest
from .._api.run import AgentSettings, Run
from .._api.tool import Tool
from .._journal.child import ChildJournal
from .._support.connections import C
from .._values.state import State
from ..errors import MiddlewareError
from ..events import Interrupt, Progress
from ..messages import AssistantMessage, ToolCall, Usage
from ..models import Model, resolve_model
from .questions import Questions
from .tools import as_tool
from .turn import Turn


class RunView(Run):
    """`Run` documents the members. Those that it lacks are for the loop."""

    may_pause = True  # false once the call that the current wrap hooks surround has been made
    in_agent_hooks = False  # whether `wrap_agent` hooks are running, and not the loop inside them
    in_tool_body = False
    _questions: Questions | None = None

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    @property
    def id(self) -> str:
        return self.turn.id

    @property
    def thread_id(self) -> str | None:
        return self.turn.spec.thread_id

    @property
    def agent(self) -> AgentSettings | None:
        return self.turn.plan.agent

    @property
    def context(self) -> Any:
        return self.turn.context

    @property
    def caller(self) -> str | None:
        return self.turn.spec.caller

    @property
    def state(self) -> State:
        return self.turn.conversation.state

    @property
    def tools(self) -> Mapping[str, Tool]:
        return MappingProxyType(self.turn.calls.tools)

    @property
    def middleware(self) -> Sequence[Middleware]:
        return self.turn.plan.middleware

    @property
    def inherited(self) -> Sequence[Middleware]:
        return self.turn.plan.inherited

    @property
    def hooks(self) -> Mapping[str, Sequence[Hook]]:
        return MappingProxyType(self.turn.plan.hooks)

    @property
    def usage(self) -> Usage:
        return self.turn.usage

    @property
    def step(self) -> int:
        return self.turn.cursor.step

    @property
    def parent(self) -> Run | None:
        return None if self.turn.parent is None else self.turn.spec.parent

    @property
    def ended(self) -> bool:
        return self.turn.ended

    @property
    def streaming(self) -> bool:
        return self.turn.streamer is not None

    @property
    def streamed_tokens(self) -> int:
        return 0 if self.turn.streamer is None else self.turn.streamer.tokens

    @property
    def tool_call(self) -> ToolCall | None:
        return None

    @property
    def answered(self) -> Sequence[Interrupt]:
        return ()

    @property
    def idempotency_key(self) -> str:
        return f"{self.id}:{self.step}"

    @property
    def locals(self) -> dict[Any, Any]:
        return self.turn.locals

    @property
    def result_notes(self) -> dict[Any, str]:
        raise MiddlewareError("Only a tool call has result_notes. Use them in a tool or its hooks.")

    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self.turn.update({**(changes or {}), **more})

    def keep(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self.turn.conversation.keep({**(changes or {}), **more})

    async def emit(self, data: Any) -> None:
        if self.turn.streamer is not None:
            await self.turn.streamer.send(Progress(data))

    def interrupt(
        self,
        payload: Any = None,
        *,
        key: str | None = None,
        answer_type: Any = None,
        validate: Callable[[Any], object] | None = None,
        expires_in: float | timedelta | None = None,
        default: Any = None,
    ) -> Any:
        source = sys._getframe(1).f_code.co_qualname.rpartition("<locals>.")[2]
        ask = self.questions().ask
        return ask(self, payload, key, source, answer_type, validate, expires_in, default)

    def forward(self, interrupts: Sequence[Interrupt]) -> dict[str, Any]:
        return self.questions().forward(self, interrupts)[0]

    def connection(self, key: Hashable, make: Callable[[], C]) -> C:
        return self.turn.connections.get(key, make)

    def resource(self, middleware: Middleware) -> Any:
        try:
            return self.turn.resources[id(middleware)]
        except KeyError:
            raise MiddlewareError(
                f"No lifespan of {middleware.name} is open. If it is bound to a model that "
                "another middleware calls, list that model in the other's `models`."
            ) from None

    def questions(self) -> Questions:
        """Those of the place where the run is now. The place is the same after a resume."""
        cursor = self.turn.cursor
        place = "agent" if self.in_agent_hooks else f"{cursor.step}:{cursor.phase}:{cursor.hook}"
        if self._questions is None or self._questions.place != place:
            self._questions = Questions(place, shared=not cursor.hook)
        return self._questions

    def has_asked(self, id: str) -> bool:
        """Whether the question was asked here before the run was resumed."""
        return False

    def enter_loop(self) -> Questions | None:
        """Leave the `wrap_agent` hooks for the loop. Give what this returns to `leave_loop`."""
        outer, self._questions = self._questions, None
        self.may_pause, self.in_agent_hooks = True, False
        return outer

    def leave_loop(self, outer: Questions | None) -> None:
        self._questions, self.may_pause, self.in_agent_hooks = outer, False, True

    def _is_on_this_loop(self) -> bool:
        return self.turn.os_thread == threading.get_ident()

    def _is_stored_in_parent(self) -> bool:
        journal = self.turn.journal
        return isinstance(journal, ChildJournal) and journal.is_stored

    def _attempt(self, request: ModelRequest) -> Awaitable[AssistantMessage]:
        if not isinstance(request.model, Model):  # such as a LangChain chat model
            return dispatch(request.replace(model=resolve_model(request.model)))
        return self.turn.plan.attempt_model(request)

    def _model_named(self, name: str) -> Model:
        return resolve_model(name)

    def _as_tool(self, item: Any) -> Tool:
        return as_tool(item)
