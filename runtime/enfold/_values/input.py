"""Turning what a caller passes into messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec

from ..messages import (
    AssistantMessage,
    Content,
    Image,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    _Message,
)

Input = str | Message | Mapping[str, Any] | Sequence[str | Image | _Message | Mapping[str, Any]]
_KINDS = set(get_args(Message))


def encodable(text: str) -> str:
    """Lone surrogates, as in a file name that is not UTF-8, cannot be sent or stored."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_messages(input: Input) -> list[Message]:
    """Messages from a string, messages, OpenAI-style dicts, or the parts of one user message."""
    if isinstance(input, str):
        return [UserMessage(encodable(input))]
    if not isinstance(input, list | tuple):
        return [_message(input)]
    kinds = set(map(type, input))
    if Image in kinds:
        return [UserMessage(input)]
    return [*input] if kinds <= _KINDS else [_message(item) for item in input]


def _message(item: Any) -> Message:
    if isinstance(item, Message):
        return item
    if isinstance(item, str):
        return UserMessage(encodable(item))
    if not isinstance(item, Mapping):
        raise TypeError(
            f"A message cannot be made from {type(item).__name__}. Pass a string, a message, "
            'a dict such as {"role": "user", "content": "Hello"}, or a list of those.'
        )
    if "role" not in item:
        advice = 'Pass the list under "messages" itself.' if "messages" in item else "Add one."
        raise ValueError(f'A message dict needs a "role". {advice}')
    try:
        return _from_dict(item)
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else "a field has a wrong type"
        raise ValueError(
            f"This {item['role']!r} message cannot be read: {problem}. Use OpenAI's chat format."
        ) from error


def _from_dict(item: Mapping[str, Any]) -> Message:
    role = item["role"]
    if role in ("assistant", "ai"):
        calls = [_call(call) for call in item.get("tool_calls") or ()]
        return AssistantMessage(UserMessage(_content(item.get("content") or "")).text, calls)
    if role in ("user", "human"):
        return UserMessage(_content(item["content"]))
    if role in ("system", "developer"):
        return SystemMessage(UserMessage(_content(item["content"])).text)
    if role == "tool":
        content, failed = _content(item["content"]), bool(item.get("is_error"))
        return ToolMessage(content, str(item["tool_call_id"]), failed, str(item.get("name") or ""))
    raise ValueError(f"Unknown role {role!r}. Use user, assistant, system or tool.")


def _content(content: Any) -> Content:
    if isinstance(content, str):
        return encodable(content)
    if not isinstance(content, list | tuple):
        raise TypeError("content is a string or a list")
    return [_part(part) for part in content]


def _part(part: Any) -> str | Image:
    if isinstance(part, str | Image):
        return part
    if part["type"] == "text":
        return encodable(part["text"])
    if part["type"] == "image_url":
        image = part["image_url"]
        return Image(encodable(image if isinstance(image, str) else image["url"]))
    raise ValueError(f"Content of type {part['type']!r} is not supported. Use text or image_url.")


def _call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function", call)
    id, name = str(call["id"]), str(function["name"])
    args = function.get("arguments", function.get("args")) or {}
    if not isinstance(args, str):
        return ToolCall(id, name, dict(args))
    try:
        return ToolCall(id, name, msgspec.json.decode(args, type=dict[str, Any]))
    except msgspec.DecodeError:
        return ToolCall(id, name, broken_args=args)
