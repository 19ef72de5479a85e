"""Telling a summary from what the user said, though both have the user's role."""

from __future__ import annotations

from enfold import Message, UserMessage

# The mark is in the text, because only the text survives when a client sends the whole conversation
# back.
_HEADING = "[Summary of the conversation so far, in place of older messages]\n"


def as_summary(text: str) -> UserMessage:
    return UserMessage(_HEADING + text)


def is_summary(message: Message) -> bool:
    """Whether a message is a summary. A model wrote it, so it has none of the user's authority."""
    return isinstance(message, UserMessage) and message.text.startswith(_HEADING)
