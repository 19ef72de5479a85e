"""The reply of Bedrock's Converse API."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections import defaultdict

from ...events import ReasoningDelta, TextDelta
from ...messages import AssistantMessage, Usage
from .._common.wire import KEEP_ALIVE, SIGN_OF_LIFE, Decoder, Deltas, Json, decode_object, tool_call
from .._profiles import Traits

_NEWS = {"role", "contentBlockIndex", "stopReason", "usage"}


class _OpenBlock:
    def __init__(self) -> None:
        self.start: Json = {}
        self.pieces: defaultdict[str, list[str]] = defaultdict(list)
        self.results: list[Json] = []

    def close(self) -> list[Json]:
        """The block as a whole reply has it. One index can carry both reasoning and text."""
        joined = {key: "".join(pieces) for key, pieces in self.pieces.items()}
        blocks: list[Json] = []
        if "redactedContent" in joined:
            data = b64encode(b"".join(map(b64decode, self.pieces["redactedContent"]))).decode()
            blocks.append({"reasoningContent": {"redactedContent": data}})
        elif joined.keys() & {"reasoning", "signature"}:
            thought = {"text": joined.get("reasoning", ""), "signature": joined.get("signature")}
            blocks.append({"reasoningContent": {"reasoningText": thought}})
        if "text" in joined:
            blocks.append({"text": joined["text"]})
        if "toolUse" in self.start:
            blocks.append({"toolUse": {**self.start["toolUse"], "input": joined.get("input")}})
        if "toolResult" in self.start:
            blocks.append({"toolResult": {**self.start["toolResult"], "content": self.results}})
        return blocks


class BedrockDecoder(Decoder):
    def __init__(self, model: str, issuer: str, prefix: int, traits: Traits) -> None:
        super().__init__(model, issuer, prefix, traits)
        self._open: defaultdict[int, _OpenBlock] = defaultdict(_OpenBlock)
        self._blocks: list[Json] = []
        self._usage: Json | None = None
        self._reason: str | None = None

    def feed(self, data: bytes) -> Deltas:
        event = decode_object(data)  # the events' fields tell them apart
        if "delta" in event:
            return self._add(self._open[event["contentBlockIndex"]], event["delta"])
        if "start" in event:
            block = self._open[event["contentBlockIndex"]]
            block.start = event["start"]
            if (use := block.start.get("toolUse")) and use.get("type") != "server_tool_use":
                return (self.streamed.begin(block, use.get("toolUseId"), use.get("name")),)
            return SIGN_OF_LIFE
        self._reason = event.get("stopReason", self._reason)
        self._usage = event.get("usage", self._usage)
        self.done = self._reason is not None and self._usage is not None
        return () if event.keys() & _NEWS else KEEP_ALIVE

    def _add(self, block: _OpenBlock, delta: Json) -> Deltas:
        if "text" in delta:
            block.pieces["text"].append(delta["text"])
            return (TextDelta(delta["text"]),)
        if "toolUse" in delta:
            block.pieces["input"].append(delta["toolUse"]["input"])
            return self.streamed.add(block, delta["toolUse"]["input"])
        block.results += delta.get("toolResult", ())
        thought = delta.get("reasoningContent", {})
        for key in thought.keys() & {"signature", "redactedContent"}:
            block.pieces[key].append(thought[key])
        if thought.get("text"):
            block.pieces["reasoning"].append(thought["text"])
            return (ReasoningDelta(thought["text"]),)
        return SIGN_OF_LIFE

    def feed_whole(self, data: bytes) -> None:
        reply = decode_object(data)
        self._blocks = reply["output"]["message"]["content"]
        self._usage = reply.get("usage")
        self._reason = reply.get("stopReason")

    def message(self) -> AssistantMessage:
        text, reasoning, calls = "", "", []
        layout: list[Json] = []
        for block in self._blocks or [b for each in self._open.values() for b in each.close()]:
            if "citationsContent" in block:
                cited = block["citationsContent"].get("content", ())
                block = {"text": "".join(part.get("text", "") for part in cited)}
            if "text" in block:
                text += block["text"]
                block = {"text": len(block["text"])}
            elif use := block.get("toolUse"):
                call = tool_call(use.get("toolUseId"), use.get("name"), use.get("input"))
                if use.get("type") == "server_tool_use":
                    block = {"toolUse": {**use, "input": call.args}}
                else:
                    calls.append(call)
                    block = {"call": True}
            elif thought := block.get("reasoningContent", {}).get("reasoningText"):
                piece = thought.get("text", "")
                reasoning += piece
                block = {"reasoning": len(piece), "signature": thought.get("signature")}
            layout.append(block)
        is_opaque = any(
            b.get("signature") or not b.keys() & {"text", "call", "reasoning"} for b in layout
        )
        private = {"blocks": layout} if is_opaque else None
        return self._build(text, reasoning, calls, _usage(self._usage or {}), self._reason, private)


def _usage(usage: Json) -> Usage:
    read = int(usage.get("cacheReadInputTokens") or 0)
    written = int(usage.get("cacheWriteInputTokens") or 0)
    total = int(usage.get("inputTokens") or 0) + read + written
    details = usage.get("cacheDetails") or ()
    for_an_hour = sum(int(one["inputTokens"]) for one in details if one["ttl"] == "1h")
    return Usage(total, int(usage.get("outputTokens") or 0), read, written, 0, for_an_hour)
