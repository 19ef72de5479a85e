"""Keeping a history valid: each call has one result right after it, and each id is unique."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from ..errors import ThreadError
from ..messages import AssistantMessage, Message, StopReason, ToolCall, ToolMessage, UserMessage
from .ids import random_hex, sha256_hex

M = TypeVar("M", bound=Message)

OUTCOME_UNKNOWN = (
    "No result was recorded for this call: outcome unknown. It may or may not have taken effect."
)
NOT_RUN = "This call was not run."
CUT_OFF = "This call was not run, because the reply was cut off at the length limit."

_DERIVED = "v1-"


class DuplicateIdError(ThreadError):
    """The input has a message id that its thread has already."""


def error_result(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, call.id, True, call.name)


def is_valid(messages: Sequence[Message], start: int = 0) -> bool:
    rest = iter(messages[start:] if start else messages)
    for message in rest:
        if type(message) is UserMessage:
            continue
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                result = next(rest, None)
                if not isinstance(result, ToolMessage) or result.tool_call_id != call.id:
                    return False
        elif isinstance(message, ToolMessage):
            return False
    return True


def repaired(messages: Sequence[Message]) -> list[Message]:
    """Move each result to its call, drop those that have none, and fill in what is missing."""
    valid: list[Message] = []
    places: dict[str, deque[int]] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            if free := places.get(message.tool_call_id):
                valid[free.popleft()] = message
            continue
        valid.append(message)
        if isinstance(message, AssistantMessage):
            places.update({call.id: deque() for call in message.tool_calls})  # ids get reused
            for call in message.tool_calls:
                places[call.id].append(len(valid))
                valid.append(error_result(call, OUTCOME_UNKNOWN))
    return valid


def open_calls(messages: Sequence[Message]) -> dict[int, ToolCall]:
    """The newest reply's calls that have no result yet, by their position in it."""
    if messages and type(last := messages[-1]) is AssistantMessage:
        return dict(enumerate(last.tool_calls))
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return {n: call for n, call in enumerate(message.tool_calls) if call.id not in answered}
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
    return {}


def with_distinct_ids(reply: AssistantMessage) -> AssistantMessage:
    """The reply, with a new id for each call whose own is empty or taken by an earlier call."""
    if len(reply.tool_calls) == 1 and reply.tool_calls[0].id:
        return reply
    ids = {call.id for call in reply.tool_calls}
    if len(ids) == len(reply.tool_calls) and "" not in ids:
        return reply
    taken = {""}
    calls = []
    for call in reply.tool_calls:
        calls.append(call.replace(id=f"call_{random_hex(8)}") if call.id in taken else call)
        taken.add(call.id)
    return reply.replace(tool_calls=tuple(calls))


def stamped(messages: Sequence[M], history: Sequence[Message], now: float | None = None) -> list[M]:
    """The messages as a thread records them after `history`, each with a time and its own id.

    One whose id is taken is a copy of an earlier message, and gets a new id and time.
    """
    now = time.time() if now is None else now
    if len(messages) == 1 and _is_new(message := messages[0]):
        return [replace(message, id=random_hex(12), created_at=now)]
    has_ids = [message for message in messages if message.id is not None]
    taken = {message.id for message in history} if has_ids else set()
    done: list[M] = []
    for message in messages:
        id, created_at = message.id, message.created_at
        if id is None and isinstance(message, ToolMessage):
            id = _result_id(message, chain(reversed(done), reversed(history)))
        if id in taken:
            id = created_at = None
        if id is None or message.id is None:
            id, created_at = id or random_hex(12), now if created_at is None else created_at
            message = replace(message, id=id, created_at=created_at)
        elif created_at is None and not id.startswith(_DERIVED):
            message = replace(message, created_at=now)
        taken.add(id)
        done.append(message)
    return done


def _is_new(message: Message) -> bool:
    """Whether nothing but a random id and the time are to be added, as to most messages."""
    return message.id is None and message.created_at is None and message.role != "tool"


def derived_id(seed: str) -> str:
    """The id of a message that format 1 stored, when nobody noted its time."""
    return _DERIVED + sha256_hex(seed.encode())[:24]


def _result_id(result: ToolMessage, newest_first: Iterable[Message]) -> str | None:
    """It follows from the call, so that a reader can name a result that no run has yet recorded."""
    for message in newest_first:
        if isinstance(message, AssistantMessage):
            seed = f"{message.id}/{result.tool_call_id}".encode(errors="replace")
            return sha256_hex(seed)[:24]
    return None


def check_new_ids(input: Sequence[Message], history: Sequence[Message]) -> None:
    """Refuse an id that the caller chose and that is in use, as when a request is sent twice."""
    chosen = [
        m.id for m in input if m.id and m.created_at is None and not m.id.startswith(_DERIVED)
    ]
    taken = {message.id for message in history} if chosen else set()
    for id in chosen:
        if id in taken:
            raise DuplicateIdError(
                f"The message id {id!r} is already used on this thread, so nothing was added. "
                "Give each message its own id. To finish a turn that failed, resume the thread; "
                "to edit a message, fork before it."
            )
        taken.add(id)


def stop_reason(messages: Sequence[Message]) -> StopReason | None:
    """Why the reply to the newest user message is not a whole answer, if it is not."""
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            reason = message.finish_reason
            return reason if reason in ("length", "limit", "moderation", "error") else None
        if isinstance(message, UserMessage):
            break
    return None
