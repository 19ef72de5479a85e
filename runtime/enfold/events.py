"""What a streamed run reports as it goes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from .messages import AssistantMessage, ToolCall, ToolMessage


class Interrupt(Struct, frozen=True, omit_defaults=True):
    """A question that a paused run is waiting on. Answer it by `id` in `agent.resume`.

    `schema` is the JSON Schema that the answer must fit. `error` says why the last answer was
    turned down, if it fitted the schema and still could not be used.
    """

    id: str
    payload: Any
    schema: dict[str, Any] | None = None
    error: str | None = None


class _Event(Struct, frozen=True, tag_field="type"):
    pass


class TextDelta(_Event, frozen=True, tag="text"):
    """The next piece of the reply."""

    text: str


class ReasoningDelta(_Event, frozen=True, tag="reasoning"):
    """The next piece of the model's reasoning."""

    text: str


class Withdrawn(_Event, frozen=True, tag="withdrawn"):
    """Discard every delta since the last `Reply`: that attempt failed or was replaced."""


class Reply(_Event, frozen=True, tag="reply"):
    """A reply is complete and has passed every hook."""

    message: AssistantMessage


class ToolStart(_Event, frozen=True, tag="tool_start"):
    """A tool call is entering its hooks."""

    call: ToolCall


class ToolEnd(_Event, frozen=True, tag="tool_end"):
    """A tool call has its result."""

    call: ToolCall
    result: ToolMessage


class Progress(_Event, frozen=True, tag="progress"):
    """What a hook or tool passed to `run.emit`."""

    data: Any


class Paused(_Event, frozen=True, tag="paused"):
    """The run has stopped to wait for answers."""

    interrupts: tuple[Interrupt, ...]


Delta = TextDelta | ReasoningDelta
Event = Delta | Withdrawn | Reply | ToolStart | ToolEnd | Progress | Paused
Emit = Callable[[Delta], Awaitable[None]]
