"""The deltas for what a model did not stream."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ..events import ReasoningDelta, TextDelta, ToolCallDelta
from ..messages import AssistantMessage
from .schema import to_json


def whole_texts(reply: AssistantMessage) -> Iterator[ReasoningDelta | TextDelta]:
    if reply.reasoning:
        yield ReasoningDelta(reply.reasoning)
    if reply.content:
        yield TextDelta(reply.content)


def whole_calls(reply: AssistantMessage, streamed: Container[int] = ()) -> Iterator[ToolCallDelta]:
    """One delta for each call whose index is not in `streamed`, with all of its arguments."""
    for index, call in enumerate(reply.tool_calls):
        if index not in streamed:
            text = call.broken_args or to_json(call.args).decode()
            yield ToolCallDelta(index, call.id, call.name, text)
