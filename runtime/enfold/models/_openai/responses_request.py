"""The request of the Responses API."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..._values.files import data_url, wire_filename
from ...messages import AssistantMessage, Content, Image, Part, ToolCall, ToolMessage
from .._common.choices import default_max_tokens
from .._common.roles import in_order
from .._common.tool_schema import SchemaStyle, tool_schema
from .._common.wire import (
    Cutter,
    Json,
    cached_encoding,
    deferred_tools,
    encode,
    merged_settings,
    private_data,
    wire_name,
    with_unique_ids,
)
from .chat_request import BREAKPOINT, Dialect, cache_options, json_mode, offer

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool


def _describe(tool: Tool, style: SchemaStyle) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool_schema(tool.parameters, style),
        "strict": False,  # the default would make optional arguments required
    }


_tool = cached_encoding(_describe)
_deferred_tool = cached_encoding(lambda *given: _describe(*given) | {"defer_loading": True})


def responses_request(
    request: ModelRequest, dialect: Dialect, settings: Mapping[str, Any], *, stream: bool
) -> Json:
    body = {"store": False, **merged_settings(settings, request)}
    traits = dialect.traits
    if traits.max_tokens:
        body.setdefault("max_output_tokens", default_max_tokens(traits, body))
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if "reasoning_effort" in body:
        body["reasoning"] = {**body.get("reasoning", {}), "effort": body.pop("reasoning_effort")}
    if traits.encrypted_reasoning:
        body["include"] = [
            *dict.fromkeys([*body.get("include", ()), "reasoning.encrypted_content"])
        ]
    deferred = deferred_tools(request) if traits.tool_search else set()
    offered, choice = offer(request, traits, body)
    tools: list[Any] = [
        (_deferred_tool if t.name in deferred else _tool)(t, traits.schema_style) for t in offered
    ]
    tools += body.pop("tools", ())
    if deferred:
        tools.append({"type": "tool_search"})
    if tools:
        body["tools"] = tools
        if choice:
            named = {"type": "function", "name": choice}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    if request.output is not None:
        output = {"type": "json_schema", **json_mode(request.output)}
        body["text"] = {**body.get("text", {}), "format": output}
    if stream:
        body["stream"] = True
    messages = with_unique_ids(request.messages, traits)
    system_prompt, messages = in_order(request.system_prompt, messages, traits)
    items: list[Json] = []
    has_breakpoints = cache_options(body, request, dialect)
    if has_breakpoints and request.hints["cache"].get("ttl") == "1h":
        body.setdefault("prompt_cache_options", {"ttl": "12h"})  # the only one over 30 minutes
    if has_breakpoints and system_prompt:
        part = {"type": "input_text", "text": system_prompt, **BREAKPOINT}
        items.append({"role": "developer", "content": [part]})
    elif system_prompt:
        body["instructions"] = system_prompt
    for message in messages:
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
    return content if isinstance(content, str) else [*map(_part, content)]


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": wire_filename(part), "file_data": data_url(part)}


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
                # The provider stores nothing, so it would refuse reasoning that has only an id.
                continue
        items.append(item)
    # The API refuses reasoning without the item that followed it.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    # DeepSeek allows nothing between a call and its output.
    if not any(item.get("encrypted_content") for item in items):
        items.sort(key=lambda item: item["type"] == "function_call")
    return items
