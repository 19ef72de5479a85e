"""Amazon Bedrock's Converse API: the model and its request."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio.to_thread

from ..._values.files import EXTENSIONS, bare_type, described
from ...errors import BadRequestError
from ...messages import AssistantMessage, Content, File, Image, Message, ToolCall, ToolMessage
from .._common.choices import allowed_choice, default_max_tokens, has_budget
from .._common.keys import ApiKey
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
    encode,
    merged_settings,
    private_data,
    wire_name,
    with_attachments_moved,
    with_unique_ids,
)
from .._profiles import Traits
from .aws import EventStreamParser, Signer
from .reply import BedrockDecoder

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool

_INFERENCE = {
    "max_tokens": "maxTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "stop": "stopSequences",
}
# Converse's own fields. Any other setting is the model's.
_FIELDS = {
    "additionalModelResponseFieldPaths",
    "guardrailConfig",
    "outputConfig",
    "performanceConfig",
    "projectIdentifier",
    "promptVariables",
    "requestMetadata",
    "serviceTier",
}
_AWS_URL = re.compile(
    r"https://[^/]*bedrock-runtime(?:-fips)?\.([\w-]+)\.(?:vpce\.)?amazonaws\.com(?:/|$)"
)


@cached_encoding
def _tool(tool: Tool, style: SchemaStyle) -> Json:
    schema = tool_schema(tool.parameters, style)
    about = {"description": tool.description} if tool.description else {}
    return {"toolSpec": {"name": tool.name, **about, "inputSchema": {"json": schema}}}


class Bedrock(RemoteModel):
    """A model behind Bedrock's Converse API.

    Without a Bedrock API key it signs with AWS credentials, those of `profile` if that is given,
    which needs the extra `bedrock`. Other keywords are the manual's model options, or settings.
    """

    provider = "bedrock"
    _api = "converse"
    _framing = EventStreamParser

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        region: str | None = None,
        profile: str | None = None,
        **options: Any,
    ) -> None:
        in_url = _AWS_URL.match(base_url or "")
        self.region = (
            region
            or (in_url[1] if in_url else None)
            or os.environ.get("AWS_REGION")
            or os.environ.get("AWS_DEFAULT_REGION")
        )
        if not isinstance(profile, str | None):
            raise TypeError("profile= names AWS credentials. Pass a Profile in profiles=[...].")
        self._signer = Signer(profile)
        super().__init__(name, base_url=base_url, api_key=api_key, **options)
        # Each vendor has signatures of its own.
        self._issuer = self._issuer_for("anthropic" if "anthropic." in name else name)

    def _locate(self, base_url: str | None) -> tuple[str, bool]:
        url = base_url or os.environ.get("AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
        if not url:
            if not re.fullmatch(r"[a-z0-9-]+", self.region or ""):
                raise ValueError(
                    'Bedrock needs a region, such as "us-east-1". Set AWS_REGION, or pass region=.'
                )
            url = f"https://bedrock-runtime.{self.region}.amazonaws.com"
        # The key must not go to some other server, or override a profile that was asked for.
        return url, bool(not base_url or _AWS_URL.match(url)) and not self._signer.profile

    async def _keyless_headers(self, url: str, body: bytes) -> dict[str, str]:
        if "authorization" in self._extra_headers:
            return {}
        # In a thread, because botocore blocks while it finds or refreshes credentials.
        return await anyio.to_thread.run_sync(self._signer.sign, url, body, self.region)

    def _enforces(self, request: ModelRequest) -> bool:
        return super()._enforces(request) and claude_enforces(request)

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        settings = merged_settings(self.settings, request)
        tools: list[Any] = [_tool(tool, self.traits.schema_style) for tool in request.tools]
        tools += settings.pop("tools", ())
        if request.tool_choice == "none":  # Converse has no such choice
            tools = []
        texts, messages = split_system(request)
        messages = self._fitted(messages)
        render = partial(self._blocks, has_tools=bool(tools), numbers=count(1))
        turns, prefix = alternate(messages, render, (texts, tools), self.traits)
        system: list[Json] = [{"text": text} for text in texts]
        if (hint := request.hints.get("cache")) is not None:
            self._mark_for_cache(hint, system, turns)
        body = _configuration(settings, turns, self.traits)
        if system:
            body["system"] = system
        if tools:
            choice = self._choice(request.tool_choice, body.get("additionalModelRequestFields", {}))
            body["toolConfig"] = {"tools": tools, **choice}
        if (output := request.output) is not None:
            schema = encode(strict_schema(output.schema) or tool_schema(output.schema)).decode()
            structure = {"jsonSchema": {"name": wire_name(output.name), "schema": schema}}
            text_format = {"type": "json_schema", "structure": structure}
            body["outputConfig"] = {**body.get("outputConfig", {}), "textFormat": text_format}
        path = f"/model/{quote(self.name, safe='')}/converse{'-stream' if stream else ''}"
        decoder = BedrockDecoder(self.id, self._issuer, prefix, self.traits)
        return path, {"messages": turns, **body}, decoder

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """The history within the rules of the model's vendor."""
        traits = self.traits
        if not (traits.images_in_results and traits.files_in_results):
            messages = with_unique_ids(messages, traits)  # a moved part names its call by the id
            messages = with_attachments_moved(messages, images=not traits.images_in_results)
        if not traits.text_beside_calls:
            messages = [_without_text_beside_calls(message) for message in messages]
        return with_reply_after_results(messages) if traits.reply_after_results else messages

    def _choice(self, choice: str | None, fields: Json) -> Json:
        if (choice := allowed_choice(choice, self.traits, fields)) in (None, "auto"):
            return {}
        return {"toolChoice": {"any": {}} if choice == "required" else {"tool": {"name": choice}}}

    def _mark_for_cache(self, hint: Json, system: list[Json], turns: list[Json]) -> None:
        if not self.traits.cache_points:
            return  # a model without a cache refuses the request
        point = {"type": "default"}
        if hint.get("ttl") == "1h" and self.traits.long_cache:
            point["ttl"] = "1h"
        for blocks in (system, *(turn["content"] for turn in turns_to_cache(turns))):
            if blocks and (
                self.traits.cache_points_after_results or "toolResult" not in blocks[-1]
            ):
                blocks.append({"cachePoint": point})

    def _blocks(
        self, message: Message, prefix: int, *, has_tools: bool, numbers: Iterator[int]
    ) -> list[Json]:
        """Tool blocks are refused in a request without tools, so there they become text."""
        if isinstance(message, ToolMessage):
            return self._result(message, has_tools, numbers)
        if not isinstance(message, AssistantMessage):
            return _content(message.content, numbers)
        data = private_data(message, self._issuer)
        if data is not None and data["prefix"] == prefix:
            blocks = _restored(message, data["blocks"])
            return [] if all(map(_is_thinking, blocks)) else blocks
        text = [{"text": message.content}] if message.content.strip() else []
        return [*text, *map(_call if has_tools else _call_as_text, message.tool_calls)]

    def _result(self, message: ToolMessage, has_tools: bool, numbers: Iterator[int]) -> list[Json]:
        call_id, content = message.tool_call_id, _content(message.content, numbers)
        if not has_tools:
            outcome = "failed" if message.is_error else "returned"
            return [{"text": f"[The call {call_id} {outcome}:]"}, *content]
        result = {"toolUseId": call_id, "content": content}
        if message.is_error and self.traits.result_status:
            result["status"] = "error"
        return [{"toolResult": result}]


def _without_text_beside_calls(message: Message) -> Message:
    has_calls = isinstance(message, AssistantMessage) and message.tool_calls
    return message.replace(content="") if has_calls else message


def _configuration(settings: Json, turns: list[Json], traits: Traits) -> Json:
    body = {key: settings.pop(key) for key in _FIELDS & settings.keys()}
    if isinstance(settings.get("stop"), str):
        settings["stop"] = [settings["stop"]]
    inference = {name: settings.pop(key) for key, name in _INFERENCE.items() if key in settings}
    inference = {**settings.pop("inferenceConfig", {}), **inference}
    given = settings.pop("additionalModelRequestFields", {})
    fields = {**given, **settings}
    if has_budget(fields) and lacks_thinking(turns, "toolUse", _is_thinking):
        del fields["thinking"]
    if room := default_max_tokens(traits, fields):
        inference.setdefault("maxTokens", room)
    if inference:
        body["inferenceConfig"] = inference
    if fields:
        body["additionalModelRequestFields"] = fields
    return body


def _image(image: Image) -> Json:
    source: Json
    if inline := image.inline():
        kind, source = inline[0].partition("/")[2], {"bytes": inline[1]}
    elif image.url.startswith("s3://"):
        kind, source = image.url.rpartition(".")[2], {"s3Location": {"uri": image.url}}
    else:
        raise BadRequestError(
            "Bedrock cannot fetch an image from the web. Use Image.from_bytes, or an s3:// address."
        )
    return {"image": {"format": kind.lower().replace("jpg", "jpeg"), "source": source}}


def _document(file: File, number: int) -> list[Json]:
    """A document's name must be plain and unique in the request, so the real one follows as text.

    Converse also wants text beside a document, and refuses a cache point straight after one.
    """
    kind, name = bare_type(file), f"document-{number}"
    format = EXTENSIONS.get(kind) or kind.rpartition("/")[2]
    return [
        {"document": {"format": format, "name": name, "source": {"bytes": file.base64}}},
        {"text": f"[{name} is {described(file)}.]"},
    ]


def _content(content: Content, numbers: Iterator[int]) -> list[Json]:
    """`numbers` counts the documents of the whole request."""
    blocks: list[Json] = []
    for part in (content,) if isinstance(content, str) else content:
        if isinstance(part, Image):
            blocks.append(_image(part))
        elif isinstance(part, File):
            blocks += _document(part, next(numbers))
        elif part.strip():
            blocks.append({"text": part})
    return blocks or [{"text": EMPTY}]


def _call(call: ToolCall) -> Json:
    return {"toolUse": {"toolUseId": call.id, "name": wire_name(call.name), "input": call.args}}


def _call_as_text(call: ToolCall) -> Json:
    return {"text": f"[Call {call.id}: {call.name} {encode(call.args).decode()}]"}


def _is_thinking(block: Json) -> bool:
    return "reasoningContent" in block


def _restored(message: AssistantMessage, layout: list[Json]) -> list[Json]:
    text, reasoning = Cutter(message.content), Cutter(message.reasoning)
    calls = iter(message.tool_calls)
    blocks: list[Json] = []
    for block in layout:
        if "text" in block:
            if (piece := text.take(block["text"])).strip():
                blocks.append({"text": piece})
        elif "call" in block:
            blocks.append(_call(next(calls)))
        elif "reasoning" in block:
            thought = {"text": reasoning.take(block["reasoning"]), "signature": block["signature"]}
            if block["signature"]:  # the models that do not sign their reasoning refuse it
                blocks.append({"reasoningContent": {"reasoningText": thought}})
        else:
            blocks.append(block)
    return blocks
