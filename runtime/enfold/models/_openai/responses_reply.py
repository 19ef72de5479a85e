"""The reply of the Responses API."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import msgspec

from ...errors import BadReplyError, RefusalError
from ...events import ReasoningDelta, TextDelta
from ...messages import AssistantMessage, ToolCall, Usage
from .._common.arguments import joined
from .._common.failures import error_from_body
from .._common.wire import KEEP_ALIVE, SIGN_OF_LIFE, Decoder, Deltas, Json, decode_object, tool_call
from .._profiles import Traits


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    arguments: Any = None
    item: Json | None = None
    output_index: int | None = None
    response: msgspec.Raw = msgspec.Raw()
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.done"}
# A stream's last event may repeat the status with which the response began.
_ORDINARY_STATUSES = (None, "completed", "queued", "in_progress")
_WAITING = {"response.queued", "response.in_progress", "response.keep_alive", "response.heartbeat"}


class ResponsesDecoder(Decoder):
    def __init__(self, model: str, issuer: str, traits: Traits) -> None:
        super().__init__(model, issuer, traits=traits)
        self._arguments: defaultdict[int | None, list[str]] = defaultdict(list)
        self._call_at: dict[str | None, int | None] = {}
        self._finished: list[tuple[int, Json]] = []
        self._response: Json = {}

    def feed(self, data: bytes) -> Deltas:
        if data.startswith(b"[DONE]"):
            return KEEP_ALIVE
        event = _decode_event(data)
        kind = event.type
        if kind == "response.output_text.delta":
            return (TextDelta(event.delta or ""),)
        if kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            return (ReasoningDelta(event.delta or ""),)
        if kind == "response.function_call_arguments.delta":
            self._arguments[event.output_index].append(event.delta or "")
            return self.streamed.add(event.output_index, event.delta or "")
        if kind == "response.function_call_arguments.done" and event.arguments:
            self._arguments[event.output_index] = [event.arguments]
        if kind == "error" or event.error:
            raise error_from_body(data)
        if event.item and event.item.get("type") == "function_call":
            item = event.item
            self._call_at[item.get("call_id")] = event.output_index
            call = self.streamed.begin(event.output_index, item.get("call_id"), item.get("name"))
            if kind == "response.output_item.added":
                return (call,)
        if kind == "response.output_item.done" and event.item:
            self._finished.append((event.output_index or 0, event.item))
        elif kind in _ENDS:
            self.feed_whole(bytes(event.response))
            if kind == "response.incomplete":
                self._response["status"] = "incomplete"
            self.done = True
        elif not kind.startswith("response.") or kind in _WAITING:
            return KEEP_ALIVE
        elif kind != "response.created":
            return SIGN_OF_LIFE
        return ()

    def feed_whole(self, data: bytes) -> None:
        self._response = decode_object(data)
        if self._response.get("error") or self._response.get("status") == "failed":
            raise error_from_body(self._response.get("error"))

    def message(self) -> AssistantMessage:
        response = self._response
        # The last event repeats the items, but some servers leave them out of it.
        items = [item for _, item in sorted(self._finished, key=lambda entry: entry[0])]
        if len(items) < len(response.get("output") or ()):
            items = response["output"]
        if not items and "output" not in response:
            raise BadReplyError("The reply has no output in it.")
        if not self.done and response.get("status") in ("queued", "in_progress"):
            raise BadReplyError(f"The response is not finished; it is {response['status']}.")
        for item in items:  # some servers stream a call's arguments, and leave them out of its item
            if item["type"] == "function_call" and item.get("arguments") in (None, "", "{}"):
                index = self._call_at.get(item.get("call_id"), -1)
                item["arguments"] = joined(self._arguments[index])
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        layout = [_take_apart(item, texts, thoughts, calls) for item in items]
        reason = stop_reason(response)
        if reason is None and response.get("status") not in _ORDINARY_STATUSES:
            reason = str(response["status"])
        if reason is None and items and items[-1].get("status") == "incomplete":
            reason = "incomplete"
        is_plain = all(
            i["type"] in ("message", "function_call") and i.keys() <= _PLAIN for i in layout
        )
        return self._build(
            "".join(texts),
            "".join(thoughts),
            calls,
            _usage(response.get("usage") or {}),
            reason,
            None if is_plain else {"items": layout},
        )


def stop_reason(response: Json) -> str | None:
    """Why a response ended early, if it did."""
    if response.get("status") != "incomplete":
        return "cancelled" if response.get("status") == "cancelled" else None
    reason = (response.get("incomplete_details") or {}).get("reason")
    return "content_filter" if reason == "content_filter" else "incomplete"


_PLAIN = {"type", "id", "role", "status", "content"}


def _take_apart(item: Json, texts: list[str], thoughts: list[str], calls: list[ToolCall]) -> Json:
    """Move an item's text into the lists, and return what is left of it."""
    rest = {k: v for k, v in item.items() if v is not None and k != "created_by"}
    if item["type"] == "function_call":
        calls.append(tool_call(item.get("call_id"), item.get("name"), item.get("arguments")))
        return {
            k: v for k, v in rest.items() if k not in ("call_id", "name", "arguments", "status")
        }
    if item["type"] == "message":
        parts = item.get("content") or ()
        if refusal := "".join(part.get("refusal") or "" for part in parts):
            raise RefusalError(f"The model declined to answer: {refusal}")
        texts.append("".join(part.get("text") or "" for part in parts))
        return {"status": "completed", **rest, "content": len(texts[-1])}
    if item["type"] == "reasoning":
        rest.pop("status", None)
        rest.setdefault("summary", [])
        for key in ("summary", "content"):
            if key in rest:
                thoughts += [part["text"] for part in rest[key]]
                rest[key] = [part | {"text": len(part["text"])} for part in rest[key]]
    return rest


def _usage(usage: Json) -> Usage:
    details = usage.get("input_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0),
        int(usage.get("output_tokens") or 0),
        int(details.get("cached_tokens") or 0),
        int(details.get("cache_write_tokens") or 0),
        int((usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0),
    )
