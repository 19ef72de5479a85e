"""Keeping an oversized message, or a damaged file or image, from wedging its thread.

When a model refuses a request for its size, or for a new file or image, the thread notes which
messages the model has never accepted. A `resume` sends them again, perhaps to another model. A new
message does not.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from .._journal.format import Entry, encode
from .._run.turn import Turn
from .._values.files import has_files, joined, without_files
from .._values.history import repaired
from ..errors import ContextOverflowError, ModelError, StoreError
from ..messages import AssistantMessage, Image, Message, ToolMessage, UserMessage

_ABOUT_A_FILE = re.compile(r"(?<![a-z])(pdf|file|document)", re.IGNORECASE)
_ABOUT_AN_IMAGE = re.compile(r"image|media.?type|mime", re.IGNORECASE)
_IMAGE_REFUSED = "[The model refused an image here, so it is left out.]"
_KEPT_BYTES = 2000  # small messages beside the large one stay, such as a payment's receipt
_TOO_LARGE = "This result was too large for the model, and is left out. The call did run."
_INPUT_TOO_LARGE = "[A message here was too large for the model, and is left out.]"


async def note_unsent(turn: Turn, error: ModelError) -> None:
    """Record how many of the newest messages came after the model's last reply."""
    assert turn.journal is not None
    saved = turn.journal.saved
    # The input may itself have assistant messages, which are no sign of what a model accepted.
    start = max(0, len(saved.messages) - (0 if turn.cursor.replied else turn.cursor.input_length))
    while start and not _is_reply(saved.messages[start - 1]):
        start -= 1
    new = saved.messages[start:]
    is_bad_file = _ABOUT_A_FILE.search(str(error)) and has_files(new)
    is_bad_image = _ABOUT_AN_IMAGE.search(str(error)) and any(map(_has_image, new))
    if not (is_bad_file or is_bad_image or isinstance(error, ContextOverflowError)):
        return
    at = structs.replace(saved.at, unsent=max(saved.at.unsent, len(saved.messages) - start))
    with suppress(StoreError):  # the model's refusal is the failure to report
        await turn.journal.write(Entry(at=at), "unfinished")


def _is_reply(message: Message) -> bool:
    notices = ("limit", "moderation", "error")
    return isinstance(message, AssistantMessage) and message.finish_reason not in notices


def _has_image(message: Message) -> bool:
    return not isinstance(message.content, str) and Image in map(type, message.content)


def _without_images(message: Message) -> Message:
    if not _has_image(message):
        return message
    parts = [_IMAGE_REFUSED if isinstance(part, Image) else part for part in message.content]
    return message.replace(content=joined(parts))


def without_unsent(messages: Sequence[Message], count: int) -> list[Message]:
    """The history with a note for each file, image and large one in its last `count` messages."""
    start = len(messages) - count
    messages = [*messages[:start], *(_without_images(without_files(m)) for m in messages[start:])]
    sizes = {n: len(encode(messages[n])) for n in range(start, len(messages))}
    small, room = set(), _KEPT_BYTES
    for n in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[n]) >= 0:
            small.add(n)
    history, noted = [*messages[:start]], False
    for n, message in enumerate(messages[start:], start):
        if n in small:
            history.append(message)
        elif isinstance(message, ToolMessage):
            history.append(message.replace(content=_TOO_LARGE))
        elif not noted:
            history.append(UserMessage(_INPUT_TOO_LARGE))
            noted = True
    return repaired(history)
