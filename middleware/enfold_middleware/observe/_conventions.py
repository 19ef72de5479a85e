"""enfold's requests and messages as attributes of the OpenTelemetry GenAI conventions."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from enfold import AssistantMessage, Message, Model, ModelRequest, ToolMessage, Usage

from ._base import MAX_TEXT, as_text

Attributes = dict[str, Any]

MAX_MESSAGES = 50
SECONDS_BUCKETS = [0.01 * 2**n for n in range(14)]
TOKENS_BUCKETS = [4**n for n in range(14)]

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_SETTINGS = (
    "frequency_penalty",
    "max_tokens",
    "presence_penalty",
    "seed",
    "temperature",
    "top_k",
    "top_p",
)


def provider_name(model: Model) -> str:
    return _PROVIDERS.get(model.provider, model.provider)


def of_model(model: Model) -> Attributes:
    """The model's attributes. All have low cardinality, so metrics can use them too."""
    found: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider_name(model),
        "gen_ai.request.model": model.name,
    }
    url = urlsplit(getattr(model.unwrapped, "base_url", None) or "")
    if url.hostname:
        found["server.address"] = url.hostname
        found["server.port"] = url.port or (443 if url.scheme == "https" else 80)
    return found


def of_request(request: ModelRequest) -> Attributes:
    settings = {**getattr(request.model.unwrapped, "settings", {}), **request.settings}
    return {
        **{f"gen_ai.request.{name}": settings.get(name) for name in _SETTINGS},
        "gen_ai.request.stream": (request.run.streaming and request.purpose == "reply") or None,
        "gen_ai.output.type": request.output and "json",
        "enfold.purpose": request.purpose,
    }


def of_usage(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }


def finish_reason(reply: AssistantMessage) -> str:
    return "tool_call" if reply.tool_calls else reply.finish_reason or "stop"


def of_input(messages: list[Message], system_prompt: str | None = None) -> Attributes:
    return {
        "gen_ai.system_instructions": as_text([_text(system_prompt)]) if system_prompt else None,
        "gen_ai.input.messages": as_text([_message(m) for m in messages[-MAX_MESSAGES:]]),
    }


def of_output(reply: AssistantMessage) -> Attributes:
    reason = finish_reason(reply)
    return {"gen_ai.output.messages": as_text([_message(reply) | {"finish_reason": reason}])}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text[:MAX_TEXT]}


def _message(message: Message) -> dict[str, Any]:
    parts = [_text(message.text)] if message.text else []
    if isinstance(message, ToolMessage):
        response = message.text[:MAX_TEXT]
        parts = [{"type": "tool_call_response", "id": message.tool_call_id, "response": response}]
    elif isinstance(message, AssistantMessage):
        for call in message.tool_calls:
            text = as_text(call.args)
            args = call.args if len(text) <= MAX_TEXT else text[:MAX_TEXT]
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": args})
    return {"role": message.role, "parts": parts}
