"""What makes two calls the same, and the form in which their answers are kept."""

from __future__ import annotations

from hashlib import sha256
from pathlib import PurePath
from typing import Any

import msgspec

from enfold import AssistantMessage, MiddlewareError, ModelRequest, ToolMessage, ToolRequest

from .._cache_hits import FREE

Answer = AssistantMessage | ToolMessage


def pack(answer: Answer) -> bytes:
    return msgspec.json.encode(answer)


def unpack(data: bytes) -> Answer:
    answer: Answer = msgspec.json.decode(data, type=Answer)
    if isinstance(answer, AssistantMessage):
        return answer.replace(usage=FREE)
    return answer.replace(tool_call_id="")


def model_key(request: ModelRequest, scope: Any) -> bytes:
    model = request.model
    return _digest(
        model.id,
        scope,
        getattr(model, "base_url", None),
        dict(getattr(model, "settings", {})) | dict(request.settings),
        request.system_prompt,
        # A reply that came from the cache differs from its original in its usage alone.
        [m.replace(usage=FREE) if type(m) is AssistantMessage else m for m in request.messages],
        [(tool.name, tool.description, tool.parameters) for tool in request.tools],
        request.tool_choice,
        request.output and request.output.schema,
        dict(request.hints),
    )


def tool_key(request: ToolRequest, scope: Any) -> bytes:
    call, tool = request.tool_call, request.tool
    function = getattr(tool.function, "func", tool.function) if tool else None
    return _digest(
        call.name,
        scope,
        [getattr(function, part, None) for part in ("__module__", "__qualname__")],
        tool and (tool.description, tool.parameters),
        {name: (type(value).__qualname__, value) for name, value in call.args.items()},
    )


def _digest(name: str, *parts: Any) -> bytes:
    try:
        return sha256(msgspec.json.encode([name, parts], enc_hook=_plain, order="sorted")).digest()
    except TypeError as error:
        raise MiddlewareError(
            f"Cache cannot make a key for this call to {name}: {error}. Its arguments, settings "
            "and scope must have a JSON form. Keep other objects outside the cached function."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"{type(value).__name__} is not JSON")
