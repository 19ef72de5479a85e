"""Models that answer from a function or a script."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from .._api.requests import ModelRequest
from .._values.deltas import whole_calls
from ..events import Emit, ReasoningDelta, TextDelta, ToolCallDelta
from ..messages import AssistantMessage, File, ToolCall
from ..models import Model

Answer = str | AssistantMessage | ToolCall | list[ToolCall]

_words = re.compile(r"\s*\S+|\s+").findall
_json_pieces = re.compile(r"[^:,]*[:,]|[^:,]+").findall


class FunctionModel(Model):
    """Answers with what `function(request)` returns: text, tool calls or a whole message.

    Streamed, the text comes word by word, and arguments in pieces. To choose the deltas, or to
    fail midway, make `function` an async generator of strings; it may end with a whole message.
    """

    provider = "test"

    def __init__(
        self,
        function: Callable[[ModelRequest], Awaitable[Answer] | AsyncIterator[Answer] | Answer],
        *,
        name: str = "function",
        context_window: int | None = None,
        native_output: bool = True,
    ) -> None:
        self.function = function
        self.name = name
        self.context_window = context_window
        self.native_output = native_output

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return self.native_output

    def supports_file(self, file: File) -> bool:
        return True

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        answer: Any = self.function(request)
        if isinstance(answer, CoroutineType):
            answer = await answer
        elif isinstance(answer, AsyncGeneratorType):
            return await _collect(answer, emit)
        reply = answer if type(answer) is AssistantMessage else _as_reply(answer)
        if emit is not None:
            for word in _words(reply.reasoning):
                await emit(ReasoningDelta(word))
            for word in _words(reply.content):
                await emit(TextDelta(word))
            await _emit_calls(reply, emit)
        return reply


class ScriptedModel(FunctionModel):
    """Gives the answers of a script in order, and raises those that are exceptions.

    `requests` has all that it was asked. Concurrent runs share the one script, so give those
    a `FunctionModel`.
    """

    def __init__(
        self,
        script: Iterable[Answer | BaseException],
        *,
        name: str = "scripted",
        context_window: int | None = None,
        native_output: bool = True,
    ) -> None:
        super().__init__(
            self._next, name=name, context_window=context_window, native_output=native_output
        )
        self.script = [*script]
        self.requests: list[ModelRequest] = []

    def _next(self, request: ModelRequest) -> Answer:
        self.requests.append(request)
        if len(self.requests) > len(self.script):
            raise AssertionError(
                f"The script has {len(self.script)} answer(s), and this is call "
                f"{len(self.requests)}. Add one, or find out why the run went on."
            )
        answer = self.script[len(self.requests) - 1]
        if isinstance(answer, BaseException):
            raise answer
        return answer


def _as_reply(answer: Any) -> AssistantMessage:
    if isinstance(answer, str):
        return AssistantMessage(answer)
    calls = [answer] if isinstance(answer, ToolCall) else answer
    if isinstance(calls, list | tuple) and all(isinstance(call, ToolCall) for call in calls):
        return AssistantMessage("", calls)
    raise TypeError(
        f"A model cannot answer with {type(answer).__name__}. Give a string, a ToolCall, a list "
        "of those or an AssistantMessage."
    )


async def _collect(pieces: Any, emit: Emit | None) -> AssistantMessage:
    text: list[str] = []
    reply = AssistantMessage()
    async with aclosing(pieces):
        async for piece in pieces:
            if not isinstance(piece, str):
                reply = piece if isinstance(piece, AssistantMessage) else _as_reply(piece)
                continue
            text.append(piece)
            if emit is not None:
                await emit(TextDelta(piece))
    if emit is not None:
        await _emit_calls(reply, emit)
    return reply if reply.content else reply.replace(content="".join(text))


async def _emit_calls(reply: AssistantMessage, emit: Emit) -> None:
    for call in whole_calls(reply):
        for piece in _json_pieces(call.text):
            await emit(ToolCallDelta(call.index, call.id, call.name, piece))
