"""What a tool returned, as a message: the whole of it, or an error that says the tool did run."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import suppress
from typing import Any

from anyio.lowlevel import checkpoint

from ..messages import Content, File, Image, Part, ToolCall, ToolMessage
from .files import described
from .input import encodable
from .json_forms import Converter, NoJSONForm, Source, encode

# An iterator may be endless. These limit the reading of all that one result holds.
MAX_ITEMS = 1_000_000
MAX_CHARACTERS = 32_000_000
MAX_SECONDS = 30.0

_TURN_SECONDS = 0.005
_READY = (str, ToolMessage)  # results that need no conversion


class _Reader(Converter):
    """A converter that also fills the lists of the iterators, within the limits."""

    def __init__(self) -> None:
        super().__init__()
        self._items = self._characters = 0
        self._deadline = time.monotonic() + MAX_SECONDS

    def read(self) -> None:
        """Read in this thread, which must not be the loop's."""
        while self.unread:
            source, items = self.unread.popleft()
            if not isinstance(source, Iterator):
                raise NoJSONForm("only an async tool can return an async iterator")
            try:
                for item in source:
                    self._add(items, item)
            finally:
                if isinstance(source, Generator):
                    source.close()

    async def read_in_turns(self) -> None:
        """Read on the loop, to which an async tool's cursor or generator may be bound."""
        turn_ends = time.monotonic() + _TURN_SECONDS
        while self.unread:
            source, items = self.unread.popleft()
            try:
                while (item := await _next(source, self)) is not self:
                    self._add(items, item)
                    if time.monotonic() > turn_ends:
                        await checkpoint()
                        turn_ends = time.monotonic() + _TURN_SECONDS
            finally:
                if isinstance(source, Generator):
                    source.close()
                elif isinstance(source, AsyncGenerator):
                    await source.aclose()

    def _add(self, items: list[Any], item: Any) -> None:
        items.append(data := self.convert(item))
        self._items += 1
        self._characters += len(encode(data))
        if self._items > MAX_ITEMS or self._characters > MAX_CHARACTERS:
            raise NoJSONForm(f"an iterator in it had not ended after {self._items:,} items")
        if time.monotonic() > self._deadline:
            raise NoJSONForm(f"an iterator in it had not ended after {MAX_SECONDS:g} s")


async def _next(source: Source, end: object) -> Any:
    return await anext(source, end) if isinstance(source, AsyncIterator) else next(source, end)


def to_result(value: Any, call: ToolCall) -> ToolMessage:
    """The message for what a sync tool returned. It may block, so call it in the tool's thread."""
    if isinstance(value, _READY):
        return as_message(value, call)
    try:
        data = (reader := _Reader()).convert(value)
        reader.read()
        return as_message(_content(value, data, reader), call)
    except Exception as error:
        return _unreadable(error, value, call)


async def read_result(value: Any, call: ToolCall) -> ToolMessage:
    """The message for what an async tool returned. It waits only to read an iterator."""
    if isinstance(value, _READY):
        return as_message(value, call)
    try:
        data = (reader := _Reader()).convert(value)
        if reader.unread:
            await reader.read_in_turns()
        return as_message(_content(value, data, reader), call)
    except Exception as error:
        return _unreadable(error, value, call)


def as_message(content: Content | ToolMessage, call: ToolCall) -> ToolMessage:
    """Text, parts or a message, in a form that can be sent and stored."""
    if type(content) is str and content.isascii():
        return ToolMessage(content, call.id, False, call.name)
    if isinstance(content, ToolMessage):
        return content.replace(content=_encodable(content.content), name=encodable(content.name))
    return ToolMessage(_encodable(content), call.id, False, call.name)


def _encodable(content: Content) -> Content:
    if isinstance(content, str):
        return encodable(str.__str__(content))
    return [*map(_encodable_part, content)]


def _encodable_part(part: Part) -> Part:
    if isinstance(part, str):
        return encodable(str.__str__(part))
    return Image(encodable(part.url)) if isinstance(part, Image) else part


def _content(value: Any, data: Any, converter: Converter) -> Content:
    """Text, images and files stay as they are, and anything else becomes JSON."""
    if isinstance(data, Image | File):
        return [data]
    if isinstance(data, str) and isinstance(value, bytes | bytearray | memoryview):
        return data
    is_parts = isinstance(data, list) and not {Image, File}.isdisjoint(map(type, data))
    if not (is_parts or converter.has_files):
        return encode(data)
    parts: list[Part] = []
    for item in data if is_parts else [data]:
        files: list[File] = []
        parts += [item if isinstance(item, Part) else encode(_without_files(item, files)), *files]
    return parts


def _without_files(data: Any, files: list[File]) -> Any:
    """Move the files out of JSON data, where neither a model nor a guard could read them."""
    if isinstance(data, File):
        files.append(data)
        return f"[See {described(data)}, which follows.]"
    if isinstance(data, list):
        return [_without_files(item, files) for item in data]
    if isinstance(data, dict):
        return {key: _without_files(item, files) for key, item in data.items()}
    return data


def _unreadable(error: Exception, value: Any, call: ToolCall) -> ToolMessage:
    # Another error's text is left out, since it may hold what the model should not see.
    problem = f"reading the {type(value).__name__} raised {type(error).__name__}"
    if isinstance(error, NoJSONForm):
        problem = str(error)
    elif isinstance(error, RecursionError):
        problem = f"the {type(value).__name__} contains itself, or is nested too deeply"
    text = f"{call.name} did run, but its result cannot be shown: {problem}."
    return ToolMessage(
        f"{text} The tool has to return text or JSON data.", call.id, True, call.name
    )


class _Previewer(Converter):
    def lazy(self, source: Source) -> Any:
        return self.formless(source)

    def formless(self, value: Any) -> Any:
        return f"<{type(value).__name__}>"


def preview(value: Any) -> Content:
    """A value that must stay untouched. A part with no JSON form, or an iterator, is "<Type>"."""
    with suppress(Exception):
        previewer = _Previewer()
        return _content(value, previewer.convert(value), previewer)
    return encode(f"<{type(value).__name__}>")
