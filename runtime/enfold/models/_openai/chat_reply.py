"""The reply of the Chat Completions API, with the quirks of the servers that copy it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ...errors import BadReplyError, RefusalError
from ...events import Delta, ReasoningDelta, TextDelta
from ...messages import NO_USAGE, AssistantMessage, Usage
from .._common.failures import error_from_body
from .._common.stops import is_cut_off, is_known_failure, is_normal, usual_reason
from .._common.wire import (
    DEFAULT_TRAITS,
    KEEP_ALIVE,
    SIGN_OF_LIFE,
    Decoder,
    Deltas,
    Json,
    tool_call,
)
from .._profiles import Traits
from .chat_calls import CallPiece, ChatCalls
from .think_tags import ThinkTags, split_unopened


class _Part(Struct, gc=False):
    """A whole message, or a delta of one."""

    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    tool_calls: list[CallPiece] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Part | None = None
    message: _Part | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None  # OpenRouter's, from the provider behind it
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    error: Any = None
    # Errors that are not under "error": most servers', Z.ai's, Qianfan's and MiniMax's.
    message: Any = None
    msg: Any = None
    error_msg: Any = None
    base_resp: Json | None = None
    x_groq: Json | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class ChatDecoder(Decoder):
    def __init__(
        self, model: str, issuer: str, prefix: int = 0, traits: Traits = DEFAULT_TRAITS
    ) -> None:
        super().__init__(model, issuer, prefix, traits)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._tags = ThinkTags(holds=traits.think_tags == "opened_in_prompt")
        self._calls = ChatCalls(self.streamed)
        self._details: list[Json] = []
        self._private: Json = {}
        self._usage: Json | None = None
        self._reason = ""
        self._answered = False

    def feed(self, data: bytes) -> Deltas:
        if data.startswith(b"[DONE]"):
            self.done = True
            return ()
        before = self._answered, self._reason, self._usage
        choice = self._choice(data)
        if choice is None or (part := choice.delta) is None:
            if choice is not None and choice.message and choice.finish_reason and not before[0]:
                return self._add_whole(choice.message)  # the reply is this one event
            return KEEP_ALIVE if before == (self._answered, self._reason, self._usage) else ()
        text = part.content
        if type(text) is str and text and self._tags.state == "text" and part == _Part(text):
            # Nearly every event is plain text, so it skips the checks below.
            self._text.append(text)
            return (TextDelta(text),)
        deltas = self._add(part)
        if deltas or text or part.refusal or part.reasoning_details or part.extra_content:
            return deltas or SIGN_OF_LIFE
        return KEEP_ALIVE if before == (self._answered, self._reason, self._usage) else ()

    def feed_whole(self, data: bytes) -> None:
        choice = self._choice(data)
        if choice is not None and choice.message is not None:
            self._add_whole(choice.message)

    def _add_whole(self, message: _Part) -> Deltas:
        for index, call in enumerate(message.tool_calls or ()):
            call.index = index
        return self._add(message)

    def is_complete(self) -> bool:
        return self.done or bool(self._reason and self._usage)

    def flush(self) -> Deltas:
        held = self._record(*self._tags.close(cut_off=is_cut_off(self._reason)))
        return [*held, *self._calls.flush()]

    def _choice(self, data: bytes) -> _Choice | None:
        chunk = _decode(data)
        if chunk.error or (chunk.base_resp and chunk.base_resp.get("status_code")):
            raise error_from_body(data)
        if chunk.choices is None and (chunk.message or chunk.msg or chunk.error_msg):
            raise error_from_body(data)
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage")):
            self._usage = usage
        for choice in chunk.choices or ():
            if choice.error:
                raise error_from_body(choice.error)
            if not choice.index:
                if choice.finish_reason:
                    self._note_reason(choice)
                return choice
        return None

    def _note_reason(self, choice: _Choice) -> None:
        """A gateway may give a broken reply a normal reason, at once or in a second event."""
        if is_normal(self._reason):
            native = usual_reason(str(choice.native_finish_reason), self.traits)
            given = usual_reason(choice.finish_reason, self.traits)
            self._reason = native if is_known_failure(native) else given

    def _add(self, part: _Part) -> Deltas:
        self._answered = True
        text = part.content or ""
        thought = part.reasoning_content or part.reasoning
        if not isinstance(thought, str):
            thought = ""
        if part.reasoning_content is not None:
            self._private["reasoning_content"] = True
        if part.reasoning_details:
            detailed = "".join(map(self._add_detail, part.reasoning_details))
            thought = thought or detailed
        if not isinstance(text, str):  # Mistral
            thought += "".join(_text_of(p.get("thinking") or ()) for p in text)
            text = _text_of(text)
        if thought:  # the server splits the reasoning off by itself
            self._tags.holds = False
        if text and self._tags.state != "text":
            tagged, text = self._tags.feed(text)
            thought += tagged
        if part.refusal:
            self._refusal.append(part.refusal)
        if part.extra_content:
            self._private["extra_content"] = part.extra_content
        if part.tool_calls:
            pieces = [piece for call in part.tool_calls for piece in self._calls.add(call)]
            return [*self._record(thought, text), *pieces]
        return self._record(thought, text)

    def _record(self, thought: str, text: str) -> Deltas:
        deltas: list[Delta] = []
        if thought:
            self._reasoning.append(thought)
            deltas.append(ReasoningDelta(thought))
        if text:
            self._text.append(text)
            deltas.append(TextDelta(text))
        return deltas

    def _add_detail(self, detail: Json) -> str:
        """Join a piece of OpenRouter's `reasoning_details` to its block, and give its text."""
        last = self._details[-1] if self._details else None
        if (
            last is None
            or last.get("signature")
            or "data" in detail
            or any(last.get(key) != detail.get(key) for key in ("type", "index"))
        ):
            self._details.append(last := {})
        for key, value in detail.items():
            if key in ("text", "summary"):
                last.setdefault(key, []).append(value or "")
            elif value or key not in last:
                last[key] = value
        return str(detail.get("text") or detail.get("summary") or "")

    def message(self) -> AssistantMessage:
        self.flush()
        if self._refusal:
            raise RefusalError(f"The model declined to answer: {''.join(self._refusal)}")
        if not (self._answered or self._reason):
            raise BadReplyError("The reply has no message in it.")
        calls = self._calls.finished()
        private = self._private
        if any(call.extra for call in calls):
            private["calls"] = [call.extra for call in calls]
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        if self.traits.think_tags != "paired" and not (reasoning or self._details):
            thought, answer = split_unopened(text)
            if answer or calls:
                text, reasoning = answer, thought
        if self._details:
            texts = [(d, key) for d in self._details for key in ("text", "summary") if key in d]
            reasoning = "".join("".join(detail[key]) for detail, key in texts) or reasoning
            for detail, key in texts:
                detail[key] = sum(map(len, detail[key]))
            private["details"] = self._details
        return self._build(
            text,
            reasoning,
            [tool_call(call.id, call.name, call.arguments.text()) for call in calls],
            _usage(self._usage, self.traits) if self._usage else NO_USAGE,
            self._reason,
            private,
        )


def _text_of(parts: Sequence[Json] | str) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part.get("text") or "" for part in parts if part.get("type", "text") == "text")


def _usage(usage: Json, traits: Traits) -> Usage:
    prompt = usage.get("prompt_tokens_details") or {}
    cached = (
        prompt.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("num_cached_tokens")  # Mistral
        or usage.get("cached_tokens")  # Together
    )
    read, written = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    thought = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    uncounted = int(usage.get("total_tokens") or 0) - read - written
    if traits.reasoning_only_in_total and uncounted > 0:
        written, thought = written + uncounted, thought or uncounted
    return Usage(
        read, written, int(cached or 0), int(prompt.get("cache_write_tokens") or 0), thought
    )
