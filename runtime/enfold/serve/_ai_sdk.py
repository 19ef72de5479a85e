"""The routes for `useChat`, of Vercel's AI SDK. A chat's id is the id of its thread."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from msgspec import Meta, Struct, structs

from .._values.schema import to_json
from .._values.typed_json import json_schema
from ..events import Interrupt
from ..threads import Thread
from ._agent import AgentTarget, RunRequest, key_of
from ._ai_sdk_chunks import Chunks
from ._ai_sdk_messages import Part, reply_id, ui_messages
from ._chats import (
    Stream,
    attachment,
    before_replies,
    call_of,
    decision,
    last_reply,
    message_request,
    relay,
    replacing,
)
from ._client_tools import ClientResult, Declaration, is_for_client
from ._errors import Refusal, no_thread
from ._incoming import FilePart, ImagePart, TextPart
from ._mail import THREAD_ID
from ._outbox import Write
from ._policy import fit
from ._responses import SSEResponse, json_response
from ._routing import Caller, Routes, idempotency_key
from ._target import Configurable, ThreadId
from ._turns import ended_turn, thread_and_turn

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
_VERSION = ("version", int, Query(6, ge=6, description="The major version of the package `ai`."))
_CHUNKS = "The chunks of a UI message stream, and then `[DONE]`."


class UIMessage(Struct):
    id: Annotated[str, Meta(min_length=1, max_length=200)]
    role: Literal["system", "user", "assistant"]
    parts: list[dict[str, Any]]


class ChatRequest(Struct, rename="camel"):
    """`tools` are the page's own, by name. `answers` go by the ids of `data-question` parts."""

    id: ThreadId
    messages: Annotated[list[UIMessage], Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: dict[str, Declaration] | None = None
    answers: dict[str, Any] | None = None


class Chat(Struct):
    """If a `turn` is under way, its stream has the last assistant message."""

    messages: list[dict[str, Any]]
    turn: str | None


class _File(Struct, rename="camel"):
    url: str
    media_type: str
    filename: str | None = None


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _ToolPart(Struct, rename="camel"):
    type: str
    tool_call_id: str
    state: str
    provider_executed: bool | None = None
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None


class AISDKRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target = target

    def add_to(self, routes: Routes) -> None:
        body, chat = json_schema(ChatRequest), json_schema(Chat)
        routes.add("POST", "/ai-sdk", self.chat, body=body, streams=_CHUNKS, parameters=[_VERSION])
        routes.add(
            "GET", "/ai-sdk/{thread_id}", self.read_chat, returns=chat, parameters=[THREAD_ID]
        )
        routes.add(
            "GET",
            "/ai-sdk/{thread_id}/stream",
            self.follow_chat,
            streams=_CHUNKS,
            parameters=[THREAD_ID, _VERSION, ("turn", str, Query(None))],
            others={"204": None},
        )

    async def chat(self, caller: Caller, version: int) -> Response:
        """Take a user's last message, or the answers in the last assistant message."""
        target = self._target
        body = await target.policy.read(caller.request, ChatRequest)
        last, key = body.messages[-1], idempotency_key(caller)
        if last.role != "user" or (body.answers and body.trigger == "submit-message"):
            request, chunks = await self._answers(caller, body, version)
            stream = target.turn_events(request)
        else:
            replaces = body.trigger == "regenerate-message" or body.message_id == last.id
            key = key or (None if replaces else f"message {last.id}")
            tools = [structs.replace(one, name=name) for name, one in (body.tools or {}).items()]
            message = last.id, _content(last)
            request = await message_request(target, caller, body.id, message, tools, key)
            stream = replacing(target, request) if replaces else target.turn_events(request)
            chunks = Chunks(target, version, message_id=reply_id(request.messages or ()))
        produce, then = partial(_write, stream, chunks), target.afterwards(request)
        return SSEResponse(produce, target.admission.of(1), headers=_HEADERS, then=then)

    async def _answers(
        self, caller: Caller, body: ChatRequest, version: int
    ) -> tuple[RunRequest, Chunks]:
        target = self._target
        thread, turn = await thread_and_turn(target.agent, key_of(caller, body.id))
        if thread is None:
            raise no_thread()
        parts = _last_calls(body.messages[-1])
        given, marks = _answers_in([fit(one, _ToolPart, "$.messages") for one in parts], thread)
        has_failed = thread.status == "unfinished" and turn is None
        if not (given or body.answers or has_failed or thread.status == "cancelled"):
            raise Refusal(409, "The request has neither a new message nor an answer.")
        # With this key, a tab that answers late is shown the turn that the first answer started.
        key = idempotency_key(caller)
        if given and not (key or body.answers or has_failed):
            key = sha256(to_json(marks)).hexdigest()
        request = await target.new_request(caller, None, Configurable(body.id), key)
        target.take_answers(request, thread, answers := given | (body.answers or {}))
        is_new = body.messages[-1].role != "assistant"
        message_id = reply_id(thread.messages) if is_new else None
        chunks = Chunks(target, version, message_id=message_id, denied=_denied(thread, answers))
        chunks.go_on_from(parts)
        return request, chunks

    async def read_chat(self, caller: Caller, thread_id: str) -> Response:
        """Read a thread as the `messages` of a chat. A new one has none."""
        target, key = self._target, key_of(caller, thread_id)
        thread, turn = await thread_and_turn(target.agent, key)
        messages = await before_replies(target, key, thread, turn)
        if turn is not None:
            messages = messages[: len(messages) - len(last_reply(messages))]
        waiting = thread.interrupts if thread and turn is None else []
        shown = ui_messages(target, messages, waiting, _denied(thread, {}))
        return json_response(Chat(shown, turn.id if turn else None))

    async def follow_chat(
        self, caller: Caller, thread_id: str, version: int, turn: str | None
    ) -> Response:
        """Stream the assistant message that is being written, from its start.

        The status is 204 if there is none. With `turn`, it is sent even if that has ended since.
        """
        target, key = self._target, key_of(caller, thread_id)
        thread, running = await thread_and_turn(target.agent, key)
        if turn and (running is None or running.id != turn):
            running = await ended_turn(target.agent, key, turn) or running
        if running is None:
            return Response(status_code=204)
        messages = await before_replies(target, key, thread, running)
        earlier, denied = last_reply(messages), _denied(thread, {})
        chunks = Chunks(
            target, version, message_id=reply_id(messages), earlier=earlier, denied=denied
        )
        stream = (await target.actors(caller)).attach(key, turn=running.id)
        return SSEResponse(
            partial(_write, stream, chunks), target.followers.of(1), headers=_HEADERS
        )


async def _write(stream: Stream, chunks: Chunks, write: Write) -> None:
    await relay(stream, chunks, write)
    await write(b"data: [DONE]\n\n")


def _content(message: UIMessage) -> list[TextPart | ImagePart | FilePart]:
    parts: list[TextPart | ImagePart | FilePart] = []
    for part in message.parts:
        if part.get("type") == "text":
            parts.append(fit(part, TextPart, "$.messages"))
        elif part.get("type") == "file":
            file = fit(part, _File, "$.messages")
            parts.append(attachment(file.url, file.media_type, file.filename))
    return parts


def _last_calls(message: UIMessage) -> list[Part]:
    """The tool parts of the message's last step."""
    parts: list[Part] = []
    for part in message.parts:
        if part.get("type") == "step-start":
            parts = []
        elif "toolCallId" in part:
            parts.append(part)
    return parts


def _answers_in(parts: list[_ToolPart], thread: Thread) -> tuple[dict[str, Any], list[Any]]:
    """The answers, and what tells them from others without having their content."""
    asked = filter(is_for_client, _questions(thread))
    calls = {call.id: question for question in asked if (call := call_of(question))}
    answers: dict[str, Any] = {}
    marks: list[Any] = []
    for part in parts:
        approval, question = part.approval, calls.get(part.tool_call_id)
        if part.state == "approval-responded" and approval and approval.approved is not None:
            answers[approval.id] = decision(approval.approved, approval.reason)
            marks.append([approval.id, approval.approved])
        elif (
            question
            and part.state in ("output-available", "output-error")
            and part.provider_executed is not True
        ):
            answers[question.id] = _result(part)
            marks.append(question.id)
    return answers, marks


def _result(part: _ToolPart) -> ClientResult:
    if part.state == "output-error":
        return ClientResult(part.error_text or "The tool failed.", is_error=True)
    output = part.output
    return ClientResult(output if isinstance(output, str) else to_json(output).decode())


def _questions(thread: Thread) -> list[Interrupt]:
    return [*(one.question for one in thread.answers), *thread.interrupts]


def _denied(thread: Thread | None, answers: Mapping[str, Any]) -> dict[str, str]:
    """The ids of the approvals that were refused, by the ids of their calls."""
    if thread is None:
        return {}
    expired = {"type": "reject"}
    given = {one.question.id: expired if one.expired else one.value for one in thread.answers}
    given |= answers
    denied = {}
    for question in _questions(thread):
        answer = given.get(question.id)
        is_refused = isinstance(answer, dict) and answer.get("type") == "reject"
        if is_refused and (call := call_of(question)):
            denied[call.id] = question.id
    return denied
