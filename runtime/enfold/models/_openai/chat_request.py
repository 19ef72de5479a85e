"""The request of the Chat Completions API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from msgspec import Struct

from ..._values.files import data_url, wire_filename
from ...messages import AssistantMessage, Content, Image, Part, ToolMessage
from .._common.choices import allowed_choice, default_max_tokens
from .._common.roles import in_order
from .._common.schema import openai_strict_schema
from .._common.tool_schema import SchemaStyle, tool_schema
from .._common.wire import (
    Cutter,
    Json,
    cached_encoding,
    encode,
    merged_settings,
    private_data,
    wire_name,
    with_attachments_moved,
    with_unique_ids,
)
from .._profiles import Traits

if TYPE_CHECKING:
    from ..._api.output import OutputSchema
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool

BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class Dialect(NamedTuple):
    """One model on one server. `issuer` marks the private data that may go back to it."""

    name: str
    issuer: str
    traits: Traits


# A long history is mostly these, which are built and encoded in half the time of dicts.
class _Said(Struct, gc=False):
    role: str
    content: str | list[Json]


class _Result(Struct, gc=False, tag_field="role", tag="tool"):
    tool_call_id: str
    content: str


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _Call(Struct, gc=False, omit_defaults=True, tag="function"):
    id: str
    function: _Function
    extra_content: Any = None


class _Reply(Struct, gc=False, omit_defaults=True, tag_field="role", tag="assistant"):
    content: str | None
    tool_calls: list[_Call] | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    extra_content: Any = None


def function_tool(tool: Tool, style: SchemaStyle) -> Json:
    schema = tool_schema(tool.parameters, style)
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


_tool = cached_encoding(function_tool)


def chat_request(
    request: ModelRequest, dialect: Dialect, settings: Mapping[str, Any], *, stream: bool
) -> tuple[Json, int]:
    """The body, to be encoded by msgspec, and the `prefix` for the reply's decoder."""
    body, traits = merged_settings(settings, request), dialect.traits
    if traits.max_tokens and traits.max_tokens_field not in body:
        body.setdefault("max_tokens", default_max_tokens(traits, body))
    if "max_tokens" in body:
        body[traits.max_tokens_field] = body.pop("max_tokens")
    offered, choice = offer(request, traits, body)
    if tools := [*(_tool(t, traits.schema_style) for t in offered), *body.pop("tools", ())]:
        body["tools"] = tools
        if choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    else:
        body.pop("parallel_tool_calls", None)  # refused without tools
    if request.output is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": json_mode(request.output)}
    if stream:
        body["stream"] = True
        if traits.stream_options:
            body.setdefault("stream_options", {"include_usage": True})
    messages, prefix = _messages(request, dialect, tools)
    if cache_options(body, request, dialect) and request.system_prompt:
        messages[0].content = [{"type": "text", "text": messages[0].content, **BREAKPOINT}]
    return {"model": dialect.name, "messages": messages, **body}, prefix


def offer(request: ModelRequest, traits: Traits, body: Json) -> tuple[Sequence[Tool], str | None]:
    """The tools and the `tool_choice` that come closest to the request's, for this model."""
    choice = allowed_choice(request.tool_choice, traits, body)
    if not traits.named_tool_choice and (named := [t for t in request.tools if t.name == choice]):
        return named, "required"
    return request.tools, choice


def json_mode(output: OutputSchema) -> Json:
    strict = openai_strict_schema(output.schema)
    return {
        "name": wire_name(output.name),
        "schema": strict or tool_schema(output.schema),
        "strict": strict is not None,
    }


def cache_options(body: Json, request: ModelRequest, dialect: Dialect) -> bool:
    """Render the cache hint for OpenAI, and say whether the model takes breakpoints."""
    hint = request.hints.get("cache")
    if hint is None or not dialect.traits.cache_key:
        return False
    if hint.get("key"):
        body.setdefault("prompt_cache_key", hint["key"])
    return dialect.traits.cache_points


def _messages(request: ModelRequest, dialect: Dialect, tools: list[Any]) -> tuple[list[Any], int]:
    traits = dialect.traits
    messages = with_attachments_moved(with_unique_ids(request.messages, traits))
    system_prompt, messages = in_order(request.system_prompt, messages, traits)
    wire: list[Any] = [_Said("system", system_prompt)] if system_prompt else []
    # Behind a gateway too, Claude binds its signatures to everything before them.
    prefix = crc32(encode(tools)) if traits.binds_reasoning else 0
    summed = 0
    for message in messages:
        if isinstance(message, AssistantMessage):
            if traits.binds_reasoning:
                prefix, summed = crc32(encode(wire[summed:]), prefix), len(wire)
            if message.content or message.tool_calls:
                wire.append(_reply(message, dialect, prefix))
        elif isinstance(message, ToolMessage):
            wire.append(_Result(message.tool_call_id, message.text))
        else:
            wire.append(_Said(message.role, _content(message.content, dialect)))
    return wire, crc32(encode(wire[summed:]), prefix) if traits.binds_reasoning else 0


def _content(content: Content, dialect: Dialect) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [_part(part, dialect) for part in content]


def _part(part: Part, dialect: Dialect) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    name, url = wire_filename(part), data_url(part)
    if dialect.traits.file_part == "document_url":
        return {"type": "document_url", "document_url": url, "document_name": name}
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _reply(message: AssistantMessage, dialect: Dialect, prefix: int) -> _Reply:
    reply = _Reply(message.content or (None if dialect.traits.null_content else ""))
    if message.tool_calls:
        # Broken arguments go back as {}, because many servers parse the calls in the history.
        reply.tool_calls = [
            _Call(call.id, _Function(wire_name(call.name), encode(call.args).decode()))
            for call in message.tool_calls
        ]
    if message.private is not None and message.private.provider == dialect.issuer:
        if message.private.data.get("reasoning_content"):
            reply.reasoning_content = message.reasoning
        data = private_data(message, dialect.issuer)
        if data is not None and data["prefix"] == prefix:
            _restore(reply, message, data)
    if not reply.reasoning_content and dialect.traits.stand_in_reasoning is not None:
        reply.reasoning_content = dialect.traits.stand_in_reasoning
    if reply.tool_calls:
        first, signature = reply.tool_calls[0], dialect.traits.stand_in_signature
        if signature and not (reply.extra_content or first.extra_content):
            first.extra_content = {"google": {"thought_signature": signature}}
    return reply


def _restore(reply: _Reply, message: AssistantMessage, data: Json) -> None:
    reply.extra_content = data.get("extra_content")
    for call, extra in zip(reply.tool_calls or (), data.get("calls", ()), strict=False):
        call.extra_content = extra or None
    if "details" in data:
        reasoning = Cutter(message.reasoning)
        reply.reasoning_details = [
            detail | {k: reasoning.take(detail[k]) for k in ("text", "summary") if k in detail}
            for detail in data["details"]
        ]
