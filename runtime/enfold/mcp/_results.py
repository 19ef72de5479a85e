"""A server's result as a message for the model."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from mcp import types

from .._values.files import from_base64, joined
from ..messages import Image, Part, ToolMessage

# Every provider takes these types of image. Each is known by its first bytes, here in base64.
_IMAGE_TYPES = {
    "image/png": re.compile("iVBORw0KGg"),
    "image/jpeg": re.compile("/9j/"),
    "image/gif": re.compile("R0lGOD"),
    "image/webp": re.compile("UklGR.{6}XRUJQ"),
}
_LONG = 200  # A shorter string costs little more than the note that would replace it.


def to_message(result: types.CallToolResult) -> ToolMessage:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if (data := result.structured_content) is not None and not _is_shown(data, texts):
        blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
        shown = {text for block in blocks for text in _strings(block) if len(text) > _LONG}
        if not blocks or data != {"content": blocks}:
            parts.append(msgspec.json.encode(_without(data, shown)).decode())
    return ToolMessage(joined(parts), is_error=result.is_error)


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _binary(block.data, block.mime_type, "", "An image")
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            name = unquote(urlsplit(str(resource.uri)).path.rpartition("/")[2])
            return _binary(resource.blob, resource.mime_type, name, f"The resource {resource.uri}")
        case types.ResourceLink():
            return f"[A link to the resource {block.name}: {block.uri}]"
    return f"[Content of the type {block.type}, which cannot be shown]"


def _binary(data: str, media_type: str | None, name: str, what: str) -> Part:
    """A file, an image or a note. A provider that refuses an image fails the whole request."""
    # Servers often take the type from a file's name, and providers compare it with the bytes.
    found = (kind for kind, start in _IMAGE_TYPES.items() if start.match(data))
    with suppress(ValueError):
        part = from_base64(data, next(found, media_type), name)
        if not isinstance(part, Image):
            return part
        kind, content = part.inline() or ("", "")
        if content and kind in _IMAGE_TYPES:
            return part
    return f"[{what} ({media_type or 'of no known type'}) cannot be shown, and is left out.]"


def _is_shown(data: Any, texts: list[str]) -> bool:
    """Whether the text has all the structured data already, as the specification recommends."""
    values = [data]
    if isinstance(data, dict) and len(data) == 1:  # SDKs wrap other values, as in {"result": 5}.
        values += data.values()
    readings = [(text, _json_in(text)) for text in texts]
    for value in values:
        if any(value in reading for reading in readings):
            return True
        # SDKs give each item of a list a block of its own.
        is_spread = isinstance(value, list) and 0 < len(value) == len(texts)
        if is_spread and all(item in one for item, one in zip(value, readings, strict=True)):
            return True
    return False


def _json_in(text: str) -> Any:
    """The JSON that the text is, or the object that it has after a heading; or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return text


def _strings(data: dict[str, Any]) -> list[str]:
    """The text or base64 of a block, which a resource has one level down."""
    values = [*data.values(), *data.get("resource", {}).values()]
    return [value for value in values if isinstance(value, str)]


def _without(data: Any, shown: set[str]) -> Any:
    if isinstance(data, dict):
        return {key: _without(item, shown) for key, item in data.items()}
    if isinstance(data, list):
        return [_without(item, shown) for item in data]
    return "[given above]" if isinstance(data, str) and data in shown else data
