"""The request and the reply of the Responses API."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import BadReplyError, RefusalError
from ..events import Delta, ReasoningDelta, TextDelta
from ..messages import AssistantMessage, Content, ToolCall, ToolMessage, Usage
from ._chat_request import BREAKPOINT, Dialect, cache_options, json_mode
from ._failures import error_from_body
from ._wire import (
    SIGN_OF_LIFE,
    Cutter,
    Decoder,
    Json,
    cached_encoding,
    decode_object,
    deferred_tools,
    encode,
    merged_settings,
    private_data,
    tool_call,
    wire_name,
    with_unique_ids,
)

if TYPE_CHECKING:
    from .._requests import ModelRequest
    from ..tools import Tool


def _describe(tool: Tool) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # the default would make optional arguments required
    }


_tool = cached_encoding(_describe)
_deferred_tool = cached_encoding(lambda tool: _describe(tool) | {"defer_loading": True})


def responses_request(
    request: ModelRequest, dialect: Dialect, settings: Mapping[str, Any], *, stream: bool
) -> Json:
    body = {"store": False, **merged_settings(settings, request)}
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if "reasoning_effort" in body:
        body["reasoning"] = {**body.get("reasoning", {}), "effort": body.pop("reasoning_effort")}
    if not dialect.name.startswith(("gpt-3", "gpt-4")):  # these do not reason, and refuse it
        body["include"] = [
            *dict.fromkeys([*body.get("include", ()), "reasoning.encrypted_content"])
        ]
    deferred = deferred_tools(request) if dialect.gpt >= (5, 4) else set()
    tools: list[Any] = [(_deferred_tool if t.name in deferred else _tool)(t) for t in request.tools]
    tools += body.pop("tools", ())
    if deferred:
        tools.append({"type": "tool_search"})
    if tools:
        body["tools"] = tools
        if choice := request.tool_choice:
            named = {"type": "function", "name": choice}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    if request.output is not None:
        output = {"type": "json_schema", **json_mode(request.output)}
        body["text"] = {**body.get("text", {}), "format": output}
    if stream:
        body["stream"] = True
    items: list[Json] = []
    has_breakpoints = cache_options(body, request, dialect)
    if has_breakpoints and request.hints["cache"].get("ttl") == "1h":
        body.setdefault("prompt_cache_options", {"ttl": "12h"})  # the only one over 30 minutes
    if has_breakpoints and request.system_prompt:
        part = {"type": "input_text", "text": request.system_prompt, **BREAKPOINT}
        items.append({"role": "developer", "content": [part]})
    elif request.system_prompt:
        body["instructions"] = request.system_prompt
    for message in with_unique_ids(request.messages):
        if isinstance(message, AssistantMessage):
            data = private_data(message, dialect.issuer)
            items += _restored(message, data["items"], deferred) if data else _plain(message)
        elif isinstance(message, ToolMessage):
            call_id, content = message.tool_call_id, _content(message.content)
            items.append({"type": "function_call_output", "call_id": call_id, "output": content})
        else:
            items.append({"role": message.role, "content": _content(message.content)})
    return {"model": dialect.name, "input": items, **body}


def _content(content: Content) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": part.url, "detail": "auto"}
        for part in content
    ]


def _call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": wire_name(call.name),
        "arguments": encode(call.args).decode(),
    }


def _plain(message: AssistantMessage) -> Iterator[Json]:
    if message.content:
        yield {"type": "message", "role": "assistant", "content": message.content}
    yield from map(_call, message.tool_calls)


def _restored(message: AssistantMessage, layout: list[Json], deferred: set[str]) -> list[Json]:
    """The items as the provider sent them, less those that it would now refuse."""
    text, reasoning = Cutter(message.content), Cutter(message.reasoning)
    calls = iter(message.tool_calls)
    found = {
        tool.get("name")
        for item in layout
        if item["type"] == "tool_search_output"
        for tool in item.get("tools", ())
    }
    if any(item["type"].startswith("tool_search") for item in layout) and not (
        deferred and found <= deferred
    ):
        return [*_plain(message)]  # the search would load tools that are no longer on offer
    items = []
    for item in layout:
        if item["type"] == "function_call":
            item = item | _call(next(calls))
        elif item["type"] == "message":
            part = {"type": "output_text", "text": text.take(item["content"]), "annotations": []}
            item = item | {"content": [part]}
        elif item["type"] == "reasoning":
            item = item | {
                key: [part | {"text": reasoning.take(part["text"])} for part in item[key]]
                for key in ("summary", "content")
                if key in item
            }
            if not (item.get("encrypted_content") or item.get("content")):
                continue  # by its id alone it cannot be found, since nothing is stored
        items.append(item)
    while items and items[-1]["type"] == "reasoning":  # it needs the item that followed it
        items.pop()
    # DeepSeek allows nothing between a call and its output.
    if not any(item.get("encrypted_content") for item in items):
        items.sort(key=lambda item: item["type"] == "function_call")
    return items


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: Json | None = None
    output_index: int | None = None
    response: msgspec.Raw = msgspec.Raw()
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.done"}


class ResponsesDecoder(Decoder):
    def __init__(self, model: str, issuer: str) -> None:
        super().__init__(model, issuer)
        self._finished: list[tuple[int, Json]] = []
        self._response: Json = {}

    def feed(self, data: bytes) -> Sequence[Delta]:
        if data.startswith(b"[DONE]"):
            return ()
        event = _decode_event(data)
        kind = event.type
        if kind == "response.output_text.delta":
            return (TextDelta(event.delta or ""),)
        if kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            return (ReasoningDelta(event.delta or ""),)
        if kind == "error" or event.error:
            raise error_from_body(data)
        if kind == "response.output_item.done" and event.item:
            self._finished.append((event.output_index or 0, event.item))
        elif kind in _ENDS:
            self.feed_whole(bytes(event.response))
            self.done = True
        elif kind not in ("response.created", "response.in_progress"):
            return SIGN_OF_LIFE
        return ()

    def feed_whole(self, data: bytes) -> None:
        self._response = decode_object(data)
        if self._response.get("error") or self._response.get("status") == "failed":
            raise error_from_body(self._response.get("error"))

    def message(self) -> AssistantMessage:
        response = self._response
        # The last event repeats the items, but some servers leave them out of it.
        items = [item for _, item in sorted(self._finished, key=lambda entry: entry[0])]
        if len(items) < len(response.get("output") or ()):
            items = response["output"]
        is_pending = response.get("status") in ("queued", "in_progress")
        if not items and (is_pending or "output" not in response):
            raise BadReplyError("The reply has no output in it.")
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        layout = [_take_apart(item, texts, thoughts, calls) for item in items]
        reason = None
        if response.get("status") in ("incomplete", "cancelled"):
            reason = (response.get("incomplete_details") or {}).get("reason") or "cancelled"
        is_plain = all(
            i["type"] in ("message", "function_call") and i.keys() <= _PLAIN for i in layout
        )
        return self._build(
            "".join(texts),
            "".join(thoughts),
            calls,
            _usage(response.get("usage") or {}),
            reason,
            None if is_plain else {"items": layout},
        )


_PLAIN = {"type", "id", "role", "status", "content"}


def _take_apart(item: Json, texts: list[str], thoughts: list[str], calls: list[ToolCall]) -> Json:
    """Move an item's text into the lists, and return what is left of it."""
    rest = {k: v for k, v in item.items() if v is not None and k != "created_by"}
    if item["type"] == "function_call":
        calls.append(tool_call(item.get("call_id"), item.get("name"), item.get("arguments")))
        return {
            k: v for k, v in rest.items() if k not in ("call_id", "name", "arguments", "status")
        }
    if item["type"] == "message":
        parts = item.get("content") or ()
        if refusal := "".join(part.get("refusal") or "" for part in parts):
            raise RefusalError(f"The model declined to answer: {refusal}")
        texts.append("".join(part.get("text") or "" for part in parts))
        return {"status": "completed", **rest, "content": len(texts[-1])}
    if item["type"] == "reasoning":
        rest.pop("status", None)
        rest.setdefault("summary", [])
        for key in ("summary", "content"):
            if key in rest:
                thoughts += [part["text"] for part in rest[key]]
                rest[key] = [part | {"text": len(part["text"])} for part in rest[key]]
    return rest


def _usage(usage: Json) -> Usage:
    details = usage.get("input_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0),
        int(usage.get("output_tokens") or 0),
        int(details.get("cached_tokens") or 0),
        int(details.get("cache_write_tokens") or 0),
        int((usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0),
    )
