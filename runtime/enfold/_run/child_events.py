"""What a streamed run shows of its subagents."""

from __future__ import annotations

from ..events import (
    Event,
    Paused,
    ReasoningDelta,
    Reply,
    SubagentEvent,
    TextDelta,
    ToolCallDelta,
    Withdrawn,
)
from .plan import Plan
from .streamer import Sink, Streamer

_OF_REPLIES = (TextDelta, ReasoningDelta, ToolCallDelta, Withdrawn, Reply)
ON_RESULTS = ("wrap_tool_call", "wrap_tool_attempt")
_ON_REPLIES = ("wrap_model_call", "after_model", "transform_stream")


def child_streamer(sink: Sink, step: str, parent: Plan, child: Plan) -> Streamer | None:
    """A streamer whose events go into the parent's stream, as far as the parent's guards allow.

    A child's answer is a tool's result to the parent, and its events come before the parent's
    guards see that result. So they are shown only where the same guards have screened them.
    """
    guards = guards_of(parent, *ON_RESULTS, *_ON_REPLIES)
    if not guards <= guards_of(child, *child.hooks):
        return None
    shows_replies = guards_of(parent, *ON_RESULTS) <= guards_of(child, *_ON_REPLIES)
    return Streamer(_ChildSink(sink, step, shows_replies))


def guards_of(plan: Plan, *kinds: str) -> set[int]:
    return {id(hook.owner) for kind in kinds for hook in plan.hooks[kind] if hook.owner.guard}


class _ChildSink:
    def __init__(self, parent: Sink, step: str, shows_replies: bool) -> None:
        self._parent, self._step, self._shows_replies = parent, step, shows_replies

    def offer(self, item: Event) -> bool:
        return (wrapped := self._wrapped(item)) is None or self._parent.offer(wrapped)

    async def put(self, item: Event) -> None:
        if (wrapped := self._wrapped(item)) is not None:
            await self._parent.put(wrapped)

    def _wrapped(self, item: Event) -> SubagentEvent | None:
        path, event = (item.path, item.event) if isinstance(item, SubagentEvent) else ((), item)
        if isinstance(event, Paused):  # the top run reports the questions, under its own ids
            return None
        if isinstance(event, _OF_REPLIES) and not self._shows_replies:
            return None
        return SubagentEvent((self._step, *path), event)
