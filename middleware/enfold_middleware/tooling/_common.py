"""What several of these middleware need."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from enfold import Message, ModelRequest, ToolMessage

_RECENT_MESSAGES = 5
_EXCERPT = 2000


def without(request: ModelRequest, hidden: frozenset[str] | set[str]) -> ModelRequest:
    """The request without some tools. One that it forces the model to call stays."""
    tools = [t for t in request.tools if t.name not in hidden or t.name == request.tool_choice]
    return request.replace(tools=tools)


def recent_messages(messages: Sequence[Message]) -> str:
    """The end of the conversation, since "and in Bergen?" means nothing by itself."""
    said = (one for one in reversed(messages) if not isinstance(one, ToolMessage) and one.text)
    lines = [f"{one.role}: {_excerpt(one.text)}" for one in islice(said, _RECENT_MESSAGES)]
    return "\n".join(reversed(lines))


def _excerpt(text: str) -> str:
    half = _EXCERPT // 2
    return text if len(text) <= _EXCERPT else f"{text[:half]} ... {text[-half:]}"
