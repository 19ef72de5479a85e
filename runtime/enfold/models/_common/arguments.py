"""The arguments of one call, from the pieces in which a server streams them.

Each piece should continue the last. But some servers send "{}" before or after the real arguments,
some send all that they have so far in every piece, and some repeat the whole at the end.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

import msgspec

_NO_ARGUMENTS = "{}"


class Arguments:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._shown: list[str] = []
        self._length = 0
        self._is_odd = False
        self._counted = self._quotes = 0  # pieces, and the quotation marks in them

    def add(self, piece: str) -> str:
        """Take a piece, and return what to show of it: nothing, once a piece has been odd."""
        if not piece:
            return ""
        if not self._is_odd and opens(piece):
            if self._length:
                repeats = len(piece) >= self._length and piece.startswith("".join(self.pieces))
                self._is_odd = repeats or self.are_whole()
            else:
                self._is_odd = piece == _NO_ARGUMENTS
        self.pieces.append(piece)
        if self._is_odd:
            return ""
        self._shown.append(piece)
        self._length += len(piece)
        return piece

    def rest(self) -> str:
        """What `add` held back, now that the stream has ended."""
        if not self._is_odd:
            return ""
        self._is_odd, whole, shown = False, self.text(), "".join(self._shown)
        return whole[len(shown) :] if whole.startswith(shown) else ""

    def are_whole(self) -> bool:
        if not (self.pieces and self.pieces[-1].rstrip().endswith("}")):
            return False
        # A long string can hold any number of "}{", and parsing at each would take quadratic time.
        new, self._counted = "".join(self.pieces[self._counted :]), len(self.pieces)
        self._quotes += re.sub(r"\\.", "", new).count('"')
        is_in_a_string = self._quotes % 2 and not self._is_odd
        return not is_in_a_string and _parsed(self.text()) is not None

    def are_resent_by(self, piece: str) -> bool:
        """Whether a piece that opens an object can be these arguments again, or the real ones."""
        text = self.text()
        if text == _NO_ARGUMENTS or text.startswith(piece) or _grows(text, piece):
            return True
        return _parsed(piece) == _parsed(text)

    def text(self) -> str:
        return joined(self.pieces)


def opens(piece: str) -> bool:
    """Whether a piece can be the start of the arguments, which some servers encode twice."""
    return piece.lstrip().startswith(("{", '"{'))


def joined(pieces: list[str]) -> str:
    """The arguments that the pieces plainly mean, or else just the pieces in a row."""
    text = "".join(pieces)
    if len(pieces) < 2 or _parsed(text) is not None:
        return text
    real = pieces[pieces[0] == _NO_ARGUMENTS :]
    for some in (real, real[:-1]) if real[-1] == _NO_ARGUMENTS else (real,):
        whole = "".join(some)
        half = whole[: len(whole) // 2]
        for candidate in (whole, half) if half * 2 == whole else (whole,):
            if _parsed(candidate) is not None:
                return candidate
        if len(some) > 1 and (last := _parsed(some[-1])) is not None:
            before = "".join(some[:-1])
            if _parsed(before) == last:
                return before
            if _grows(before, some[-1]) or all(_grows(a, b) for a, b in pairwise(some)):
                return some[-1]
    return text


def _grows(earlier: str, later: str) -> bool:
    """A server that sends all that it has so far may close the open strings and brackets."""
    return later.startswith(earlier.rstrip('"]} '))


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        value = msgspec.json.decode(text)
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
