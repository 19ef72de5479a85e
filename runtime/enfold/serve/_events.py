"""A run's events on the wire, one for one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol

import msgspec

from .._api.requests import RunResult
from .._values.schema import encode_other
from ..actors import ActorsClosedError, TurnEvents
from ..events import Event, Paused, Progress, Reply, SubagentEvent, ToolEnd, ToolStart
from ._errors import as_refusal
from ._outbox import Write
from ._outgoing import Offer, answer, message, tool_call
from ._responses import SSEResponse, frame

OVER = "end"  # the id of a turn's last event, which tells a client that reconnects to stop
EVENTS = (
    "`turn`, the run's events, and then `end` or `error`. The events are `text`, `reasoning`, "
    "`tool_call`, `withdrawn`, `reply`, `tool_start`, `tool_end`, `progress`, `paused`, and "
    "`subagent`, whose `event` is one of a subagent's."
)


class Events(Protocol):
    def __aiter__(self) -> Any: ...

    @property
    def result(self) -> RunResult[Any]: ...


Stream = AbstractAsyncContextManager[Events]


class EventResponse(SSEResponse):
    """Answers a request with a run's events: `return EventResponse(agent.stream(prompt))`.

    The response enters and leaves the stream itself, so a client that leaves cancels the run.
    """

    def __init__(self, stream: Stream, *, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(partial(_write_events, stream), headers=headers)


async def _write_events(stream: Stream, write: Write) -> None:
    async with stream as events:
        async for event in events:
            data = event_fields(event)
            await write(frame(data["type"], data))
    await write(frame("end", {"type": "end", "output": answer(events.result, None, list)}))


async def write_turn(
    stream: AbstractAsyncContextManager[TurnEvents[Any]], thread_id: str, offer: Offer, write: Write
) -> None:
    """A thread's events have cursors for ids, and begin with the name of their turn."""
    is_accepted = False
    try:
        async with stream as events:
            is_accepted = True
            await write(frame("turn", {"type": "turn", "id": events.turn}, events.cursor))
            async for event in events:
                data = event_fields(event, offer)
                await write(frame(data["type"], data, events.cursor))
    except Exception as error:
        # The turn may go on in another replica, so the client keeps its place.
        if not is_accepted or isinstance(error, ActorsClosedError):
            raise
        await write(frame("error", as_refusal(error).event(), OVER))
    else:
        end = answer(events.result, thread_id, offer)
        await write(frame("end", {"type": "end", "output": end}, OVER))


def event_fields(event: Event, offer: Offer = list) -> dict[str, Any]:
    match event:
        case Reply(reply):
            return {"type": "reply", "message": message(reply)}
        case ToolStart(call):
            return {"type": "tool_start", "call": tool_call(call)}
        case ToolEnd(call, result):
            return {"type": "tool_end", "call": tool_call(call), "result": message(result)}
        case Paused(interrupts):
            return {"type": "paused", "interrupts": offer(interrupts)}
        case SubagentEvent(path, inner):
            return {"type": "subagent", "path": path, "event": event_fields(inner, offer)}
        case Progress(data):
            return {"type": "progress", "data": progress_data(data)}
    fields: dict[str, Any] = msgspec.to_builtins(event)
    return fields


def progress_data(data: Any) -> Any:
    """`run.emit` takes any object. One with no JSON form becomes null: a repr may hold secrets."""
    try:
        return msgspec.to_builtins(data, enc_hook=encode_other, str_keys=True)
    except TypeError:
        return None
