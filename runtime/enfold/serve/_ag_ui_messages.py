"""Messages in AG-UI's form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from .._values.schema import to_json
from ..messages import AssistantMessage, Image, Message, Part, ToolCall, ToolMessage, UserMessage
from ._chats import Items

Item = dict[str, Any]

AGAIN = "~"  # The client needs a new id for each call, and some models repeat theirs.


class Conversation:
    """The messages that the client has. It can only be made to drop one by a snapshot of all."""

    def __init__(self, messages: Iterable[Item] = ()) -> None:
        self.messages = [*messages]
        self._call_ids = {call["id"] for one in self.messages for call in calls_in(one)}

    def new_call_id(self, id: str) -> str:
        if not id or id in self._call_ids:
            id = f"{id}{AGAIN}{uuid4().hex[:8]}"
        self._call_ids.add(id)
        return id

    def last_calls(self) -> dict[str, str]:
        """The client's ids of the calls of the agent's last reply, by the thread's ids."""
        own = (one for one in reversed(self.messages) if not one.get("subagentRunId"))
        last = next((one for one in own if one["role"] == "assistant"), {})
        return {call["id"].rsplit(AGAIN, 1)[0]: call["id"] for call in calls_in(last)}

    def snapshot(self) -> Item:
        return {"type": "MESSAGES_SNAPSHOT", "messages": self.messages}

    @classmethod
    def of(cls, messages: Iterable[Message]) -> Conversation:
        made, ids = cls(), dict[str, str]()
        for one in messages:
            id = one.id or uuid4().hex
            if isinstance(one, UserMessage):
                made.messages.append({"id": id, "role": "user", "content": _content(one)})
            elif isinstance(one, AssistantMessage):
                ids = {call.id: made.new_call_id(call.id) for call in one.tool_calls}
                made.messages += reply_messages(one, id, f"{id}-reasoning", ids)
            elif isinstance(one, ToolMessage) and one.tool_call_id in ids:
                made.messages.append(result_message(one, id, ids[one.tool_call_id]))
        return made


def calls_in(message: Item) -> list[Item]:
    return message.get("toolCalls") or []


def arguments(call: ToolCall) -> str:
    return call.broken_args or to_json(call.args).decode()


def reply_messages(reply: AssistantMessage, id: str, thought_id: str, ids: dict[str, str]) -> Items:
    if reply.reasoning and thought_id:
        yield {"id": thought_id, "role": "reasoning", "content": reply.reasoning}
    calls = [
        {
            "id": ids[call.id],
            "type": "function",
            "function": {"name": call.name, "arguments": arguments(call)},
        }
        for call in reply.tool_calls
    ]
    shown = {"id": id, "role": "assistant", "content": reply.content}
    yield shown | {"toolCalls": calls} if calls else shown


def result_message(result: ToolMessage, id: str, call_id: str) -> Item:
    shown = {"id": id, "role": "tool", "toolCallId": call_id, "content": _content(result)}
    return shown | {"error": result.text} if result.is_error else shown


def _content(message: Message) -> str | list[Item]:
    return message.content if isinstance(message.content, str) else [*map(_part, message.content)]


def _part(part: Part) -> Item:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Image):
        source = {"type": "data", "value": part.base64, "mimeType": part.media_type}
        return {"type": "document", "source": source, "metadata": {"filename": part.name}}
    if (inline := part.inline()) is None:
        return {"type": "image", "source": {"type": "url", "value": part.url}}
    return {"type": "image", "source": {"type": "data", "mimeType": inline[0], "value": inline[1]}}
