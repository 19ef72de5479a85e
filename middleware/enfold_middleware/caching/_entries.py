"""Which answers are kept, and in what form."""

from __future__ import annotations

import msgspec

from enfold import AssistantMessage, ToolMessage

Answer = AssistantMessage | ToolMessage


def is_whole(answer: Answer) -> bool:
    if isinstance(answer, ToolMessage):
        return not answer.is_error
    if answer.finish_reason in ("length", "limit", "moderation", "error"):
        return False
    broken = any(call.broken_args is not None for call in answer.tool_calls)
    return bool(answer.content or answer.tool_calls) and not broken


def pack(answer: Answer) -> bytes:
    """Without the id and the time, which each thread gives a hit anew."""
    return msgspec.json.encode(answer.replace(id=None, created_at=None))


def unpack(data: bytes) -> Answer:
    answer: Answer = msgspec.json.decode(data, type=Answer)
    if isinstance(answer, AssistantMessage):
        return answer.replace(cached=True)
    return answer.replace(tool_call_id="")
