"""Anthropic's Messages API: the model and its request."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from ..._values.files import bare_type
from ...messages import AssistantMessage, Content, File, Image, Message, Part, ToolCall, ToolMessage
from .._common.choices import allowed_choice, default_max_tokens, has_budget
from .._common.remote import RemoteModel
from .._common.roles import with_reply_after_results
from .._common.schema import strict_schema
from .._common.tool_schema import SchemaStyle, tool_schema
from .._common.turns import (
    alternate,
    claude_enforces,
    lacks_thinking,
    split_system,
    turns_to_cache,
)
from .._common.wire import (
    EMPTY,
    Cutter,
    Decoder,
    Json,
    cached_encoding,
    deferred_tools,
    merged_settings,
    private_data,
    wire_name,
)
from .reply import AnthropicDecoder

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool

_URL = "https://api.anthropic.com"
_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}


def _describe(tool: Tool, style: SchemaStyle) -> Json:
    schema = tool_schema(tool.parameters, style)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


_tool = cached_encoding(_describe)
_deferred_tool = cached_encoding(lambda *given: _describe(*given) | {"defer_loading": True})


class Anthropic(RemoteModel):
    """A model behind the Messages API, at Anthropic or any compatible server.

    Other keywords are the manual's model options, or settings such as `max_tokens`.
    """

    provider = "anthropic"
    _api = "messages"
    _fixed_headers = (("anthropic-version", "2023-06-01"),)

    def _locate(self, base_url: str | None) -> tuple[str, bool]:
        url = base_url or os.environ.get("ANTHROPIC_BASE_URL") or _URL
        url = url.rstrip("/").removesuffix("/v1")
        return url, not base_url or url == _URL

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}

    def _enforces(self, request: ModelRequest) -> bool:
        return super()._enforces(request) and claude_enforces(request)

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        body = merged_settings(self.settings, request)
        deferred = deferred_tools(request) if self.traits.tool_search else set()
        tools: list[Any] = [
            (_deferred_tool if tool.name in deferred else _tool)(tool, self.traits.schema_style)
            for tool in request.tools
        ]
        tools += body.pop("tools", ())
        if deferred:
            tools.append(_SEARCH)
        texts, messages = split_system(request)
        if self.traits.reply_after_results:
            messages = with_reply_after_results(messages)
        render = partial(_blocks, self._issuer)
        turns, prefix = alternate(messages, render, (texts, tools), self.traits)
        _pair_provider_tools(turns)
        system = [_text(text) for text in texts]
        if (hint := request.hints.get("cache")) is not None:
            _mark_for_cache(hint, system, turns)
        if system:
            body["system"] = system
        self._fit_settings(body, turns)
        if tools:
            body["tools"] = tools
            if choice := allowed_choice(request.tool_choice, self.traits, body):
                body["tool_choice"] = _CHOICES.get(choice) or {"type": "tool", "name": choice}
        if request.output is not None:
            schema = strict_schema(request.output.schema) or tool_schema(request.output.schema)
            output = {"type": "json_schema", "schema": schema}
            body["output_config"] = {**body.get("output_config", {}), "format": output}
        if stream:
            body["stream"] = True
        body = {"model": self.name, "messages": turns, **body}
        return "/v1/messages", body, AnthropicDecoder(self.id, self._issuer, prefix, self.traits)

    def _fit_settings(self, body: Json, turns: list[Json]) -> None:
        if stop := body.pop("stop", None):
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if has_budget(body) and lacks_thinking(turns, "tool_use", _is_thinking):
            del body["thinking"]
        body.setdefault("max_tokens", default_max_tokens(self.traits, body))


def _pair_provider_tools(turns: list[Json]) -> None:
    """Drop each call to one of the provider's own tools that lacks its result, and the reverse.

    A pause can put the two in different replies, of which a hook may have changed one.
    """
    replies = [turn["content"] for turn in turns[1::2]]
    uses = {b["id"] for blocks in replies for b in blocks if b["type"].endswith("_tool_use")}
    results = {b["tool_use_id"] for blocks in replies for b in blocks if "tool_use_id" in b}
    lone = uses ^ results
    if not lone:
        return
    last = turns[-1]
    if last["role"] == "assistant" or all(b["type"] == "tool_result" for b in last["content"]):
        lone -= {block.get("id") for block in replies[-1]}  # this turn is still going on
    for blocks in replies:
        blocks[:] = [b for b in blocks if b.get("tool_use_id", b.get("id")) not in lone]
        if all(map(_is_thinking, blocks)):
            blocks.append(_text(EMPTY))


def _mark_for_cache(hint: Json, system: list[Json], turns: list[Json]) -> None:
    """Three breakpoints at most. The one after the system prompt covers the tools too."""
    control = {"type": "ephemeral"} | ({"ttl": "1h"} if hint.get("ttl") == "1h" else {})
    for blocks in (system, *(turn["content"] for turn in turns_to_cache(turns))):
        if blocks:
            blocks[-1] = blocks[-1] | {"cache_control": control}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(image: Image) -> Json:
    if inline := image.inline():
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    else:
        source = {"type": "url", "url": image.url}
    return {"type": "image", "source": source}


def _document(file: File) -> Json:
    source = {"type": "base64", "media_type": bare_type(file), "data": file.base64}
    title = {"title": file.name[:200]} if file.name.strip() else {}
    return {"type": "document", "source": source, **title}


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return _text(part)
    return _image(part) if isinstance(part, Image) else _document(part)


def _content(content: Content) -> list[Json]:
    if isinstance(content, str):
        return [_text(content if content.strip() else EMPTY)]
    blocks = [_part(part) for part in content if not isinstance(part, str) or part.strip()]
    return blocks or [_text(EMPTY)]


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": wire_name(call.name), "input": call.args}


def _blocks(issuer: str, message: Message, prefix: int) -> list[Json]:
    if isinstance(message, ToolMessage):
        result = {
            "type": "tool_result",
            "tool_use_id": message.tool_call_id,
            "content": _content(message.content),
        }
        return [result | {"is_error": True} if message.is_error else result]
    if not isinstance(message, AssistantMessage):
        return _content(message.content)
    data = private_data(message, issuer)
    if data is None:
        text = [_text(message.content)] if message.content.strip() else []
        return [*text, *map(_call, message.tool_calls)]
    blocks = _restored(message, data["blocks"])
    if data["prefix"] != prefix:
        blocks = [block for block in blocks if not _is_bound(block)]
    return [] if all(map(_is_thinking, blocks)) else blocks


def _restored(message: AssistantMessage, layout: list[Json]) -> list[Json]:
    text, reasoning = Cutter(message.content), Cutter(message.reasoning)
    calls = iter(message.tool_calls)
    blocks = []
    for block in layout:
        if block["type"] == "text":
            block = block | {"text": text.take(block["text"])}
            if not block["text"].strip():
                continue
        elif block["type"] == "thinking":
            block = block | {"thinking": reasoning.take(block["thinking"])}
        elif block["type"] == "tool_use":
            block = block | _call(next(calls))
        blocks.append(block)
    return blocks


def _is_thinking(block: Json) -> bool:
    return block["type"] in ("thinking", "redacted_thinking")


def _is_bound(block: Json) -> bool:
    """Whether a block is valid only under the prompt, tools and history that it was made in."""
    name = block["name"] if block["type"] == "server_tool_use" else block["type"]
    return _is_thinking(block) or name.startswith("tool_search_tool")
