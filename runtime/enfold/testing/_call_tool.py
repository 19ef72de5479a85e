"""Calling one tool in a real run, with no model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from .._api.middleware import Middleware, ModelFlow, Update
from .._api.requests import ModelRequest
from .._api.run import CALLER, Run
from .._api.tool import Tool
from .._run.tools import as_tool
from .._values.ids import random_hex
from .._values.state import State
from ..agent import Agent
from ..events import Interrupt, Progress, ToolEnd
from ..messages import AssistantMessage, ToolCall, ToolMessage
from ._models import ScriptedModel


class ToolOutcome(Struct, frozen=True):
    """What a call did. `result` is what the model would get, and None if the call has paused."""

    result: ToolMessage | None
    state: Mapping[str, Any]
    progress: list[Any]
    interrupts: Sequence[Interrupt]

    @property
    def text(self) -> str:
        """The text of the result."""
        if self.result is None:
            questions = [one.payload for one in self.interrupts]
            raise AssertionError(f"The call has no result. Its open questions: {questions}")
        return self.result.text


async def call_tool(
    tool: Tool | Callable[..., Any] | str,
    args: Mapping[str, Any] | None = None,
    *,
    agent: Agent[Any, Any] | None = None,
    context: Any = None,
    state: Mapping[str, Any] | None = None,
    caller: str | None = None,
    thread_id: str | None = None,
    answers: Iterable[Any] = (),
) -> ToolOutcome:
    """Call a tool as a model would, so that it gets a `Run`. What it raises is raised here.

    Args:
        tool: A tool or a function; or the name of one of the tools of `agent`.
        agent: Gives the run its middleware, schemas and store. Its model is not asked to reply.
        caller: What `run.caller` is, as behind routes that have an `identity`.
        thread_id: By default the call has a new thread, which is deleted afterwards.
        answers: For the questions with which the call pauses, in the order in which it asks.
    """
    if agent is None and isinstance(tool, str):
        raise TypeError(f"To call {tool!r} by its name, pass the agent that has it as agent=.")
    agent = agent or Agent(ScriptedModel([]))
    tools = agent.tools
    if not isinstance(tool, str):
        tool = as_tool(tool)
        if tool.name not in agent.runner.plans.plain.tools:
            tools = (*tools, tool)
        tool = tool.name
    call = ToolCall(f"call_{random_hex(8)}", tool, dict(args or {}))
    middleware = [_OneCall(call), *agent.middleware]
    agent = agent.replace(tools=tools, middleware=middleware, output_type=None)

    thread, unused = thread_id or f"call_tool-{random_hex(8)}", [*answers]
    result, progress = None, []
    token = CALLER.set(caller)
    try:
        async with agent:
            stream = agent.stream(f"Call {tool}.", thread_id=thread, context=context, state=state)
            while True:
                async with stream as events:
                    async for event in events:
                        if isinstance(event, Progress):
                            progress.append(event.data)
                        elif isinstance(event, ToolEnd):
                            result = event.result
                ended = events.result
                if not (ended.interrupts and unused):
                    break
                given = {one.id: unused.pop(0) for one in ended.interrupts if unused}
                stream = agent.stream_resume(thread, given, context=context)
    finally:
        CALLER.reset(token)
        if thread_id is None:
            await agent.threads.delete(thread)
    if unused:
        raise AssertionError(f"{tool} asked no question for these answers: {unused}")
    return ToolOutcome(result, ended.state, progress, ended.interrupts)


class _OneCall(Middleware):
    """Replies in the model's place, and ends the run before its second round."""

    def __init__(self, call: ToolCall) -> None:
        self._call = call

    def before_model(self, state: State, run: Run) -> Update:
        return {"jump_to": "end"} if run.step > 1 else None

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        yield AssistantMessage("", [self._call])
