"""A thread as the messages of the AI SDK."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from .._values.files import data_url
from ..events import (
    Interrupt,
)
from ..messages import AssistantMessage, Image, Message, ToolCall, ToolMessage, UserMessage
from ._agent import AgentTarget
from ._chats import Items, call_of
from ._client_tools import is_for_client

Part = dict[str, Any]

# Without `providerExecuted`, the client takes a call for one that it has to run itself.
ON_SERVER = {"providerExecuted": True}
ASIDE = "question-"  # starts the id of a tool part that stands for a subagent's call
# The client sends its approvals only once each other call of the step has an output.
WAITING = "This call waits for an answer."


def asked_calls(
    target: AgentTarget, questions: Iterable[Interrupt], open: dict[str, str]
) -> Iterable[tuple[Interrupt, ToolCall | None]]:
    """Each question, with the call on whose part the client answers it, if there is one.

    Those calls are taken out of `open`, which has the names of calls by their ids.
    """
    for question in target.offered(questions):
        call = None if target.needs_approver(question) else call_of(question)
        if call is not None and open.get(call.id) != call.name:
            call = call.replace(id=ASIDE + question.id)
        elif call is not None:
            del open[call.id]
        yield question, call


def tool_outcome(result: ToolMessage, denied: Mapping[str, str]) -> tuple[str, Part]:
    if result.is_error and (id := denied.get(result.tool_call_id)):
        return "output-denied", {"approval": {"id": id, "approved": False}}
    if result.is_error:
        return "output-error", {"errorText": result.text}
    output: Any = result.text
    if output.startswith(("{", "[")):  # A page draws a tool's data, which the model got as JSON.
        with suppress(ValueError, RecursionError):
            output = msgspec.json.decode(output)
    return "output-available", {"output": output}


def file_parts(message: Message) -> Items:
    for part in () if isinstance(message.content, str) else message.content:
        if isinstance(part, Image):
            media_type = (part.inline() or ["image/*"])[0]
            yield {"type": "file", "mediaType": media_type, "url": part.url}
        elif not isinstance(part, str):
            url = data_url(part)
            yield {"type": "file", "mediaType": part.media_type, "url": url, "filename": part.name}


def reply_id(messages: Sequence[Message]) -> str:
    """The client's id for the replies to the last user's message."""
    users = (one.id for one in reversed(messages) if isinstance(one, UserMessage))
    return f"{next(users, None) or 'first'}-reply"


def ui_messages(
    target: AgentTarget,
    messages: Sequence[Message],
    questions: Sequence[Interrupt],
    denied: Mapping[str, str],
) -> list[Part]:
    shown: list[Part] = []
    calls: dict[str, Part] = {}
    user: list[Message] = []
    for one in messages:
        if isinstance(one, UserMessage):
            user, text = [one], [{"type": "text", "text": one.text}] if one.text else []
            id = one.id or f"waiting-{len(shown)}"
            shown.append({"id": id, "role": "user", "parts": [*file_parts(one), *text]})
        elif isinstance(one, AssistantMessage):
            if not shown or shown[-1]["role"] == "user":
                shown.append({"id": reply_id(user), "role": "assistant", "parts": []})
            texts = {"reasoning": one.reasoning, "text": one.content}
            said = [{"type": k, "text": text, "state": "done"} for k, text in texts.items() if text]
            calls = {call.id: _tool_part(call) for call in one.tool_calls}
            shown[-1]["parts"] += [{"type": "step-start"}, *said, *calls.values()]
        elif isinstance(one, ToolMessage) and (part := calls.pop(one.tool_call_id, None)):
            part["state"], fields = tool_outcome(one, denied)
            part |= fields
            shown[-1]["parts"] += file_parts(one)
    if questions and (not shown or shown[-1]["role"] == "user"):
        shown.append({"id": reply_id(user), "role": "assistant", "parts": []})
    open = {id: part["type"].removeprefix("tool-") for id, part in calls.items()}
    for question, call in asked_calls(target, questions, open):
        if call is None:
            shown[-1]["parts"].append(
                {"type": "data-question", "id": question.id, "data": question}
            )
            continue
        if call.id not in calls:
            shown[-1]["parts"].append(calls.setdefault(call.id, _tool_part(call)))
        calls[call.id]["input"] = call.args
        if is_for_client(question):
            calls[call.id]["providerExecuted"] = False
        else:
            calls[call.id] |= {"state": "approval-requested", "approval": {"id": question.id}}
    for id in open if questions else ():
        calls[id] |= {"state": "output-available", "output": WAITING}
    return shown


def _tool_part(call: ToolCall) -> Part:
    fields = {"toolCallId": call.id, "state": "input-available", "input": call.args}
    return {"type": f"tool-{call.name}", **fields, **ON_SERVER}
