"""OpenAI's chat completions, with the agent in the place of a model."""

from __future__ import annotations

import time
from typing import Annotated, Any, Literal
from uuid import uuid4

from fastapi import Header, Response
from msgspec import UNSET, Meta, Struct, UnsetType, field

from .._values.schema import to_json
from .._values.typed_json import json_schema
from ..errors import RejectedError
from ..events import Interrupt, ReasoningDelta
from ..messages import AssistantMessage, StopReason, Usage
from ._agent import AgentTarget, RunRequest
from ._errors import Refusal, as_refusal
from ._incoming import IncomingMessage, read_messages
from ._outbox import Write
from ._outgoing import Answer, Transcript
from ._responses import ErrorStyle, SSEResponse, frame, json_response
from ._routing import Caller, Routes, idempotency_key
from ._target import Configurable

FinishReason = Literal["stop", "length", "content_filter"]

_FINISH_REASONS: dict[StopReason | None, FinishReason] = {
    None: "stop",
    "length": "length",
    "limit": "length",
    "moderation": "content_filter",
    "error": "length",
}

# The SDK retries a 409, a 429 or a 5xx by itself, which could run the agent's tools again.
_NO_RETRY = {"x-should-retry": "false"}


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """Other fields, such as `temperature` and `tools`, are ignored: the agent has its own."""

    messages: Annotated[list[IncomingMessage], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    tool_choice: str | dict[str, Any] | None = None


class ChatMessage(Struct, tag_field="role", tag="assistant"):
    content: str


class Choice(Struct):
    message: ChatMessage
    finish_reason: FinishReason
    index: int = 0


class ChatUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Completion(Struct, tag_field="object", tag="chat.completion"):
    """Two fields are enfold's own: what a paused run waits on, and why one is incomplete."""

    model: str
    choices: list[Choice]
    usage: ChatUsage
    interrupts: list[Interrupt] | UnsetType = UNSET
    stop_reason: StopReason | UnsetType = UNSET
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))


class ListedModel(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str = "enfold"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ListedModel]


class ErrorDetail(Struct):
    message: str
    type: str
    code: str
    retry_after: int | UnsetType = UNSET


class Failure(Struct):
    """`error` is there unless the failure is the app's own, such as a dependency's."""

    error: ErrorDetail | UnsetType = UNSET


class _OpenAIErrors(ErrorStyle):
    def response(self, refusal: Refusal) -> Response:
        retry = {} if refusal.status == 429 else _NO_RETRY
        return json_response(
            _failure(refusal), refusal.status, {**(refusal.headers or {}), **retry}
        )

    def frame(self, refusal: Refusal) -> bytes:
        return frame(None, _failure(refusal))


def _failure(refusal: Refusal) -> Failure:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    wait = UNSET if refusal.retry_after is None else refusal.retry_after
    return Failure(ErrorDetail(refusal.message, kind, str(refusal.status), wait))


_STYLE = _OpenAIErrors()


class OpenAIRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target = target
        self._models = ModelList([ListedModel(target.name, int(time.time()))])

    def add_to(self, routes: Routes) -> None:
        routes.add(
            "POST",
            "/v1/chat/completions",
            self.chat_completions,
            body=json_schema(ChatRequest),
            returns=json_schema(Completion),
            streams="The completion; with `stream`, its chunks and then `[DONE]`.",
            parameters=[("x_thread_id", str, Header(None))],
            style=_STYLE,
            failure=Failure,
        )
        listed = json_schema(ModelList)
        routes.add("GET", "/v1/models", self.models, returns=listed, style=_STYLE, failure=Failure)

    async def models(self, caller: Caller) -> Response:
        """The agent, as the only model."""
        return json_response(self._models)

    async def chat_completions(self, caller: Caller, x_thread_id: str | None) -> Response:
        """Talk to the agent as to an OpenAI model.

        With a thread, the server has the history: only messages after the last reply are new.
        """
        target = self._target
        body = await target.policy.read(caller.request, ChatRequest)
        if _demands_tool(body.tool_choice):
            raise Refusal(422, "The agent calls only its own tools. Leave out `tool_choice`.")
        messages = read_messages(body.messages, target.policy)
        if x_thread_id is not None:
            replies = [n for n, one in enumerate(messages) if isinstance(one, AssistantMessage)]
            if not (messages := messages[max(replies, default=-1) + 1 :]):
                raise Refusal(422, "On a thread, the messages must end with a new one.")
        request = await target.new_request(
            caller, messages, Configurable(x_thread_id), idempotency_key(caller)
        )
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return SSEResponse(
                lambda write: self._stream(request, with_usage, write),
                target.admission.of(1),
                _STYLE,
                then=target.afterwards(request),
            )
        try:
            with target.admission.of(1):
                result = await target.outcome(caller, target.run, request)
        except RejectedError as error:
            if request.repeatable:
                raise
            refusal = as_refusal(error)
            refusal.headers = {**(refusal.headers or {}), **_NO_RETRY}
            raise refusal from None
        end = target.answer(request.thread_id, result)
        text, finish = end.content + _notice(end), _FINISH_REASONS[result.stop_reason]
        choices = [Choice(ChatMessage(text), finish)]
        return json_response(Completion(target.name, choices, _usage(result.usage), **_own(end)))

    async def _stream(self, request: RunRequest, with_usage: bool, write: Write) -> None:
        head = {
            "id": f"chatcmpl-{uuid4().hex}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": self._target.name,
        }

        async def send(delta: dict[str, str], finish: str | None = None, **more: Any) -> None:
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            await write(frame(None, {**head, "choices": [choice], **more}))

        await send({"role": "assistant", "content": ""})
        transcript = Transcript(self._target.structured)
        async with self._target.events(request) as events:
            async for event in events:
                if type(event) is ReasoningDelta:
                    await send({"reasoning_content": event.text})
                elif text := transcript.add(event):
                    await send({"content": text})
        result = events.result
        end = self._target.answer(request.thread_id, result)
        if text := transcript.rest(end) or _notice(end):
            await send({"content": transcript.gap + text})
        await send({}, _FINISH_REASONS[result.stop_reason], **_own(end))
        if with_usage:
            await write(frame(None, {**head, "choices": [], "usage": _usage(result.usage)}))
        await write(b"data: [DONE]\n\n")


def _demands_tool(choice: str | dict[str, Any] | None) -> bool:
    match choice:
        case None | "auto" | "none" | {"allowed_tools": {"mode": "auto"}}:
            return False
    return True


def _own(end: Answer[Any]) -> dict[str, Any]:
    """The fields that enfold adds to a completion, or to its last chunk."""
    fields = {
        "interrupts": end.additional_kwargs.interrupts,
        "stop_reason": end.response_metadata.stop_reason,
    }
    return {name: value for name, value in fields.items() if value is not UNSET}


def _notice(end: Answer[Any]) -> str:
    """Chat front ends know nothing of pauses, and would show an empty reply."""
    if end.response_metadata.status != "paused":
        return ""
    thread = to_json(end.response_metadata.thread_id).decode()
    return f"[Paused: thread {thread} is waiting for an answer.]"


def _usage(usage: Usage) -> ChatUsage:
    cached = {"cached_tokens": usage.cache_read_tokens}
    thought = {"reasoning_tokens": usage.reasoning_tokens}
    return ChatUsage(usage.input_tokens, usage.output_tokens, usage.total_tokens, cached, thought)
