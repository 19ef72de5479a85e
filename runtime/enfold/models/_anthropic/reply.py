"""The reply of Anthropic's Messages API."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from ...errors import RefusalError
from ...events import ReasoningDelta, TextDelta
from ...messages import AssistantMessage, Usage
from .._common.arguments import joined
from .._common.failures import error_from_body
from .._common.wire import (
    KEEP_ALIVE,
    SIGN_OF_LIFE,
    Decoder,
    Deltas,
    Json,
    StreamedCalls,
    decode_object,
    tool_call,
)
from .._profiles import Traits


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Json = {}
    content_block: Json | None = None
    message: Json | str | None = None
    usage: Json | None = None
    error: Json | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class AnthropicDecoder(Decoder):
    def __init__(self, model: str, issuer: str, prefix: int, traits: Traits) -> None:
        super().__init__(model, issuer, prefix, traits)
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}
        self._stop: Json = {}

    def feed(self, data: bytes) -> Deltas:
        if data.startswith(b"[DONE]"):
            return KEEP_ALIVE
        event = _decode_event(data)
        if event.type == "content_block_delta":
            return self._add(event.index, event.delta)
        if event.error or event.type == "error":
            raise error_from_body(data)
        if event.type == "content_block_start" and (block := event.content_block):
            self._blocks[event.index] = block
            if block.get("type") == "tool_use":
                return (self.streamed.begin(event.index, block.get("id"), block.get("name")),)
            if block.get("text"):
                return (TextDelta(block["text"]),)
            if block.get("thinking"):
                return (ReasoningDelta(block["thinking"]),)
            return SIGN_OF_LIFE
        if event.type == "message_start" and isinstance(event.message, dict):
            self._take(event.message)
        elif event.type == "message_delta":
            self._stop |= {k: v for k, v in event.delta.items() if v is not None}
            self._usage |= {k: v for k, v in (event.usage or {}).items() if v is not None}
        elif event.type == "message_stop":
            self.done = True
        elif event.type != "content_block_stop":
            return KEEP_ALIVE
        return ()

    def _add(self, index: int, delta: Json) -> Deltas:
        kind = delta["type"]
        if kind == "text_delta":
            self._pieces[index, "text"].append(delta["text"])
            return (TextDelta(delta["text"]),)
        if kind == "thinking_delta":
            self._pieces[index, "thinking"].append(delta["thinking"])
            return (ReasoningDelta(delta["thinking"]),) if delta["thinking"] else SIGN_OF_LIFE
        if kind == "input_json_delta":
            self._pieces[index, "input"].append(delta["partial_json"])
            return self.streamed.add(index, delta["partial_json"])
        if kind == "signature_delta":
            self._pieces[index, "signature"].append(delta["signature"])
        elif kind == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif kind == "compaction_delta":
            self._blocks[index] |= {key: value for key, value in delta.items() if key != "type"}
        return SIGN_OF_LIFE

    def feed_whole(self, data: bytes) -> None:
        reply = decode_object(data)
        if reply.get("error"):
            raise error_from_body(reply)
        self._take({**reply, "content": reply["content"]})

    def _take(self, reply: Json) -> None:
        self._blocks = dict(enumerate(reply.get("content") or ()))
        self._pieces.clear()  # a gateway that retries starts the message again
        self.streamed = StreamedCalls()
        self._usage = reply.get("usage") or {}
        self._stop = reply

    def message(self) -> AssistantMessage:
        if self._stop.get("stop_reason") == "refusal":
            why = (self._stop.get("stop_details") or {}).get("explanation") or "no reason given"
            raise RefusalError(f"The model declined to answer: {why}")
        for (index, key), pieces in self._pieces.items():
            block = self._blocks[index]
            if key != "input":
                block[key] = (block.get(key) or "") + "".join(pieces)
            elif arguments := joined([*filter(None, pieces)]):
                is_ours = block["type"] == "tool_use"
                block[key] = arguments if is_ours else tool_call("-", "", arguments).args
        text, reasoning, calls, layout = "", "", [], []
        for block in self._blocks.values():
            block = {key: value for key, value in block.items() if value is not None}
            if block["type"] == "text":
                text += block["text"]
                block["text"] = len(block["text"])
            elif block["type"] == "thinking":
                reasoning += block.get("thinking", "")
                block["thinking"] = len(block.get("thinking", ""))
            elif block["type"] == "tool_use":
                call_id, name, args = (block.pop(key, None) for key in ("id", "name", "input"))
                calls.append(tool_call(call_id, name, args))
            layout.append(block)
        is_plain = all(block["type"] in ("text", "tool_use") for block in layout)
        private = None if is_plain else {"blocks": layout}
        reason = self._stop.get("stop_reason")
        return self._build(text, reasoning, calls, _usage(self._usage), reason, private)


def _usage(usage: Json) -> Usage:
    """A compaction is billed, but is not part of the totals."""
    steps = usage.get("iterations") or ()
    return sum((_counts(one) for one in steps if one.get("type") == "compaction"), _counts(usage))


def _counts(usage: Json) -> Usage:
    read = int(usage.get("cache_read_input_tokens") or 0)
    written = int(usage.get("cache_creation_input_tokens") or 0)
    return Usage(
        int(usage.get("input_tokens") or 0) + read + written,
        int(usage.get("output_tokens") or 0),
        read,
        written,
        int((usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0),
        int((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0),
    )
