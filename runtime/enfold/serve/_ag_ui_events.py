"""A turn's events as those of AG-UI."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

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
from ..messages import AssistantMessage
from ._ag_ui_messages import (
    AGAIN,
    Conversation,
    Item,
    arguments,
    calls_in,
    reply_messages,
    result_message,
)
from ._agent import AgentTarget
from ._chats import Items, Translator, call_of
from ._client_tools import is_for_client
from ._errors import Refusal
from ._events import progress_data

_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Speaker:
    """The agent, or one of its subagents, whose events become AG-UI's."""

    is_out_of_step = False  # whether the client has something that only a snapshot can mend

    def __init__(self, conversation: Conversation, run_id: str | None = None) -> None:
        self._conversation = conversation
        self.tag = {"subagentRunId": run_id} if run_id else {}
        self.calls: dict[str, str] = {}  # as in `Conversation.last_calls`
        self._begin_reply()

    def _begin_reply(self) -> None:
        self._id, self._thought_id = uuid4().hex, ""
        self._open = ""  # the kind of text that is arriving
        self._streamed: dict[int, tuple[str, str]] = {}  # each call's id for the client, and text
        self._has_deltas = False

    def add(self, event: Event) -> Items:
        return (item | self.tag for item in self._untagged(event))

    def close(self) -> Items:
        return (item | self.tag for item in self._close())

    def _untagged(self, event: Event) -> Items:
        self._has_deltas |= isinstance(event, TextDelta | ReasoningDelta | ToolCallDelta)
        match event:
            case TextDelta(text):
                if self._open != "text":
                    yield from self._close_text()
                    self._open = "text"
                    yield {"type": "TEXT_MESSAGE_START", "messageId": self._id, "role": "assistant"}
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": self._id, "delta": text}
            case ReasoningDelta(text):
                self._thought_id = f"{self._id}-reasoning"
                thought = {"messageId": self._thought_id}
                if self._open != "reasoning":
                    yield from self._close_text()
                    self._open = "reasoning"
                    yield {"type": "REASONING_START", **thought}
                    yield {"type": "REASONING_MESSAGE_START", **thought, "role": "reasoning"}
                yield {"type": "REASONING_MESSAGE_CONTENT", **thought, "delta": text}
            case ToolCallDelta(index, id, name, text) if id:
                yield from self._stream_call(index, id, name, text)
            case Reply(reply):
                yield from self._end_reply(reply)
            case ToolEnd(call, result) if call.id in self.calls:
                shown = result_message(result, uuid4().hex, self.calls.pop(call.id)) | self.tag
                messages = self._conversation.messages
                if not any(one.get("toolCallId") == shown["toolCallId"] for one in messages):
                    messages.append(shown)
                    fields = {key: shown[key] for key in ("toolCallId", "content")}
                    yield {"type": "TOOL_CALL_RESULT", "messageId": shown["id"], **fields}
            case Progress(data):
                yield {"type": "CUSTOM", "name": "progress", "value": progress_data(data)}

    def _stream_call(self, index: int, id: str, name: str, text: str) -> Items:
        if index not in self._streamed:
            yield from self._close_text()
            self._streamed[index] = self._conversation.new_call_id(id), ""
            start = {"toolCallName": name, "parentMessageId": self._id}
            yield {"type": "TOOL_CALL_START", "toolCallId": self._streamed[index][0], **start}
        id, before = self._streamed[index]
        self._streamed[index] = id, before + text
        if text:
            yield {"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": text}

    def _end_reply(self, reply: AssistantMessage) -> Items:
        ids, streamed = {}, self._streamed
        differs = len(streamed) > len(reply.tool_calls)
        for index, call in enumerate(reply.tool_calls):
            if index not in streamed:
                yield from self._stream_call(index, call.id, call.name, arguments(call))
            id, text = streamed[index]
            if id.rsplit(AGAIN, 1)[0] != call.id:
                id, differs = self._conversation.new_call_id(call.id), True
            ids[call.id] = id
            differs |= "".join(text.split()) != "".join(arguments(call).split())
        yield from self._close()
        if self._has_deltas or ids:
            shown = reply_messages(reply, self._id, self._thought_id, ids)
            self._conversation.messages += [one | self.tag for one in shown]
        self.calls = ids
        self.is_out_of_step = differs
        self._begin_reply()

    def withdraw(self) -> Items:
        if self._has_deltas:
            yield from self.close()
            if self._thought_id:  # A snapshot without any reasoning would leave the client's.
                emptied = {"id": self._thought_id, "role": "reasoning", "content": ""}
                self._conversation.messages.append(emptied | self.tag)
            self.is_out_of_step = True
            self._begin_reply()

    def _close(self) -> Items:
        yield from self._close_text()
        for id, _ in self._streamed.values():
            yield {"type": "TOOL_CALL_END", "toolCallId": id}
        self._streamed = {}

    def _close_text(self) -> Items:
        if self._open == "text":
            yield {"type": "TEXT_MESSAGE_END", "messageId": self._id}
        elif self._open:
            yield {"type": "REASONING_MESSAGE_END", "messageId": self._thought_id}
            yield {"type": "REASONING_END", "messageId": self._thought_id}
        self._open = ""

    @property
    def is_speaking(self) -> bool:
        return self._has_deltas


class Events(Translator):
    def __init__(self, target: AgentTarget, run: Item, conversation: Conversation) -> None:
        self._target, self._run, self._conversation = target, run, conversation
        self._agent = _Speaker(conversation)
        self._agent.calls = conversation.last_calls()
        self._speakers: dict[tuple[str, ...], _Speaker] = {(): self._agent}
        self._owes_snapshot = False

    def begin(self, turn: str | None) -> Items:
        yield {"type": "CUSTOM", "name": "turn", "value": turn}

    def add(self, event: Event) -> Items:
        path: tuple[str, ...] = ()
        if isinstance(event, SubagentEvent):
            path, event = event.path, event.event
            yield from self._start_subagents(path)
        speaker = self._speakers[path]
        if isinstance(event, ToolEnd):
            yield from self._finish_subagents(path, event.call.id, {"type": "success"})
        yield from speaker.withdraw() if isinstance(event, Withdrawn) else speaker.add(event)
        self._owes_snapshot |= speaker.is_out_of_step
        speaker.is_out_of_step = False
        yield from self._mend()

    def _mend(self) -> Items:
        """A snapshot would also drop what another subagent is in the middle of saying."""
        if self._owes_snapshot and not any(one.is_speaking for one in self._speakers.values()):
            self._owes_snapshot = False
            yield self._conversation.snapshot()

    def _start_subagents(self, path: tuple[str, ...]) -> Items:
        for depth in range(1, len(path) + 1):
            if path[:depth] not in self._speakers:
                parent, step = self._speakers[path[: depth - 1]], path[depth - 1]
                child = self._speakers[path[:depth]] = _Speaker(self._conversation, uuid4().hex)
                started = {"type": "SUBAGENT_STARTED", "name": step.partition(":")[0], **child.tag}
                if call := parent.calls.get(step.partition(":")[2]):
                    started["parentToolCallId"] = call
                if parent.tag:
                    started["parentSubagentRunId"] = parent.tag["subagentRunId"]
                yield started

    def _finish_subagents(self, under: tuple[str, ...], call: str | None, outcome: Item) -> Items:
        for path in sorted(self._speakers, key=len, reverse=True):
            is_under = len(path) > len(under) and path[: len(under)] == under
            if is_under and (call is None or path[len(under)].endswith(f":{call}")):
                speaker = self._speakers.pop(path)
                yield from speaker.close()
                yield {"type": "SUBAGENT_FINISHED", **speaker.tag, "outcome": outcome}

    def end(self, result: RunResult[Any]) -> Items:
        usage = result.usage
        counts = {"inputTokens": usage.input_tokens, "outputTokens": usage.output_tokens}
        more: Item = {"usage": [counts | {"totalTokens": usage.total_tokens}]}
        if self._target.structured and result.status != "paused":
            more["result"] = result.output
        if result.stop_reason is not None:
            yield {"type": "CUSTOM", "name": "incomplete", "value": result.stop_reason}
        yield from self.finish(result.interrupts, more)

    def finish(self, questions: Sequence[Interrupt], more: Item | None = None) -> Items:
        yield from self._close()
        calls, interrupts, pending = self._agent.calls, [], []
        for question in self._target.offered(questions):
            call = call_of(question)
            id = calls.get(call.id) if call else None
            if self._target.needs_approver(question):  # The client would have to answer it.
                yield {"type": "CUSTOM", "name": "question", "value": question}
            elif id and is_for_client(question):
                pending.append(id)
            else:
                interrupts.append(self._interrupt(question, id))
        outcome: Item = {"type": "success", "pendingToolCallIds": pending}
        if interrupts:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        yield {"type": "RUN_FINISHED", **self._run, "outcome": outcome, **(more or {})}

    def _interrupt(self, question: Interrupt, call_id: str | None) -> Item:
        payload, schema = question.payload, question.schema
        is_approval = call_of(question) is not None and not is_for_client(question)
        text = payload
        if isinstance(payload, dict):
            text = payload.get("description") or payload.get("message")
        expiry = question.expires_at
        fields = {
            "id": question.id,
            "reason": "tool_call" if is_approval else "input_required",
            "message": question.error or (text if isinstance(text, str) else None),
            "toolCallId": call_id if self._is_own(question, call_id) else None,
            "responseSchema": _APPROVAL if is_approval else schema,
            "expiresAt": expiry and datetime.fromtimestamp(expiry, UTC).isoformat(),
            "metadata": {"payload": payload},
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _is_own(self, question: Interrupt, call_id: str | None) -> bool:
        """A subagent's call may have the id of one of the agent's."""
        call = call_of(question)
        shown = (one for message in self._conversation.messages for one in calls_in(message))
        return any(
            call and (one["id"], one["function"]["name"]) == (call_id, call.name) for one in shown
        )

    def _close(self) -> Items:
        yield from self._finish_subagents((), None, {"type": "suspended"})
        yield from self._agent.close()
        yield from self._mend()

    def cancelled(self) -> Items:
        yield from self._close()
        yield {"type": "RUN_FINISHED", **self._run, "outcome": {"type": "cancelled"}}

    def failed(self, refusal: Refusal) -> Items:
        yield {"type": "RUN_ERROR", "message": refusal.message, "code": str(refusal.status)}
