"""A turn's events as the chunks of the AI SDK's UI message stream."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from .._api.requests import RunResult
from ..events import (
    Event,
    Interrupt,
    Progress,
    ReasoningDelta,
    Reply,
    SubagentEvent,
    TextDelta,
    ToolCallDelta,
    ToolEnd,
    Withdrawn,
)
from ..messages import Message, ToolCall
from ._agent import AgentTarget
from ._ai_sdk_messages import ASIDE, ON_SERVER, WAITING, Part, asked_calls, file_parts, tool_outcome
from ._chats import Items, Translator, as_events
from ._client_tools import is_for_client
from ._errors import Refusal
from ._events import event_fields, progress_data
from ._outgoing import WITHDRAWN, tokens

_FINISH_REASONS = {
    None: "stop",
    "length": "length",
    "limit": "length",
    "moderation": "content-filter",
    "error": "error",
}


class Chunks(Translator):
    """One assistant message of the client has all replies to a user's message, each as a step."""

    def __init__(
        self,
        target: AgentTarget,
        version: int,
        *,
        message_id: str | None = None,
        earlier: Sequence[Message] = (),
        denied: Mapping[str, str] = {},
    ) -> None:
        self._target, self._version, self._message_id = target, version, message_id
        self._earlier, self._denied = earlier, denied
        self._numbers = count()
        self._in_step = self._has_deltas = False
        self._text: tuple[str, str] | None = None  # the kind and the id of the open text
        self._streamed: dict[str, str] = {}  # the names of the calls whose arguments are arriving
        self._calls: dict[str, str] = {}  # those of the last reply's calls
        self._ended: set[str] = set()
        self._opening: list[Part] = []

    def go_on_from(self, parts: Iterable[Part]) -> None:
        """The client has these tool parts already, and adds what follows to their message."""
        for part in parts:
            id = part["toolCallId"]
            self._calls[id] = part["type"].removeprefix("tool-")
            if part.get("state") in ("output-available", "output-error", "output-denied"):
                if not part.get("preliminary") and part.get("output") != WAITING:
                    self._ended.add(id)
            elif id.startswith(ASIDE):
                approved = (part.get("approval") or {}).get("approved")
                if approved is not None:
                    kind = "tool-output-available" if approved else "tool-output-denied"
                    self._opening.append({"type": kind, "toolCallId": id, "output": "Approved."})
                    self._ended.add(id)

    def begin(self, turn: str | None) -> Items:
        named = {"messageId": self._message_id} if self._message_id else {}
        yield {"type": "start", **named, "messageMetadata": {"turn": turn, "status": "running"}}
        yield from self._opening
        for event in as_events(self._earlier):
            yield from self.add(event)

    def add(self, event: Event) -> Items:
        match event:
            case TextDelta(text):
                yield from self._write("text", text)
            case ReasoningDelta(text):
                yield from self._write("reasoning", text)
            case ToolCallDelta(_, id, name, text) if id:
                yield from self._step()
                if id not in self._streamed:
                    self._streamed[id] = name
                    yield from self._close_text()
                    start = {"toolCallId": id, "toolName": name, **ON_SERVER}
                    yield {"type": "tool-input-start", **start}
                yield {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": text}
            case Withdrawn() if self._has_deltas:
                yield from self._withdraw()
            case Reply(reply):
                yield from self._step()
                yield from self._close_text()
                for call in reply.tool_calls:
                    self._streamed.pop(call.id, None)
                    yield _input(call)
                yield from self._drop_streamed()
                self._calls, self._ended = {call.id: call.name for call in reply.tool_calls}, set()
                self._has_deltas = False
            case ToolEnd(call, result) if call.id not in self._ended:
                if call.id not in self._calls:
                    yield _input(call)
                self._ended.add(call.id)
                state, fields = tool_outcome(result, self._denied)
                fields.pop("approval", None)
                yield {"type": f"tool-{state}", "toolCallId": call.id, **fields}
                yield from file_parts(result)
            case Progress(data):
                yield {"type": "data-progress", "data": progress_data(data), "transient": True}
            case SubagentEvent(path, inner):
                yield {"type": "data-subagent", "data": event_fields(event), "transient": True}
                id = path[0].partition(":")[2]
                if id in self._calls and isinstance(inner, Reply) and inner.message.content:
                    shown = {"output": inner.message.content, "preliminary": True}
                    yield {"type": "tool-output-available", "toolCallId": id, **shown}

    def _step(self) -> Items:
        if not self._has_deltas:
            if self._in_step:
                yield {"type": "finish-step"}
            yield {"type": "start-step"}
            self._in_step = self._has_deltas = True

    def _write(self, kind: str, text: str) -> Items:
        yield from self._step()
        if self._text is None or self._text[0] != kind:
            yield from self._close_text()
            self._text = kind, str(next(self._numbers))
            yield {"type": f"{kind}-start", "id": self._text[1]}
        yield {"type": f"{kind}-delta", "id": self._text[1], "delta": text}

    def _close_text(self) -> Items:
        if self._text is not None:
            yield {"type": f"{self._text[0]}-end", "id": self._text[1]}
            self._text = None

    def _withdraw(self) -> Items:
        if self._version >= 7:
            self._text, self._streamed = None, {}
            yield {"type": "reset-step"}
        else:
            yield from self._drop_streamed()
            yield from self._write("text", WITHDRAWN)
            yield from self._close_text()

    def _drop_streamed(self) -> Items:
        for id, name in self._streamed.items():
            call = {"toolCallId": id, "toolName": name, "input": {}, **ON_SERVER}
            yield {"type": "tool-input-error", **call, "errorText": "The call was withdrawn."}
        self._streamed = {}

    def end(self, result: RunResult[Any]) -> Items:
        reason = _FINISH_REASONS[result.stop_reason]
        if result.status == "paused":
            reason = "tool-calls"
            open = {id: name for id, name in self._calls.items() if id not in self._ended}
            for question, call in asked_calls(self._target, result.interrupts, open):
                yield from _ask(question, call)
            for id in open:
                yield {"type": "tool-output-available", "toolCallId": id, "output": WAITING}
        else:
            yield from self._leave_step()
            if self._target.structured:
                yield {"type": "data-output", "data": result.output}
        if self._in_step:
            yield {"type": "finish-step"}
        about = {"status": result.status, "usage": tokens(result.usage)}
        yield {"type": "finish", "finishReason": reason, "messageMetadata": about}

    def _leave_step(self) -> Items:
        """A message whose last step has results would make the client send it again by itself."""
        yield from self._close_text()
        yield from self._drop_streamed()
        for id in self._calls.keys() - self._ended:
            yield {"type": "tool-output-error", "toolCallId": id, "errorText": "The run stopped."}
        if self._calls:
            yield from self._step()

    def cancelled(self) -> Items:
        yield from self._leave_step()
        yield {"type": "message-metadata", "messageMetadata": {"status": "cancelled"}}
        yield {"type": "abort"}

    def failed(self, refusal: Refusal) -> Items:
        yield from self._close_text()
        yield {"type": "error", "errorText": refusal.message}


def _ask(question: Interrupt, call: ToolCall | None) -> Items:
    if call is None:
        yield {"type": "data-question", "id": question.id, "data": question}
    elif is_for_client(question):
        yield _input(call) | {"providerExecuted": False}
    else:
        yield _input(call)  # The arguments that are approved may differ from the model's.
        yield {"type": "tool-approval-request", "approvalId": question.id, "toolCallId": call.id}


def _input(call: ToolCall) -> Part:
    fields = {"toolCallId": call.id, "toolName": call.name, "input": call.args}
    return {"type": "tool-input-available", **fields, **ON_SERVER}
