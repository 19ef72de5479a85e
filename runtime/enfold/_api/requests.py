"""What wrap hooks receive, and what a run returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, Unpack

from msgspec import Struct, field, structs
from typing_extensions import TypeVar

from ..events import Interrupt
from ..messages import NO_USAGE, Message, StopReason, ToolCall, Usage

if TYPE_CHECKING:
    from .._values.state import State
    from .model import Model
    from .output import OutputSchema
    from .run import Run
    from .tool import Tool
else:  # they import this module; yet `help` and `inspect.signature` resolve a struct's annotations
    OutputSchema = Run = Model = Tool = Any

OutputT = TypeVar("OutputT", default=Any)

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class _Request(Struct, frozen=True):
    run: Run

    @property
    def state(self) -> State:
        return self.run.state


class _ModelChanges(TypedDict, total=False):
    model: Model | str
    messages: list[Message]
    system_prompt: str | None
    tools: Iterable[Tool | Callable[..., Any]]
    output: OutputSchema | None
    settings: Mapping[str, Any]
    tool_choice: str | None
    hints: Mapping[str, Any]
    purpose: str


class ModelRequest(_Request, frozen=True):
    """One call to a model.

    `settings` override the model's own (`temperature`, `max_tokens`, ...). `tool_choice` is
    "auto", "none", "required" or a tool's name. `hints` are provider-neutral wishes, which an
    adapter renders or ignores. `purpose` is "reply" for the run's own calls, the only ones
    that stream.

    `messages` and `tools` are read-only, so make a new list:
    `request.replace(tools=[*request.tools, extra])`. A tool that is left out does not run, even if
    the model names it.
    """

    model: Model
    messages: list[Message]
    system_prompt: str | None = None
    tools: list[Tool] = field(default_factory=list)
    output: OutputSchema | None = None
    settings: Mapping[str, Any] = _EMPTY
    tool_choice: str | None = None
    hints: Mapping[str, Any] = _EMPTY
    purpose: str = "reply"

    def replace(self, **changes: Unpack[_ModelChanges]) -> Self:
        """A copy with some fields changed. It affects this call only, never the history."""
        if isinstance(name := changes.get("model"), str):
            changes["model"] = self.run._model_named(name)
        if "tools" in changes:
            changes["tools"] = [*map(self.run._as_tool, changes["tools"])]
        return structs.replace(self, **changes)


class _ToolChanges(TypedDict, total=False):
    tool_call: ToolCall
    tool: Tool | None


class ToolRequest(_Request, frozen=True):
    """One call to a tool. `tool` is None if the model named one that it was not offered.

    Do not change the call's `args` in place: use `tool_call.replace(args=...)`.
    """

    tool_call: ToolCall
    tool: Tool | None

    def replace(self, **changes: Unpack[_ToolChanges]) -> Self:
        """A copy with some fields changed. It affects this call only, never the history."""
        return structs.replace(self, **changes)


class _AgentChanges(TypedDict, total=False):
    messages: list[Message]


class AgentRequest(_Request, frozen=True):
    """One run. `messages` is its new input, which is empty when a run continues midway."""

    messages: list[Message]

    def replace(self, **changes: Unpack[_AgentChanges]) -> Self:
        """A copy with other input."""
        return structs.replace(self, **changes)


class _ResultChanges(TypedDict, Generic[OutputT], total=False):
    output: OutputT
    messages: list[Message]
    state: Mapping[str, Any]
    usage: Usage
    status: Literal["done", "incomplete", "paused"]
    interrupts: Sequence[Interrupt]
    thread_id: str | None
    stop_reason: StopReason | None


class RunResult(Struct, Generic[OutputT], frozen=True):
    """How a run ended. While it is paused, `output` is None.

    `messages` is the whole history, with the thread's earlier turns. `usage` covers this run,
    with the calls of its middleware and its nested agents. If `status` is "incomplete",
    `stop_reason` says why, and `output` has the text that was cut off or the notice.
    """

    output: OutputT
    messages: list[Message] = field(default_factory=list)
    state: Mapping[str, Any] = field(default_factory=dict)
    usage: Usage = NO_USAGE
    status: Literal["done", "incomplete", "paused"] = "done"
    interrupts: Sequence[Interrupt] = ()
    thread_id: str | None = None
    stop_reason: StopReason | None = None

    def replace(self, **changes: Unpack[_ResultChanges[OutputT]]) -> Self:
        """A copy with some fields changed."""
        return structs.replace(self, **changes)
