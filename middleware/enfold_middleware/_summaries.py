"""Telling a summary from what the user said, though both have the user's role."""

from __future__ import annotations

from enfold import Message, UserMessage

# In the text, since that alone survives a client that sends the whole conversation back.
_HEADING = "[Summary of the conversation so far, in place of older messages]\n"


def as_summary(text: str) -> UserMessage:
    return UserMessage(_HEADING + text)


def is_summary(message: Message) -> bool:
    """A model wrote it, partly from tool results, so it carries none of the user's authority."""
    return isinstance(message, UserMessage) and message.text.startswith(_HEADING)
