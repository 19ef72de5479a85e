"""A run's events in the form of LangChain's `astream_events`, version 2."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from msgspec import Struct, field

from ..events import (
    Event,
    Progress,
    ReasoningDelta,
    Reply,
    TextDelta,
    ToolCallDelta,
    ToolEnd,
    ToolStart,
    Withdrawn,
)
from ._events import progress_data
from ._outbox import Write
from ._outgoing import chunk, message
from ._responses import frame


class _Span(Struct):
    kind: str
    name: str
    id: str = field(default_factory=lambda: str(uuid4()))


class EventFilter(Struct, kw_only=True):
    """An event must match some `include` list, if any is given, and no `exclude` list."""

    include_names: list[str] | None = None
    include_types: list[str] | None = None
    include_tags: list[str] | None = None
    exclude_names: list[str] | None = None
    exclude_types: list[str] | None = None
    exclude_tags: list[str] | None = None

    def passes(self, span: _Span) -> bool:
        if span.name in (self.exclude_names or ()) or span.kind in (self.exclude_types or ()):
            return False
        if self.include_names is self.include_types is self.include_tags is None:
            return True
        return span.name in (self.include_names or ()) or span.kind in (self.include_types or ())


class Tracer:
    """The run is a chain, whose children are its model calls and tool calls.

    A subagent's events are left out: clients join every `on_chat_model_stream` into one answer.
    """

    def __init__(self, name: str, wanted: EventFilter, write: Write) -> None:
        self._wanted, self._write = wanted, write
        self._root = _Span("chain", name)
        self._model: _Span | None = None
        self._named: set[int] = set()  # the calls of this reply whose name has been sent
        self._tools: dict[str, _Span] = {}

    async def start(self, input: Any) -> None:
        await self._send(self._root, "on_chain_start", {"input": input})

    async def chunk(self, piece: Any) -> None:
        await self._send(self._root, "on_chain_stream", {"chunk": piece})

    async def end(self, output: Any) -> None:
        await self._send(self._root, "on_chain_end", {"output": output})

    async def event(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                await self._of_model("stream", {"chunk": chunk(text)})
            case ReasoningDelta(text):
                await self._of_model("stream", {"chunk": chunk("", reasoning_content=text)})
            case ToolCallDelta():
                pieces = {"tool_call_chunks": [self._call_chunk(event)]}
                await self._of_model("stream", {"chunk": chunk("") | pieces})
            case Reply(reply):
                await self._of_model("end", {"output": message(reply)})
            case Withdrawn() if self._model:
                await self._of_model("end", {"output": chunk("", withdrawn=True)})
            case ToolStart(call):
                span = self._tools[call.id] = _Span("tool", call.name)
                await self._send(span, "on_tool_start", {"input": call.args})
            case ToolEnd(call, result):
                span = self._tools.pop(call.id, _Span("tool", call.name))
                data = {"input": call.args, "output": message(result)}
                await self._send(span, "on_tool_end", data)
            case Progress(payload):
                span = _Span("progress", "progress", self._root.id)
                await self._send(span, "on_custom_event", progress_data(payload))

    def _call_chunk(self, delta: ToolCallDelta) -> dict[str, Any]:
        """LangChain concatenates the names of a call's chunks, so only the first has one."""
        piece = {"type": "tool_call_chunk", "index": delta.index, "args": delta.text}
        if delta.index in self._named or not delta.name:
            return piece | {"id": None, "name": None}
        self._named.add(delta.index)
        return piece | {"id": delta.id or None, "name": delta.name}

    async def _of_model(self, step: str, data: Any) -> None:
        if self._model is None:
            self._model = _Span("chat_model", "model")
            await self._send(self._model, "on_chat_model_start", {})
        await self._send(self._model, f"on_chat_model_{step}", data)
        if step == "end":
            self._model = None
            self._named.clear()

    async def _send(self, span: _Span, event: str, data: Any) -> None:
        if self._wanted.passes(span):
            parents = [] if span.id == self._root.id else [self._root.id]
            fields = {"event": event, "name": span.name, "run_id": span.id, "parent_ids": parents}
            await self._write(frame("data", fields | {"tags": [], "metadata": {}, "data": data}))
