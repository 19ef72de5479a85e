"""The request of the Chat Completions API."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from zlib import crc32

from msgspec import Struct

from ..._values.files import data_url, wire_filename
from ...messages import AssistantMessage, Content, Image, Message, Part, ToolMessage, UserMessage
from .._common.schema import strict_schema
from .._common.wire import (
    GO_ON,
    NOTED,
    Cutter,
    Json,
    cached_encoding,
    encode,
    merged_settings,
    private_data,
    wire_name,
    with_attachments_moved,
    with_mistral_ids,
    with_unique_ids,
)
from .servers import COMPATIBLE, gpt_version

if TYPE_CHECKING:
    from ..._api.output import OutputSchema
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool

# Google's stand-in for the signature of a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_OPENAI_ID = re.compile(r".{1,40}").fullmatch
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class Dialect:
    """What one model on one server needs, told from the provider or else the model's name."""

    def __init__(self, name: str, provider: str, issuer: str) -> None:
        self.name = name
        self.provider = provider
        self.issuer = issuer
        lower = name.lower()
        unknown = provider == COMPATIBLE
        self.openai = provider in ("openai", "azure") or (
            unknown and bool(re.match(r"gpt-\d|o\d", lower))
        )
        self.gpt = gpt_version(name) if self.openai else (0, 0)
        self.mistral = provider == "mistral" or bool(re.search(r"[a-z][sx]tral", lower))
        self.gemini = provider == "gemini" or (unknown and "gemini" in lower)
        self.deepseek = provider == "deepseek" or (unknown and lower.startswith("deepseek-"))
        self.claude = "claude" in lower

    def with_call_ids(self, messages: list[Message]) -> list[Message]:
        if self.mistral:
            return with_mistral_ids(messages)
        # Elsewhere an id keeps its form, because some models read the tool's name from it.
        return with_unique_ids(messages, _OPENAI_ID if self.openai else bool)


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


def function_tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


_tool = cached_encoding(function_tool)


def chat_request(
    request: ModelRequest, dialect: Dialect, settings: Mapping[str, Any], *, stream: bool
) -> tuple[Json, int]:
    """The body, to be encoded by msgspec, and the `prefix` for the reply's decoder."""
    body = merged_settings(settings, request)
    if dialect.openai and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if tools := [*map(_tool, request.tools), *body.pop("tools", ())]:
        body["tools"] = tools
        if choice := request.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    else:
        body.pop("parallel_tool_calls", None)  # refused without tools
    if request.output is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": json_mode(request.output)}
    if stream:
        body["stream"] = True
        if dialect.provider != "mistral":  # it refuses the option, and counts tokens unasked
            body.setdefault("stream_options", {"include_usage": True})
    messages, prefix = _messages(request, dialect, tools)
    if cache_options(body, request, dialect) and request.system_prompt:
        messages[0] = _Said(
            "system", [{"type": "text", "text": request.system_prompt, **BREAKPOINT}]
        )
    return {"model": dialect.name, "messages": messages, **body}, prefix


def json_mode(output: OutputSchema) -> Json:
    strict = strict_schema(output.schema)
    return {
        "name": wire_name(output.name),
        "schema": strict or output.schema,
        "strict": strict is not None,
    }


def cache_options(body: Json, request: ModelRequest, dialect: Dialect) -> bool:
    """Render the cache hint for OpenAI, and say whether the model takes breakpoints."""
    hint = request.hints.get("cache")
    if hint is None or not dialect.openai:
        return False
    if hint.get("key"):
        body.setdefault("prompt_cache_key", hint["key"])
    return dialect.gpt >= (5, 6)


def _messages(request: ModelRequest, dialect: Dialect, tools: list[Any]) -> tuple[list[Any], int]:
    wire: list[Any] = [_Said("system", request.system_prompt)] if request.system_prompt else []
    messages = with_attachments_moved(dialect.with_call_ids(request.messages))
    if dialect.mistral:
        messages = _padded(messages)
    # Behind a gateway too, Claude binds its signatures to everything before them.
    prefix = crc32(encode(tools)) if dialect.claude else 0
    summed = 0
    for message in messages:
        if isinstance(message, AssistantMessage):
            if dialect.claude:
                prefix, summed = crc32(encode(wire[summed:]), prefix), len(wire)
            if message.content or message.tool_calls:
                wire.append(_reply(message, dialect, prefix))
        elif isinstance(message, ToolMessage):
            wire.append(_Result(message.tool_call_id, message.text))
        else:
            wire.append(_Said(message.role, _content(message.content, dialect)))
    # Claude would take a final assistant message for the start of its own reply.
    if dialect.claude and wire and isinstance(wire[-1], _Reply):
        wire.append(_Said("user", GO_ON))
    return wire, crc32(encode(wire[summed:]), prefix) if dialect.claude else 0


def _padded(messages: list[Message]) -> list[Message]:
    """Mistral wants the assistant to speak after a tool, and never last."""
    padded: list[Message] = []
    for message in messages:
        if isinstance(message, AssistantMessage) and not (message.content or message.tool_calls):
            continue
        if padded and padded[-1].role == "tool" and message.role in ("user", "system"):
            padded.append(AssistantMessage(NOTED))
        padded.append(message)
    if padded and padded[-1].role == "assistant":
        padded.append(UserMessage(GO_ON))
    return padded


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
    if dialect.provider == "mistral":
        return {"type": "document_url", "document_url": url, "document_name": name}
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _reply(message: AssistantMessage, dialect: Dialect, prefix: int) -> _Reply:
    reply = _Reply(message.content or None)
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
    if reply.tool_calls:
        if dialect.deepseek and reply.reasoning_content is None:
            reply.reasoning_content = ""
        if dialect.gemini and not (reply.extra_content or reply.tool_calls[0].extra_content):
            reply.tool_calls[0].extra_content = _UNSIGNED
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
