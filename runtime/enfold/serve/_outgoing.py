"""Messages and results in LangChain's form, which LangServe's clients turn into objects.

Each field is copied by name, so nothing else of a message, such as `private`, can leave.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, field

from .._api.requests import RunResult
from .._values.files import data_url
from .._values.history import stop_reason
from .._values.schema import to_json
from .._values.typed_json import json_schema
from ..events import Event, Interrupt, Reply, TextDelta, Withdrawn
from ..messages import (
    AssistantMessage,
    Image,
    Message,
    Part,
    StopReason,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)

T = TypeVar("T")
Offer = Callable[[Iterable[Interrupt]], list[Interrupt]]  # gives questions as a client sees them

WITHDRAWN = "\n\n[The text above was withdrawn.]\n\n"


class Tokens(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_token_details: dict[str, int]
    output_token_details: dict[str, int]


class Extras(Struct, Generic[T]):
    """`parsed` is the structured output. `interrupts` are what a paused run waits on."""

    parsed: T | UnsetType = UNSET
    interrupts: list[Interrupt] | UnsetType = UNSET


class Outcome(Struct):
    """If `status` is "incomplete", `stop_reason` says why the content is not a whole answer."""

    status: Literal["done", "incomplete", "paused"]
    thread_id: str | None
    stop_reason: StopReason | UnsetType = UNSET


class Answer(Struct, Generic[T], tag="ai"):
    """How a run ended, as an assistant message. The usage is that of the whole run."""

    content: str
    additional_kwargs: Extras[T]
    response_metadata: Outcome
    usage_metadata: Tokens
    tool_calls: list[Any] = field(default_factory=list)


def answer_schema(output_type: Any) -> dict[str, Any]:
    if output_type is not None and not isinstance(output_type, dict):
        return json_schema(Answer[output_type])
    schema = json_schema(Answer[Any])
    schema["properties"]["additional_kwargs"]["properties"]["parsed"] = output_type or {}
    return schema


def tokens(usage: Usage) -> Tokens:
    cached = {"cache_read": usage.cache_read_tokens, "cache_creation": usage.cache_write_tokens}
    thought = {"reasoning": usage.reasoning_tokens}
    return Tokens(usage.input_tokens, usage.output_tokens, usage.total_tokens, cached, thought)


def answer(result: RunResult[Any], thread_id: str | None, offer: Offer) -> Answer[Any]:
    """`thread_id` is the caller's name for the thread, which is not the store's."""
    extras: Extras[Any]
    if result.status == "paused":
        text, extras = "", Extras(interrupts=offer(result.interrupts))
    elif isinstance(result.output, str):
        text, extras = result.output, Extras()
    else:
        text, extras = to_json(result.output).decode(), Extras(parsed=result.output)
    outcome = Outcome(result.status, thread_id, result.stop_reason or UNSET)
    return Answer(text, extras, outcome, tokens(result.usage))


def chunk(text: str, **extras: Any) -> dict[str, Any]:
    return {"type": "AIMessageChunk", "content": text, "additional_kwargs": extras}


def last_chunk(text: str, end: Answer[Any]) -> dict[str, Any]:
    return chunk(text) | {
        "additional_kwargs": end.additional_kwargs,
        "response_metadata": end.response_metadata,
        "usage_metadata": end.usage_metadata,
        "chunk_position": "last",
    }


def tool_call(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_call", "id": call.id, "name": call.name, "args": call.args}


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": part.name, "file_data": data_url(part)}}


def message(one: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": "system", "content": one.content, "additional_kwargs": {}}
    if one.id is not None:
        fields["id"] = one.id
    if not isinstance(one.content, str):
        fields["content"] = [*map(_part, one.content)]
    if isinstance(one, UserMessage):
        fields["type"] = "human"
    elif isinstance(one, ToolMessage):
        status = "error" if one.is_error else "success"
        fields.update(type="tool", tool_call_id=one.tool_call_id, name=one.name, status=status)
    elif isinstance(one, AssistantMessage):
        calls = [tool_call(call) for call in one.tool_calls]
        fields.update(type="ai", tool_calls=calls, usage_metadata=tokens(one.usage))
        if one.reasoning:
            fields["additional_kwargs"]["reasoning_content"] = one.reasoning
        if reason := stop_reason([one]):
            fields["response_metadata"] = {"stop_reason": reason}
    return fields


class Transcript:
    """A run's text for protocols that can only append.

    Replies are set apart by a blank line, and a line says so where text is taken back. A
    structured answer comes whole at the end, so that the pieces add up to its JSON.
    """

    def __init__(self, structured: bool) -> None:
        self._structured = structured
        self._open = False  # whether text has been given since the last reply
        self.gap = ""

    def add(self, event: Event) -> str:
        if self._structured:
            return ""
        if type(event) is TextDelta:
            text, self.gap, self._open = self.gap + event.text, "", True
            return text
        if self._open and type(event) is Withdrawn:
            self._open = False
            return WITHDRAWN
        if self._open and type(event) is Reply:
            self._open, self.gap = False, "\n\n"
        return ""

    def rest(self, end: Answer[Any]) -> str:
        return end.content if self._structured else ""
