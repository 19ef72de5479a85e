"""Token counts without a tokenizer."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

from ..messages import AssistantMessage, File, Image, Message

_PER_MESSAGE = 4
_PER_IMAGE = 1000
_BYTES_PER_TOKEN = 100  # in a document such as a PDF, most of which is fonts and pictures


def estimate_tokens(messages: Iterable[Message] | str) -> int:
    """About how many tokens some messages, or one string, take.

    Four ASCII characters count as one token, as do two of Cyrillic, Greek or Arabic, or one of
    Chinese, Japanese or Korean. An image counts as 1,000 and a text file as its text. Any other
    file counts as one token for 100 bytes, and at least as an image.
    """
    if isinstance(messages, str):
        return _text_tokens(messages)
    return sum(map(_message_tokens, messages))


def _text_tokens(text: str) -> int:
    quarters = len(text)
    if not text.isascii():
        # A script's share of a token grows with its width in UTF-8: 1, 2 and 4 quarters.
        narrow = len(text.encode("ascii", "ignore"))
        extra_bytes = len(text.encode("utf-8", "replace")) - len(text)
        quarters = narrow + 2 * extra_bytes
    return (quarters + 3) // 4


def _part_tokens(part: str | Image | File) -> int:
    if isinstance(part, str):
        return _text_tokens(part)
    if isinstance(part, Image):
        return _PER_IMAGE
    if (text := part.text) is not None:
        return _text_tokens(part.name) + _text_tokens(text)
    return max(_PER_IMAGE, len(part.data) // _BYTES_PER_TOKEN)


def _message_tokens(message: Message) -> int:
    content = message.content
    tokens = _text_tokens(content) if isinstance(content, str) else sum(map(_part_tokens, content))
    if isinstance(message, AssistantMessage):
        for call in message.tool_calls:
            args = call.broken_args or repr(call.args)
            tokens += _PER_MESSAGE + _text_tokens(call.name) + _text_tokens(args)
    return tokens + _PER_MESSAGE


def fitting(text: str, tokens: int) -> int:
    """How many characters from the start of the text fit in so many tokens."""
    lengths = range(1, min(len(text), 4 * tokens) + 1)
    return bisect_right(lengths, tokens, key=lambda length: _text_tokens(text[:length]))


def split_text(message: Message) -> tuple[str, list[Image | File]]:
    """All of a message's text, that of its text files included, and the parts that are not text."""
    if isinstance(message.content, str):
        return message.content, []
    texts: list[str] = []
    others: list[Image | File] = []
    for part in message.content:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, File) and (text := part.text) is not None:
            texts.append(f"[The file {part.name}:]\n{text}" if part.name else text)
        else:
            others.append(part)
    return "\n".join(texts), others
