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
from .._common.wire import (
    KEEP_ALIVE,
    SIGN_OF_LIFE,
    Decoder,
    Deltas,
    Json,
    encode,
    is_cut_off,
    tool_call,
)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(Struct, gc=False):
    """A whole message, or a delta of one."""

    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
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
    message: Any = None  # of an error that is not under "error"
    x_groq: Json | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _OpenCall:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []
        self.extra: Any = None
        self.index = -1  # its place in the reply, once it has a name or arguments

    def is_followed_by(self, call: _Call, function: _Function) -> bool:
        """Whether a delta starts another call. Some servers give every call the same index."""
        if not (function.name and self.name):
            return False
        if call.id and self.id and call.id != self.id:
            return True
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        piece = function.arguments
        opens = piece.lstrip().startswith("{") if isinstance(piece, str) else bool(piece)
        is_new = opens or function.name != self.name
        return is_new and tool_call("-", "", "".join(self.arguments)).broken_args is None


class _ThinkTags:
    """Splits off the <think> block with which some servers begin the text."""

    def __init__(self) -> None:
        self.state = "start"
        self.held = ""
        self.blanks: list[str] = []  # the white space before the first word

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        text, self.held, thought = self.held + text, "", ""
        if self.state == "start":
            start = text.lstrip()
            self.blanks.append(text[: len(text) - len(start)])
            if start.startswith("<think>"):
                self.state, text, self.blanks = "inside", start.removeprefix("<think>"), []
            elif "<think>".startswith(start):
                self.held, text = start, ""
            else:
                self.state, text, self.blanks = "text", "".join(self.blanks) + start, []
        if self.state == "inside":
            thought, closed, text = text.partition("</think>")
            if closed:
                self.state = "after"
            elif (at := thought.rfind("<")) >= 0 and "</think>".startswith(thought[at:]):
                thought, self.held = thought[:at], thought[at:]
        if self.state == "after" and (text := text.lstrip()):
            self.state = "text"
        return thought, text

    def close(self) -> tuple[str, str]:
        held, self.held, self.blanks = "".join(self.blanks) + self.held, "", []
        return (held, "") if self.state == "inside" else ("", held)


class ChatDecoder(Decoder):
    def __init__(self, model: str, issuer: str, prefix: int = 0) -> None:
        super().__init__(model, issuer, prefix)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._tags = _ThinkTags()
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._details: list[Json] = []
        self._private: Json = {}
        self._usage: Json | None = None
        self._reason: str | None = None
        self._answered = False

    def feed(self, data: bytes) -> Deltas:
        if data.startswith(b"[DONE]"):
            self.done = True
            return ()
        before = self._answered, self._reason, self._usage
        choice = self._choice(data)
        if choice is None or (part := choice.delta) is None:
            return KEEP_ALIVE if before == (self._answered, self._reason, self._usage) else ()
        text = part.content
        if type(text) is str and text and self._tags.state == "text" and part == _Part(text):
            # Nearly every event is plain text, so it skips the checks below.
            self._text.append(text)
            return (TextDelta(text),)
        deltas = self._add(part)
        if deltas or text or part.refusal or part.reasoning_details or part.extra_content:
            return deltas
        return KEEP_ALIVE if before == (self._answered, self._reason, self._usage) else ()

    def feed_whole(self, data: bytes) -> None:
        choice = self._choice(data)
        if choice is not None and choice.message is not None:
            for index, call in enumerate(choice.message.tool_calls or ()):
                call.index = index
            self._add(choice.message)

    def is_complete(self) -> bool:
        return self.done or bool(self._reason and self._usage)

    def flush(self) -> Deltas:
        return self._record(*self._tags.close())

    def _choice(self, data: bytes) -> _Choice | None:
        chunk = _decode(data)
        if chunk.error or (chunk.message and chunk.choices is None):
            raise error_from_body(data)
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage")):
            self._usage = usage
        for choice in chunk.choices or ():
            if choice.error:
                raise error_from_body(choice.error)
            if not choice.index:
                # A gateway may call a cut-off reply "tool_calls", or close it with a second "stop".
                if choice.finish_reason and not is_cut_off(self._reason):
                    native = str(choice.native_finish_reason)
                    self._reason = native if is_cut_off(native) else choice.finish_reason
                return choice
        return None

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
        if text and self._tags.state != "text":
            tagged, text = self._tags.feed(text)
            thought += tagged
        if part.refusal:
            self._refusal.append(part.refusal)
        if part.extra_content:
            self._private["extra_content"] = part.extra_content
        if part.tool_calls:
            pieces = [piece for call in part.tool_calls for piece in self._add_call(call)]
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

    def _add_call(self, call: _Call) -> Deltas:
        function = call.function or _Function()
        current = self._call_at.get(call.index)
        if call.index is None and call.id and not function.name:
            current = next((known for known in self._calls if known.id == call.id), current)
        if current is None or current.is_followed_by(call, function):
            current = self._call_at[call.index] = _OpenCall()
            self._calls.append(current)
        current.id = current.id or call.id or ""
        current.extra = call.extra_content or current.extra
        # Some servers send the name in pieces, and others repeat it in every chunk.
        if function.name and function.name != current.name:
            current.name += function.name
        arguments = function.arguments or ""
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        if text:
            current.arguments.append(text)
        if not (current.name or current.arguments):  # some servers send calls that stay empty
            return SIGN_OF_LIFE
        current.index = self.streamed.begin(current, current.id, current.name).index
        return self.streamed.add(current, text)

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
        calls = sorted((call for call in self._calls if call.index >= 0), key=lambda c: c.index)
        private = self._private
        if any(call.extra for call in calls):
            private["calls"] = [call.extra for call in calls]
        reasoning = "".join(self._reasoning)
        if self._details:
            texts = [(d, key) for d in self._details for key in ("text", "summary") if key in d]
            reasoning = "".join("".join(detail[key]) for detail, key in texts) or reasoning
            for detail, key in texts:
                detail[key] = sum(map(len, detail[key]))
            private["details"] = self._details
        return self._build(
            "".join(self._text),
            reasoning,
            [tool_call(call.id, call.name, "".join(call.arguments)) for call in calls],
            _usage(self._usage, self.model) if self._usage else NO_USAGE,
            self._reason,
            private,
        )


def _text_of(parts: Sequence[Json] | str) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part.get("text") or "" for part in parts if part.get("type", "text") == "text")


def _usage(usage: Json, model: str) -> Usage:
    prompt = usage.get("prompt_tokens_details") or {}
    cached = (
        prompt.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("num_cached_tokens")  # Mistral
        or usage.get("cached_tokens")  # Together
    )
    read, written = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    thought = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    if model.startswith("xai:") and usage.get("total_tokens") == read + written + thought:
        written += thought  # xAI counts the reasoning apart
    return Usage(
        read, written, int(cached or 0), int(prompt.get("cache_write_tokens") or 0), thought
    )
