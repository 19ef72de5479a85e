"""Showing a page of a text, and replacing a piece of one."""

from __future__ import annotations

import re
from itertools import chain, repeat

from ._paths import Refused, printable

_MARK = "\ufeff"  # some Windows programs start UTF-8 with this byte order mark
_LINE_END = re.compile(r"\r\n?|\n")


def decoded(data: bytes, path: str) -> tuple[str, str]:
    """A file's text, and a line of warning for the model if it is not UTF-8."""
    if b"\0" in data:
        raise Refused(
            f"{path!r} ({len(data):,} bytes) is not UTF-8 text. It is a binary file, or text in "
            "an encoding such as UTF-16, which must be converted first."
        )
    try:
        return data.decode(), ""
    except UnicodeDecodeError:
        note = "is not UTF-8, so what is not ASCII is shown wrongly. Convert it before any change."
        return data.decode(errors="replace"), f"[{path!r} {note}]\n"


def encoded(text: str, max_bytes: int) -> bytes:
    if len(data := printable(text).encode()) > max_bytes:
        raise Refused(f"The file would be over the limit of {max_bytes:,} bytes.")
    return data


def as_shown(text: str) -> str:
    """Text as the model reads, searches and edits it: with no mark, and line feeds as line ends."""
    return text.removeprefix(_MARK).replace("\r\n", "\n").replace("\r", "\n")


def page(text: str, offset: int, limit: int, column: int, max_chars: int) -> str:
    """Numbered lines, and how to get the rest. Every character of the text can be reached."""
    if not (text := as_shown(text)):
        return "[The file is empty.]"
    lines = text.removesuffix("\n").split("\n")
    if offset >= len(lines):
        raise Refused(f"The file has {len(lines)} line(s), so offset {offset} is past its end.")
    shown: list[str] = []
    room = max_chars
    for index in range(offset, min(offset + limit, len(lines))):
        start = 0 if shown else column
        line = lines[index][start:]
        if len(line) > room:
            if shown:
                break
            note = f"[The line goes on: read with offset={index}, column={start + room}.]"
            return f"{index + 1}\t{line[:room]}\n{note}"
        shown.append(f"{index + 1}\t{line}")
        room -= len(shown[-1]) + 1
    if (end := offset + len(shown)) < len(lines):
        shown.append(f"[Lines {offset + 1} to {end} of {len(lines)}. Read on with offset={end}.]")
    return "\n".join(shown)


def replaced(text: str, old: str, new: str, everywhere: bool, max_chars: int) -> tuple[str, int]:
    """Match in the text as it was shown, and keep its mark and the end of each line."""
    shown, old, new = map(as_shown, (text, old, new))
    if not old or old == new:
        raise Refused("old_string must not be empty, nor the same as new_string.")
    count = shown.count(old)
    if not count:
        raise Refused("old_string is not in the file. Read it, and copy the text without numbers.")
    if not everywhere and shown.find(old) != shown.rfind(old):
        raise Refused(
            f"old_string is in the file {max(count, 2)} times. Include more of the text around "
            "it, or set replace_all."
        )
    if len(shown) + count * (len(new) - len(old)) > max_chars:
        raise Refused(f"The file would be over the limit of {max_chars:,} bytes.")
    edited = shown.replace(old, new)
    if "\r" in text:
        ends = _ends_after(_LINE_END.findall(text), shown.split(old), old, new)
        edited = "".join(chain.from_iterable(zip(edited.split("\n"), [*ends, ""], strict=True)))
    return _MARK * text.startswith(_MARK) + edited, count


def _ends_after(ends: list[str], between: list[str], old: str, new: str) -> list[str]:
    """The line ends after an edit. An added line ends as the one in which the match stopped."""
    gone, come = old.count("\n"), new.count("\n")
    at = between[0].count("\n")
    after = ends[:at]
    for piece in between[1:]:
        last = min(at + gone - old.endswith("\n"), len(ends) - 1)
        after += [*ends[at : at + min(gone, come)], *repeat(ends[last], come - gone)]
        at += gone
        after += ends[at : at + (lines := piece.count("\n"))]
        at += lines
    return after
