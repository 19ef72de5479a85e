"""A run's events on the wire, one for one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol

import msgspec

from .._api.requests import RunResult
from .._values.schema import encode_other
from ..events import Event, Paused, Progress, Reply, SubagentEvent, ToolEnd, ToolStart
from ._outgoing import Offer, answer, message, tool_call
from ._responses import SSEResponse, Write, frame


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
        super().__init__(partial(write_events, stream, None, list), headers=headers)


async def write_events(stream: Stream, thread_id: str | None, offer: Offer, write: Write) -> None:
    async with stream as events:
        async for event in events:
            data = _fields(event, offer)
            await write(frame(data["type"], data))
    await write(frame("end", {"type": "end", "output": answer(events.result, thread_id, offer)}))


def _fields(event: Event, offer: Offer) -> dict[str, Any]:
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
            return {"type": "subagent", "path": path, "event": _fields(inner, offer)}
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
