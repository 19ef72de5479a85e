"""Showing text from models and tools, which must not be able to drive the terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, get_args

import msgspec

from enfold import (
    AssistantMessage,
    File,
    Image,
    Message,
    StopReason,
    ToolCall,
    ToolMessage,
)

# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_STOP_REASONS: dict[str | None, str] = {
    "length": "the reply was cut off. Raise the model's max_tokens, or ask for less.",
    "limit": "a limit ended the run.",
    "moderation": "moderation ended the run.",
    "error": "the model failed.",
}


def safe(text: str) -> str:
    """`text` with every character that a terminal would obey spelt out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    """Safe text on a single line, cut to `limit` characters."""
    line = re.sub(r"\s*\n\s*", " ", safe(text.strip()))
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


def tell(text: str) -> None:
    """Say something to the person, on stderr."""
    print(safe(text), file=sys.stderr, flush=True)


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON. The result is not yet safe."""
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_plain), indent=0).decode()


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else repr(value)


def why_incomplete(stop_reason: str | None) -> str:
    return f"The answer is incomplete: {_STOP_REASONS.get(stop_reason, 'a hook ended the run.')}"


def describe_call(call: ToolCall) -> str:
    """A tool call as one safe line, in full."""
    return one_line(f"{call.name} {call.broken_args or as_text(call.args)}")


def describe_part(part: str | Image | File) -> str:
    if isinstance(part, File):
        return f"[file {one_line(part.name or part.media_type, 60)}, {len(part.data):,} bytes]"
    return f"[image {one_line(part.url, 60)}]" if isinstance(part, Image) else safe(part)


def describe_message(message: Message) -> Iterator[str]:
    heading = message.role
    if isinstance(message, ToolMessage):
        heading += f" {message.name}{' (error)' if message.is_error else ''}"
    if isinstance(message, AssistantMessage) and message.finish_reason in get_args(StopReason):
        heading += f" (incomplete: {message.finish_reason})"
    yield f"{one_line(heading)}:"
    # Indented, so that no text can pass for another message.
    for part in [message.content] if isinstance(message.content, str) else message.content:
        yield from (f"  {line}" for line in describe_part(part).splitlines())
    if isinstance(message, AssistantMessage):
        yield from (f"  -> {describe_call(call)}" for call in message.tool_calls)
