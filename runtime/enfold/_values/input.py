"""Turning what a caller passes into messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec

from ..messages import (
    AssistantMessage,
    Content,
    File,
    Image,
    Message,
    Part,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    _Message,
)
from .files import from_base64

Input = Part | Message | Mapping[str, Any] | Sequence[Part | _Message | Mapping[str, Any]]
"""What a run takes: a string, a message, an OpenAI-style dict, or a list of those.

A list with an `Image` or a `File` in it is one user message.
"""
_KINDS = set(get_args(Message))
_PART_TYPES = ("text", "image_url", "file")


def encodable(text: str) -> str:
    """Lone surrogates, as in a file name that is not UTF-8, cannot be sent or stored."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_messages(input: Input) -> list[Message]:
    """Messages from a string, messages, OpenAI-style dicts, or the parts of one user message."""
    if isinstance(input, str):
        return [UserMessage(encodable(input))]
    if not isinstance(input, list | tuple):
        return [_message(input)]
    if set(map(type, input)) <= _KINDS:
        return [*input]
    if any(map(_is_part, input)):
        return [_message({"role": "user", "content": input})]
    return [_message(item) for item in input]


def _is_part(item: Any) -> bool:
    """Whether an item can only be a part of a message. A string can be a message as well."""
    if isinstance(item, Mapping):
        return "role" not in item and item.get("type") in _PART_TYPES
    return isinstance(item, Image | File)


def _message(item: Any) -> Message:
    if isinstance(item, Message):
        return item
    if isinstance(item, str):
        return UserMessage(encodable(item))
    if isinstance(item, Image | File):
        return UserMessage([item])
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
    own = {key: item[key] for key in ("id", "created_at", "metadata") if item.get(key)}
    if role in ("assistant", "ai"):
        calls = [_call(call) for call in item.get("tool_calls") or ()]
        return AssistantMessage(_text(item.get("content") or ""), calls, **own)
    if role in ("user", "human"):
        return UserMessage(_content(item["content"]), **own)
    if role in ("system", "developer"):
        return SystemMessage(_text(item["content"]), **own)
    if role == "tool":
        content, failed = _content(item["content"]), bool(item.get("is_error"))
        name = str(item.get("name") or "")
        return ToolMessage(content, str(item["tool_call_id"]), failed, name, **own)
    raise ValueError(f"Unknown role {role!r}. Use user, assistant, system or tool.")


def _text(content: Any) -> str:
    message = UserMessage(_content(content))
    if not isinstance(message.content, str) and File in map(type, message.content):
        raise ValueError("Only a user's message or a tool's result can hold a file. Move it there.")
    return message.text


def _content(content: Any) -> Content:
    if isinstance(content, str):
        return encodable(content)
    if not isinstance(content, list | tuple):
        raise TypeError("content is a string or a list")
    return [_part(part) for part in content]


def _part(part: Any) -> Part:
    if isinstance(part, str):
        return encodable(part)
    if isinstance(part, Image):
        return _image_or_file(part)
    if isinstance(part, File):
        return part
    if part["type"] == "text":
        return encodable(part["text"])
    if part["type"] == "image_url":
        image = part["image_url"]
        return _image_or_file(Image(encodable(image if isinstance(image, str) else image["url"])))
    if part["type"] == "file":
        return file_part(part)
    raise ValueError(
        f"Content of type {part['type']!r} is not supported. Use text, image_url or file."
    )


def _image_or_file(image: Image) -> Image | File:
    """Some clients send a PDF as an image. As one, it would fail every later turn of its thread."""
    if image.url.startswith("data:") and image.url[5:11].lower() != "image/":
        return from_base64(image.url, None, None)
    return image


def file_part(part: Mapping[str, Any]) -> File | Image:
    """A "file" part in OpenAI's form or in LangChain's."""
    file = part.get("file") or part
    data = file.get("file_data", file.get("base64"))
    if data is None:
        raise ValueError(
            "A file cannot be given by id or by address. Put its content in `file_data`, as "
            "'data:application/pdf;base64,...'."
        )
    name = file.get("filename") or (file.get("extras") or {}).get("filename")
    return from_base64(data, file.get("mime_type"), name)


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
