"""The four APIs for tests: their models, small replies, and the SDKs' view of a request."""

import collections.abc
import json
import struct
import types
import typing
from functools import cache
from zlib import crc32

import typing_extensions

from enfold import ToolCallDelta
from enfold.models import Anthropic, Bedrock, OpenAIChat, OpenAIResponses
from support.http_server import Answer

KEY = "sk-test-0123456789"
APIS = {
    "openai-chat": (OpenAIChat, "gpt-5.6"),
    "openai-responses": (OpenAIResponses, "gpt-5.6"),
    "anthropic": (Anthropic, "claude-sonnet-5"),
    "bedrock": (Bedrock, "us.anthropic.claude-sonnet-5-v1:0"),
}


def model_for(api, url, name=None, **options):
    kind, default = APIS[api]
    return kind(name or default, **{"base_url": url, "api_key": KEY, **options})


def reply(api, text="", calls=(), thought=None):
    """A whole reply. `calls` are (id, name, args), and a signature starts with "SIGNED:"."""
    signature = f"SIGNED:{crc32(thought.encode())}" if thought else None
    if api == "openai-chat":
        message = {"role": "assistant", "content": text}
        message["tool_calls"] = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for i, n, a in calls
        ]
        if thought:
            detail = {"type": "reasoning.text", "text": thought, "signature": signature}
            message |= {"reasoning": thought, "reasoning_details": [detail]}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}
    if api == "openai-responses":
        summary = [{"type": "summary_text", "text": thought}]
        item = {"type": "reasoning", "id": "rs_1", "summary": summary}
        output = [item | {"encrypted_content": signature}] if thought else []
        if text:
            content = [{"type": "output_text", "text": text}]
            output += [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
        output += [
            {"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)}
            for i, n, a in calls
        ]
        return {"status": "completed", "output": output}
    if api == "anthropic":
        blocks = [{"type": "thinking", "thinking": thought, "signature": signature}] * bool(thought)
        blocks += [{"type": "text", "text": text}] * bool(text)
        blocks += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
        return {"content": blocks, "stop_reason": "tool_use" if calls else "end_turn"}
    signed = {"reasoningContent": {"reasoningText": {"text": thought, "signature": signature}}}
    blocks = [signed] * bool(thought) + [{"text": text}] * bool(text)
    blocks += [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in calls]
    return {"output": {"message": {"content": blocks}}, "stopReason": "end_turn"}


def joined_calls(events):
    """The (name, args) of each call, as a consumer of `ToolCallDelta`s puts them together."""
    names, texts = {}, collections.defaultdict(str)
    for event in events:
        if isinstance(event, ToolCallDelta):
            names[event.index] = event.name
            texts[event.index] += event.text
    return [(names[index], json.loads(texts[index])) for index in range(len(names))]


def recording(shared, name):
    return json.loads((shared / "wire" / f"{name}.json").read_text())


def replay(recorded):
    return Answer(recorded["body"].encode(), recorded["status"], recorded["headers"])


def aws_frame(name, payload, kind="event"):
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"\x04flag\x00\x05count\x04\x00\x00\x00\x07" + b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    frame = prelude + struct.pack(">I", crc32(prelude)) + headers + body
    return frame + struct.pack(">I", crc32(frame))


def aws_stream(*frames):
    return Answer(frames, headers={"content-type": "application/vnd.amazon.eventstream"})


class Chunks:
    """A run, its transport and its response in one: gives a model exactly these chunks."""

    def __init__(self, chunks, headers, status=200):
        self._chunks = iter([chunk for chunk in chunks if chunk])
        self.headers = headers
        self.status = status

    def connection(self, key, make):
        return self

    async def post(self, *request):
        return self

    async def receive(self):
        return next(self._chunks, b"")

    async def aclose(self):
        pass


def sdk_complaints(api, body):
    """How a request departs from the official SDK's types. Unknown fields count."""
    if api == "bedrock":
        from botocore.validate import ParamValidator

        report = ParamValidator().validate({"modelId": "m", **body}, converse_shape())
        return report.generate_report() or None
    if api == "anthropic":
        from anthropic.types import MessageCreateParams as Params
    elif api == "openai-chat":
        from openai.types.chat import CompletionCreateParams as Params
    else:
        from openai.types.responses import ResponseCreateParams as Params
    return _mismatch(body, Params, "$")


@cache
def converse_shape(side="input"):
    from botocore.loaders import Loader
    from botocore.model import ServiceModel

    service = ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2"))
    return getattr(service.operation_model("Converse"), f"{side}_shape")


@cache
def _fields(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def _mismatch(value, kind, path):
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return _mismatch(value, args[0], path)
    if isinstance(kind, typing_extensions.TypeAliasType):
        return _mismatch(value, kind.__value__, path)
    if origin in (typing.Union, types.UnionType):
        problems = [_mismatch(value, option, path) for option in args]
        return max(problems, key=lambda p: len(p.partition(" ")[0])) if all(problems) else None
    if origin is typing.Literal:
        return None if value in args else f"{path} is {value!r}"
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        fields = _fields(kind)
        required = {k for k, v in fields.items() if typing.get_origin(v) is typing.Required}
        if odd := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{path} has or lacks {odd}"
        parts = [(item, fields[key], f"{path}.{key}") for key, item in value.items()]
    elif origin in (dict, collections.abc.Mapping) and isinstance(value, dict):
        parts = [(item, args[1], f"{path}.{key}") for key, item in value.items()]
    elif origin not in (None, dict) and isinstance(value, list):
        parts = [(item, args[0], f"{path}[{n}]") for n, item in enumerate(value)]
    else:
        fits = kind in (object, typing.Any, type(value)) or (kind is float and type(value) is int)
        return None if fits else f"{path} is not a {kind}"
    return next(filter(None, (_mismatch(*part) for part in parts)), None)
