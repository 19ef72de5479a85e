"""The simulated provider's replies, in the format of the Chat Completions API."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from ..messages import AssistantMessage, ToolCall, Usage
from ._behaviour import Behaviour
from ._models import _as_reply, _words

Json = dict[str, Any]

_ids = itertools.count(1)
_EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "null": None}


class Completion:
    """The reply to one request."""

    def __init__(self, body: Json, behaviour: Behaviour, original: Json | None = None) -> None:
        """`original` is the request as it came, if `body` is its translation from another API."""
        reply = behaviour.reply
        answer = reply(original or body) if callable(reply) else _echo(body, reply)
        self._message = answer if isinstance(answer, AssistantMessage) else _as_reply(answer)
        self._calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.broken_args or _json(call.args)},
            }
            for call in self._message.tool_calls
        ]
        self._finish = self._message.finish_reason or ("tool_calls" if self._calls else "stop")
        self._head = {
            "id": f"chatcmpl-{next(_ids)}",
            "created": int(time.time()),
            "model": body.get("model"),
        }
        self._field = "content"
        self.usage = self._message.usage
        if not self.usage.total_tokens:
            prompt = sum(4 + _tokens(_text(message)) for message in body["messages"])
            self.usage = Usage(
                prompt + _tokens(body.get("tools")),
                _tokens(self._message.content) + _tokens(self._calls),
            )

    def refuse(self) -> None:
        self._message = AssistantMessage("I can't help with that.")
        self._field, self._calls, self._finish = "refusal", [], "stop"

    def whole(self) -> bytes:
        message: Json = {"role": "assistant", "content": None}
        message[self._field] = self._message.content or (None if self._calls else "")
        if self._calls:
            message["tool_calls"] = self._calls
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        fields = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        return msgspec.json.encode(self._head | fields)

    def pieces(self) -> Iterator[bytes]:
        """The events of a stream, up to its `ending`: one for each word, two for each call."""
        first, *rest = _words(self._message.content) or [""]
        yield self._delta({"role": "assistant", self._field: first})
        for word in rest:
            yield self._delta({self._field: word})
        for index, call in enumerate(self._calls):
            function: Any = call["function"]
            opening = {"index": index, **call, "function": function | {"arguments": ""}}
            yield self._delta({"tool_calls": [opening]})
            arguments = {"index": index, "function": {"arguments": function["arguments"]}}
            yield self._delta({"tool_calls": [arguments]})

    def ending(self, *, with_usage: bool) -> bytes:
        usage = self._event({"choices": [], "usage": self._usage()}) if with_usage else b""
        return self._delta({}, self._finish) + usage + b"data: [DONE]\n\n"

    def _delta(self, delta: Json, finish: str | None = None) -> bytes:
        return self._event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    def _event(self, fields: Json) -> bytes:
        chunk = {**self._head, "object": "chat.completion.chunk", **fields}
        return b"data: %s\n\n" % msgspec.json.encode(chunk)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.usage.input_tokens,
            "completion_tokens": self.usage.output_tokens,
            "total_tokens": self.usage.total_tokens,
        }


def _echo(body: Json, fixed: str | None) -> str | ToolCall:
    """Call a tool if one is offered and has not just answered; else repeat the last message."""
    last = body["messages"][-1]
    tools = [tool["function"] for tool in body.get("tools") or ()]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["name"] == choice["function"]["name"]]
    if tools and choice != "none" and (last["role"] != "tool" or choice not in (None, "auto")):
        tool = tools[-1 if last["role"] == "tool" else 0]
        schema = {"type": "object", **tool.get("parameters", {})}
        return ToolCall(f"call_{next(_ids)}", tool["name"], _example(schema, schema, _text(last)))
    if fixed is not None:
        return fixed
    if output := (body.get("response_format") or {}).get("json_schema"):
        return _json(_example(output["schema"], output["schema"], _text(last)))
    return _text(last)


def _example(schema: Json, root: Json, text: str) -> Any:
    """A value of the schema's type, with `text` for every string."""
    if "$ref" in schema:
        return _example(root["$defs"][schema["$ref"].rpartition("/")[2]], root, text)
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return _example(schema["anyOf"][-1], root, text)  # null, where that is allowed
    if schema.get("type") == "object":
        fields = schema.get("properties", {})
        return {name: _example(fields[name], root, text) for name in schema.get("required", ())}
    return _EXAMPLES.get(str(schema.get("type")), text)


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _tokens(value: Any) -> int:
    return (len(value if isinstance(value, str) else _json(value)) + 3) // 4 if value else 0


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
