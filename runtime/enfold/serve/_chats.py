"""What the protocols of chat front ends share.

Their clients post the whole conversation each time. The thread is the truth, so only the last
message and the answers are taken from that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from .._api.requests import RunResult
from .._journal.mail import Body, body_of
from .._launch.runner import PreparedRun, describe
from .._values.deltas import whole_texts
from ..actors import TurnCancelledError, TurnEvents
from ..actors._screening import screen
from ..errors import ThreadError
from ..events import Event, Interrupt, Reply, ToolEnd
from ..messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from ..threads import Thread
from ._agent import AgentTarget, RunRequest
from ._client_tools import Declaration, declared_state
from ._errors import Refusal, as_refusal
from ._incoming import FileData, FilePart, ImagePart, IncomingMessage, TextPart, read_messages
from ._outbox import Write
from ._responses import frame
from ._routing import Caller
from ._target import Configurable
from ._turns import Turn, find_message

Items = Iterator[dict[str, Any]]
Stream = AbstractAsyncContextManager[TurnEvents[Any]]


class Translator(ABC):
    """Says a turn's events in the words of one protocol."""

    @abstractmethod
    def begin(self, turn: str | None) -> Items: ...

    @abstractmethod
    def add(self, event: Event) -> Items: ...

    @abstractmethod
    def end(self, result: RunResult[Any]) -> Items: ...

    @abstractmethod
    def cancelled(self) -> Items: ...

    @abstractmethod
    def failed(self, refusal: Refusal) -> Items: ...


async def send(write: Write, items: Iterable[dict[str, Any]]) -> None:
    if frames := b"".join(frame(None, item) for item in items):
        await write(frames)


async def relay(stream: Stream, translator: Translator, write: Write) -> None:
    try:
        async with stream as events:
            await send(write, translator.begin(events.turn))
            async for event in events:
                await send(write, translator.add(event))
        await send(write, translator.end(events.result))
    except TurnCancelledError:
        await send(write, translator.cancelled())
    except Exception as error:
        await send(write, translator.failed(as_refusal(error)))


def attachment(url: str, media_type: str, name: str | None) -> FilePart | ImagePart:
    if media_type.startswith("image/") and not url.startswith("data:"):
        return ImagePart(url)
    return FilePart(FileData(url, name))


def user_message(
    target: AgentTarget, id: str, parts: list[TextPart | ImagePart | FilePart]
) -> Message:
    if not parts:
        raise Refusal(422, "The last message has neither text nor a file.")
    content = parts[0].text if len(parts) == 1 and isinstance(parts[0], TextPart) else parts
    return read_messages([IncomingMessage("user", content=content, id=id)], target.policy)[0]


async def is_stored_as(
    target: AgentTarget, caller: Caller, key: str, sent: Message, stored: Message
) -> bool:
    """Whether the thread has this very content, perhaps as the guards have changed it."""
    if sent.content == stored.content:
        return True
    agent, body = target.agent, Body()
    spec = describe([sent], key, context=caller.context)
    with suppress(Exception):  # Sending the message reports whatever keeps it from passing.
        await screen(agent, PreparedRun(agent.runner, spec).plan, spec, body)
        return [one.content for one in body.messages] == [stored.content]
    return False


async def message_request(
    target: AgentTarget,
    caller: Caller,
    thread_id: str,
    message: tuple[str, list[TextPart | ImagePart | FilePart]],
    tools: list[Declaration],
    key: str | None,
) -> RunRequest:
    """The request for a user's message, which is given as its id and its parts."""
    messages = [user_message(target, *message)]
    state = declared_state(target.agent, tools)
    request = await target.new_request(caller, messages, Configurable(thread_id), key)
    request.state = state
    # A user who writes on has passed the questions by. Those that wait for an approver stay.
    request.discard_pause = not target.has_approver or await _waits_on_client(target, request)
    return request


async def _waits_on_client(target: AgentTarget, request: RunRequest) -> bool:
    assert request.key is not None
    thread = await target.agent.threads.get(request.key)
    waiting = thread.interrupts if thread else []
    return bool(waiting) and not any(map(target.needs_approver, waiting))


@asynccontextmanager
async def replacing(target: AgentTarget, request: RunRequest) -> AsyncIterator[TurnEvents[Any]]:
    """The turn of a message that takes the place of the one with its id, and of all after that."""
    request.replaces = True
    try:
        async with target.turn_events(request) as events:
            yield events
    except ThreadError as error:
        if type(error) is not ThreadError:
            raise
        raise Refusal(409, "The thread can no longer go back to that message.") from None


async def before_replies(
    target: AgentTarget, key: str, thread: Thread | None, turn: Turn | None
) -> list[Message]:
    """The thread's messages, without those that the events of its running turn will tell."""
    messages = thread.messages if thread else []
    if turn is None:
        return messages
    if turn.status == "waiting":
        row = await find_message(target.agent, key, turn.id)
        return [*messages, *(body_of(row).messages if row else ())]
    ids = [one.id for one in messages]
    if turn.after is not None and turn.after not in ids:  # It has been trimmed away.
        return messages[: len(messages) - len(last_reply(messages))]
    end = start = ids.index(turn.after) + 1 if turn.after else 0
    for number, one in enumerate(messages[start:], start):
        if isinstance(one, AssistantMessage):
            break
        if isinstance(one, UserMessage):
            end = number + 1
    return messages[:end]


def last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    """All after the last user's message."""
    users = (n for n, one in enumerate(messages) if isinstance(one, UserMessage))
    return messages[max(users, default=-1) + 1 :]


def as_events(messages: Iterable[Message]) -> Iterator[Event]:
    calls: dict[str, ToolCall] = {}
    for one in messages:
        if isinstance(one, AssistantMessage):
            calls = {call.id: call for call in one.tool_calls}
            yield from whole_texts(one)
            yield Reply(one)
        elif isinstance(one, ToolMessage) and one.tool_call_id in calls:
            yield ToolEnd(calls[one.tool_call_id], one)


def call_of(question: Interrupt) -> ToolCall | None:
    """The call that an approval or a client's tool is about. It may be a subagent's."""
    match question.payload:
        case {
            "type": "approval" | "client_tool",
            "tool_call_id": str(id),
            "tool": str(name),
            "args": dict(args),
        }:
            return ToolCall(id, name, args)
    return None


def decision(approved: bool, reason: str | None) -> dict[str, Any]:
    return {"type": "approve"} if approved else {"type": "reject", "message": reason or ""}
