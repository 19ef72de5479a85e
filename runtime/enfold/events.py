"""What a streamed run reports as it goes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from .messages import AssistantMessage, ToolCall, ToolMessage


class Interrupt(Struct, frozen=True, omit_defaults=True):
    """A question that a paused run is waiting on. Answer it by `id` in `agent.resume`.

    `schema` is the JSON Schema that the answer must fit. `error` says why the last answer was
    turned down, if it fitted the schema and still could not be used. `created_at` is when it was
    first asked, and `expires_at` when it takes no answer any more, in seconds since the epoch.
    """

    id: str
    payload: Any
    schema: dict[str, Any] | None = None
    error: str | None = None
    created_at: float | None = None  # None for one that enfold 0.1 stored
    expires_at: float | None = None


class _Event(Struct, frozen=True, tag_field="type"):
    pass


class TextDelta(_Event, frozen=True, tag="text"):
    """The next piece of the reply."""

    text: str


class ReasoningDelta(_Event, frozen=True, tag="reasoning"):
    """The next piece of the model's reasoning."""

    text: str


class ToolCallDelta(_Event, frozen=True, tag="tool_call"):
    """The next piece of the JSON of a call's arguments. `index` is the call's place in its reply.

    `id` is empty if the provider has not given one. The `Reply` has the call as it will run.

    Under a guard of replies, the arguments are held back, and come whole just before that `Reply`.
    """

    index: int
    id: str
    name: str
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


class SubagentEvent(_Event, frozen=True, tag="subagent"):
    """An event of a subagent, at any depth. It is never another `SubagentEvent`.

    `path` leads from the run's own child down to that subagent. Each step is "NAME:ID": the name
    of an agent, and the id of the tool call that started it.
    """

    path: tuple[str, ...]
    event: Delta | ToolCallDelta | Withdrawn | Reply | ToolStart | ToolEnd | Progress


Delta = TextDelta | ReasoningDelta
"""An event that is a piece of a reply's text or reasoning."""
Event = (
    Delta
    | ToolCallDelta
    | Withdrawn
    | Reply
    | ToolStart
    | ToolEnd
    | Progress
    | Paused
    | SubagentEvent
)
"""Any event of a stream. Later releases may add kinds, so skip those that you do not know."""
Emit = Callable[[Delta | ToolCallDelta], Awaitable[None]]
"""What `Model.generate` awaits with each piece of its reply."""
