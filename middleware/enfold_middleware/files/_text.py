"""Showing a page of a text, and replacing a piece of one."""

from __future__ import annotations

from ._paths import Refused


def page(text: str, offset: int, limit: int, column: int, max_chars: int) -> str:
    """Numbered lines, and how to get the rest. Every character of the text can be reached."""
    if not text:
        return "[The file is empty.]"
    lines = text.removesuffix("\n").split("\n")
    if offset >= len(lines):
        raise Refused(f"The file has {len(lines)} line(s), so offset {offset} is past its end.")
    shown: list[str] = []
    room = max_chars
    for index in range(offset, min(offset + limit, len(lines))):
        start = 0 if shown else column
        line = lines[index].removesuffix("\r")[start:]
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
    if not old or old == new:
        raise Refused("old_string must not be empty, nor the same as new_string.")
    # The model never sees CRLF when it reads a file, so its edit is converted to match.
    if 0 < text.count("\r\n") == text.count("\n"):
        old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
    count = text.count(old)
    if not count:
        raise Refused("old_string is not in the file. Read it, and copy the text without numbers.")
    if not everywhere and text.find(old) != text.rfind(old):
        raise Refused(
            f"old_string is in the file {max(count, 2)} times. Include more of the text around "
            "it, or set replace_all."
        )
    if len(text) + count * (len(new) - len(old)) > max_chars:
        raise Refused(f"The file would be over the limit of {max_chars:,} bytes.")
    return text.replace(old, new), count
