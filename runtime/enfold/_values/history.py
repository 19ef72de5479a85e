"""Keeping a history valid: each tool call has exactly one result, right after it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence

from ..messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage

OUTCOME_UNKNOWN = (
    "No result was recorded for this call: outcome unknown. It may or may not have taken effect."
)
NOT_RUN = "This call was not run."
CUT_OFF = "This call was not run, because the reply was cut off at the length limit."


def error_result(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, call.id, True, call.name)


def is_valid(messages: Sequence[Message], start: int = 0) -> bool:
    rest = iter(messages[start:] if start else messages)
    for message in rest:
        if type(message) is UserMessage:
            continue
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                result = next(rest, None)
                if not isinstance(result, ToolMessage) or result.tool_call_id != call.id:
                    return False
        elif isinstance(message, ToolMessage):
            return False
    return True


def repaired(messages: Sequence[Message]) -> list[Message]:
    """Move each result to its call, drop those that have none, and fill in what is missing."""
    valid: list[Message] = []
    places: dict[str, deque[int]] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            if free := places.get(message.tool_call_id):
                valid[free.popleft()] = message
            continue
        valid.append(message)
        if isinstance(message, AssistantMessage):
            places.update({call.id: deque() for call in message.tool_calls})  # ids get reused
            for call in message.tool_calls:
                places[call.id].append(len(valid))
                valid.append(error_result(call, OUTCOME_UNKNOWN))
    return valid


def open_calls(messages: Sequence[Message]) -> dict[int, ToolCall]:
    """The newest reply's calls that have no result yet, by their position in it."""
    if messages and type(last := messages[-1]) is AssistantMessage:
        return dict(enumerate(last.tool_calls))
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return {n: call for n, call in enumerate(message.tool_calls) if call.id not in answered}
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
    return {}


def with_distinct_ids(reply: AssistantMessage) -> AssistantMessage:
    """The reply, with a new id for each call whose own is empty or taken by an earlier call."""
    if len(reply.tool_calls) == 1 and reply.tool_calls[0].id:
        return reply
    ids = {call.id for call in reply.tool_calls}
    if len(ids) == len(reply.tool_calls) and "" not in ids:
        return reply
    taken = {""}
    calls = []
    for call in reply.tool_calls:
        calls.append(call.replace(id=f"call_{os.urandom(8).hex()}") if call.id in taken else call)
        taken.add(call.id)
    return reply.replace(tool_calls=tuple(calls))
