"""The paths that a model sends, and the errors that it gets back."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_PATH = 4096


class Refused(Exception):
    """What was asked cannot be done. The message is for the model."""


def outside(path: str) -> Refused:
    return Refused(f"{path!r} is outside the root. Use a path inside it.")


def relative(path: str) -> str:
    """A path as "a/b", where "/" and "." both name the root, which is ""."""
    if "\0" in path or len(path) > _LONGEST_PATH or path != path.encode(errors="replace").decode():
        raise Refused(f"A path is valid Unicode with no NUL, of up to {_LONGEST_PATH} characters.")
    normal = posixpath.normpath(path.lstrip("/"))
    if normal.partition("/")[0] in ("..", "~"):
        raise outside(path)
    return "" if normal == "." else normal


@contextmanager
def os_errors(path: str) -> Iterator[None]:
    """Tell the model what the system said, with the path as the model knows it."""
    try:
        yield
    except OSError as error:
        raise Refused(f"{path or '.'!r}: {error.strerror}.") from None


def capped(lines: list[str], max_chars: int, advice: str) -> str:
    """As many whole lines as fit, and a note if those are not all."""
    size = 0
    for count, line in enumerate(lines):
        size += len(line) + 1
        if size > max_chars:
            return "\n".join([*lines[:count], f"[Partial: there is more. {advice}]"])
    return "\n".join(lines)


def printable(text: str) -> str:
    """A file's name need not be UTF-8, and a message must be."""
    return text.encode(errors="replace").decode()
