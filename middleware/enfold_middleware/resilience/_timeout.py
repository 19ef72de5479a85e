"""Time limits. A timeout is a cancel scope around a `yield`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import anyio

from enfold import (
    AgentFlow,
    AgentRequest,
    AssistantMessage,
    Countdown,
    Delta,
    Emit,
    Model,
    ModelFlow,
    ModelRequest,
    ToolCallDelta,
    ToolFlow,
    ToolRequest,
    WrappedModel,
)

from .._options import check_numbers
from .._tool_names import ForTools, name_of
from ._errors import ModelTimeoutError, RunTimeoutError, ToolTimeoutError


class Timeout(ForTools):
    """Limit how many seconds a call or a run may take.

    An attempt's time starts anew with each retry, and stops while it waits for a `RateLimit`.

    Args:
        model: For each attempt on a model.
        tool: For each attempt on a tool. A dict gives tools their own, with "*" for the rest.
        run: For a whole run. This time never stops.
        idle: For the silence in a model's stream.
    """

    def __init__(
        self,
        *,
        model: float | None = None,
        tool: float | Mapping[Any, float | None] | None = None,
        run: float | None = None,
        idle: float | None = None,
        check_names: bool = True,
    ) -> None:
        per_tool = tool if isinstance(tool, Mapping) else {"*": tool}
        self._per_tool = {name_of(one): seconds for one, seconds in per_tool.items()}
        check_numbers(model=model, run=run, idle=idle)
        for seconds in per_tool.values():
            check_numbers(tool=seconds)
        self._model, self._run, self._idle = model, run, idle
        self._used = {
            "wrap_agent": bool(run),
            "wrap_model_attempt": bool(model or idle),
            "wrap_tool_attempt": any(per_tool.values()),
        }
        if not any(self._used.values()):
            raise ValueError("Timeout would limit nothing. Give model, tool, run or idle.")
        super().__init__(self._per_tool, check_names)

    def uses(self, hook: str) -> bool:
        return self._used.get(hook, True)

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        with anyio.move_on_after(self._run):
            yield request
            return
        raise RunTimeoutError(f"The run did not finish within {self._run:g} s.")

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        model = request.model
        is_streamed = request.run.streaming and request.purpose == "reply" and not model.batched
        if self._idle and is_streamed:
            request = request.replace(model=_IdleTimeoutModel(model, self._idle))
        countdown = Countdown(request, self._model or math.inf)
        with countdown, countdown.scope:
            yield request
            return
        raise ModelTimeoutError(f"{model.id}: No reply within {self._model:g} s.", model=model.id)

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        name = request.tool_call.name
        seconds = self._per_tool.get(name, self._per_tool.get("*")) or math.inf
        countdown = Countdown(request, seconds)
        with countdown, countdown.scope:
            yield request
            return
        raise ToolTimeoutError(
            f"{name} was stopped after {seconds:g} s. Whether it had its effect is unknown."
        )


class _IdleTimeoutModel(WrappedModel):
    """A model whose deltas are timed at the source, before any hook or reader can delay them."""

    changes_replies = False

    def __init__(self, model: Model, seconds: float) -> None:
        super().__init__(model)
        self._seconds = seconds

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        async def pass_on(delta: Delta | ToolCallDelta) -> None:
            scope.deadline = math.inf  # a slow reader is no fault of the model's
            if emit is not None:
                await emit(delta)
            scope.deadline = anyio.current_time() + self._seconds

        with anyio.move_on_after(self._seconds) as scope:
            return await super().generate(request, pass_on)
        raise ModelTimeoutError(
            f"{self.id}: The stream was silent for {self._seconds:g} s.", model=self.id
        )
