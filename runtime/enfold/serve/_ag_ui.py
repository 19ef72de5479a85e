"""The route for clients of AG-UI, such as CopilotKit."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import Annotated, Any, Literal

from fastapi import Response
from msgspec import Meta, Struct

from .._values.schema import to_json
from .._values.typed_json import json_schema
from ..actors import Actors
from ..events import Interrupt
from ..messages import Message, UserMessage
from ..threads import Thread
from ._ag_ui_events import Events
from ._ag_ui_messages import Conversation, Item
from ._agent import AgentTarget, RunRequest, key_of
from ._chats import (
    attachment,
    before_replies,
    call_of,
    decision,
    is_stored_as,
    message_request,
    relay,
    replacing,
    send,
    user_message,
)
from ._client_tools import ClientResult, Declaration, is_for_client
from ._errors import Refusal, as_refusal, no_thread
from ._incoming import FilePart, ImagePart, TextPart
from ._outbox import Write
from ._policy import fit
from ._responses import SSEResponse
from ._routing import Caller, Routes, idempotency_key
from ._target import Configurable, ThreadId
from ._turns import Turn, thread_and_turn

Id = Annotated[str, Meta(min_length=1, max_length=200)]


class Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(Struct, rename="camel"):
    """Other fields, such as `state` and `context`, are ignored."""

    thread_id: ThreadId
    run_id: Id
    messages: list[dict[str, Any]]
    tools: list[Declaration] | None = None
    resume: list[Resume] | None = None


class _Function(Struct):
    name: str


class _Call(Struct):
    id: str
    function: _Function


class _Message(Struct, rename="camel"):
    """What is read of a message. Snapshots give it back to the client whole."""

    id: Id
    role: str
    content: Any = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    error: str | None = None


class _Source(Struct, rename="camel"):
    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class _Media(Struct):
    type: Literal["image", "document", "audio", "video"]
    source: _Source
    metadata: Any = None


class _Verdict(Struct, rename="camel"):
    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


class AGUIRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target = target

    def add_to(self, routes: Routes) -> None:
        events = "AG-UI's events, from `RUN_STARTED` to `RUN_FINISHED` or `RUN_ERROR`."
        routes.add("POST", "/ag-ui", self.run_agent, body=json_schema(RunInput), streams=events)

    async def run_agent(self, caller: Caller) -> Response:
        """Take a user's last message, or answers. With neither, show the thread and follow it."""
        target = self._target
        body = await target.policy.read(caller.request, RunInput)
        messages = fit(body.messages, list[_Message], "$.messages")
        key = key_of(caller, body.thread_id)
        thread, turn = await thread_and_turn(target.agent, key)
        run = _Run(target, body, key, thread, turn)
        last = messages[-1] if messages and messages[-1].role == "user" else None
        known = last and await self._stored_copy(key, thread, last, messages)
        request, work = None, None
        is_old = bool(known and body.resume)
        if last and known and turn and not is_old:
            sent = user_message(target, last.id, _content(last))
            is_old = await is_stored_as(target, caller, key, sent, known)
        if last and not is_old:
            if any(one.status == "resolved" and run.waits_on(one) for one in body.resume or ()):
                raise Refusal(422, "Send the answers first, and the new message after their run.")
            once = idempotency_key(caller) or sha256(to_json([body.run_id, last.id])).hexdigest()
            message, tools = (last.id, _content(last)), body.tools or []
            request = await message_request(target, caller, body.thread_id, message, tools, once)
            stream = replacing(target, request) if known else target.turn_events(request)
            work = partial(relay, stream, run.events())
        elif (results := run.client_results(messages)) or body.resume:
            config = Configurable(body.thread_id)
            request = await target.new_request(caller, None, config, idempotency_key(caller))
            work = partial(run.answer, request, results)
        if request is None or work is None:
            follow = partial(run.follow, await target.actors(caller))
            return SSEResponse(partial(run.write, follow), target.followers.of(1))
        then = target.afterwards(request)
        return SSEResponse(partial(run.write, work), target.admission.of(1), then=then)

    async def _stored_copy(
        self, key: str, thread: Thread | None, last: _Message, messages: list[_Message]
    ) -> Message | None:
        stored = [one for one in thread.messages if isinstance(one, UserMessage)] if thread else []
        candidates: list[Message] = [*stored]
        if stored and all(one.id != stored[-1].id for one in messages):
            # The client has gone back, perhaps to a message that was since summarized.
            candidates = await self._target.agent.threads.originals(key)
        return next((one for one in reversed(candidates) if one.id == last.id), None)


class _Run:
    def __init__(
        self,
        target: AgentTarget,
        body: RunInput,
        key: str,
        thread: Thread | None,
        turn: Turn | None,
    ) -> None:
        self._target, self._body, self._key = target, body, key
        self._thread, self._turn = thread, turn
        self._waiting = {one.id: one for one in thread.interrupts} if thread else {}
        self._names: Item = {"threadId": body.thread_id, "runId": body.run_id}

    def events(self, conversation: Conversation | None = None) -> Events:
        return Events(self._target, self._names, conversation or Conversation(self._body.messages))

    def waits_on(self, entry: Resume) -> bool:
        return entry.interrupt_id in self._waiting

    async def write(self, work: Callable[[Write], Awaitable[None]], write: Write) -> None:
        await send(write, [{"type": "RUN_STARTED", **self._names, "protocolVersion": "1.0"}])
        try:
            await work(write)
        except Exception as error:
            await send(write, self.events().failed(as_refusal(error)))

    async def _show(self, messages: list[Message], write: Write) -> Events:
        # The client would keep the messages that it has in their places, and add the rest behind.
        conversation = Conversation.of(messages)
        await send(write, [Conversation().snapshot(), conversation.snapshot()])
        return self.events(conversation)

    async def follow(self, actors: Actors[Any], write: Write) -> None:
        messages = await before_replies(self._target, self._key, self._thread, self._turn)
        events = await self._show(messages, write)
        if self._turn is None:
            await send(write, events.finish([*self._waiting.values()]))
        else:
            await relay(actors.attach(self._key, turn=self._turn.id), events, write)

    def client_results(self, messages: list[_Message]) -> dict[str, Any]:
        ids = Conversation(self._body.messages).last_calls()
        results = {one.tool_call_id: one for one in messages if one.role == "tool"}
        answers = {}
        for question in filter(is_for_client, self._waiting.values()):
            call = call_of(question)
            if call and call.id in ids and (result := results.get(ids[call.id])):
                content = result.error or result.content
                text = content if isinstance(content, str) else to_json(content).decode()
                answers[question.id] = ClientResult(text, is_error=bool(result.error))
        return answers

    async def answer(self, request: RunRequest, results: dict[str, Any], write: Write) -> None:
        if (thread := self._thread) is None:
            raise no_thread()
        asked = {one.question.id: one.question for one in thread.answers} | self._waiting
        answers = dict(results)
        for entry in self._body.resume or ():
            question = asked.get(entry.interrupt_id)
            if entry.status == "resolved":
                answers[entry.interrupt_id] = _answer(question, entry.payload)
            elif question and self.waits_on(entry) and _can_reject(question):
                answers[question.id] = decision(False, None)
        is_overdue = any(not _is_in_time(one) for one in self._waiting.values())
        if not (answers or is_overdue):
            await self.follow(request.actors, write)
            return
        self._target.take_answers(request, thread, answers)
        if is_overdue or not self._waiting.keys().isdisjoint(answers):
            await relay(self._target.turn_events(request), self.events(), write)
        else:  # They have been given before, so the client is shown what came of them.
            result = await self._target.run(request)
            await send(write, (await self._show(result.messages, write)).end(result))


def _is_approval(question: Interrupt) -> bool:
    return call_of(question) is not None and not is_for_client(question)


def _is_in_time(question: Interrupt) -> bool:
    return question.expires_at is None or question.expires_at > time.time()


def _can_reject(question: Interrupt) -> bool:
    return _is_approval(question) and _is_in_time(question)


def _answer(question: Interrupt | None, payload: Any) -> Any:
    if question is None or not _is_approval(question):
        return payload
    if isinstance(payload, dict) and "type" in payload:  # It is a decision in enfold's own form.
        return payload
    verdict = fit(payload, _Verdict, "$.resume")
    if verdict.approved and verdict.edited_args is not None:
        return {"type": "edit", "args": verdict.edited_args}
    return decision(verdict.approved, verdict.reason)


def _content(message: _Message) -> list[TextPart | ImagePart | FilePart]:
    if isinstance(message.content, str):
        return [TextPart(message.content)]
    return [
        fit(part, TextPart, "$.messages")
        if part.get("type") == "text"
        else _attachment(fit(part, _Media, "$.messages"))
        for part in fit(message.content, list[dict[str, Any]], "$.messages")
    ]


def _attachment(media: _Media) -> ImagePart | FilePart:
    source, about = media.source, media.metadata
    name = about.get("filename") if isinstance(about, dict) else None
    url = source.value if source.type == "url" else f"data:{source.mime_type};base64,{source.value}"
    return attachment(url, f"{media.type}/*", name if isinstance(name, str) else None)
