"""Glob patterns with `**` and braces, matched name by name so that a walk can skip folders."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ._paths import Refused, relative

_MOST_ALTERNATIVES = 64
_PIECE = re.compile(
    r"\[[!^]?+\]?+[^\]/]*+\]|\\[][{}(),.! ]|.", re.DOTALL
)  # a set, an escape or other
# Other programs give these a meaning. Here they would only match nothing.
_UNSUPPORTED = {
    r"^!": "A pattern cannot start with !. Say which files to include",
    r"\[:\w+:\]": "Named classes are not supported. Use ranges, as in [0-9]",
    r"!\(|[@+*?]\([^()]*\|": "Groups in parentheses are not supported. Use braces, as in *.{js,ts}",
    r"\{\w+\.\.\w+\}": "Ranges in braces are not supported. Use [0-9] or {1,2,3}",
    r"^[^{]*, ?\*": "Put alternatives in braces, as in {*.js,*.ts}",
}


class Glob:
    """With `any_depth`, a pattern that has no slash matches a file's name in any folder."""

    def __init__(self, pattern: str, *, any_depth: bool = False) -> None:
        relative(pattern)  # refuses what is too long before it is expanded
        self._patterns = [
            (["**"] if any_depth and "/" not in one else []) + relative(one).split("/")
            for one in _expanded(pattern)
        ]

    def matches(self, names: Sequence[str]) -> bool:
        return any(len(parts) in _reached(parts, names) for parts in self._patterns)

    def may_match_under(self, names: Sequence[str]) -> bool:
        return any(_reached(parts, names) - {len(parts)} for parts in self._patterns)


def _reached(parts: Sequence[str], names: Sequence[str]) -> set[int]:
    """How many of the pattern's parts these names can use up."""
    places = {0}
    for name in names:
        following = set()
        for place, part in enumerate(parts):
            if place in places and part == "**":
                places.add(place + 1)
                following |= {place, place + 1}
            elif place in places and (name == part or fnmatchcase(name, part)):  # as for "[id]"
                following.add(place + 1)
        places = following
    return places


def _expanded(pattern: str) -> list[str]:
    """The patterns that the braces stand for, as `fnmatch` writes them."""
    for syntax, advice in _UNSUPPORTED.items():
        if re.search(syntax, pattern):
            raise _malformed(pattern, advice)
    current = [""]
    braces: list[tuple[list[str], list[str]]] = []  # what precedes each open one, and its choices
    for piece in _PIECE.findall(pattern):
        if piece == "{":
            braces.append((current, []))
            current = [""]
        elif piece == "," and braces:
            braces[-1][1].extend(current)
            current = [""]
        elif piece == "}" and braces:
            starts, choices = braces.pop()
            current = [start + choice for start in starts for choice in (*choices, *current)]
            if len(current) > _MOST_ALTERNATIVES:
                raise Refused(f"The braces give over {_MOST_ALTERNATIVES} patterns. Use fewer.")
        else:
            translated = _for_fnmatch(piece, pattern)
            current = [start + translated for start in current]
    if braces:
        raise _malformed(pattern, "A { is not closed. For the character itself, write [{]")
    return current


def _for_fnmatch(piece: str, pattern: str) -> str:
    if piece in ("[", "}"):
        raise _malformed(pattern, f"A {piece} is unpaired. For the character, write [{piece}]")
    if piece == "\\":
        raise _malformed(pattern, "Separate folders with /. For a * or ? itself, write [*] or [?]")
    if piece.startswith("\\"):
        return "[[]" if piece == "\\[" else piece[1]
    if any(low > high for low, high in re.findall(r"(.)-(.)", piece[1:-1].lstrip("!^"))):
        raise _malformed(pattern, f"A range in {piece} runs backwards")
    return f"[!{piece[2:]}" if piece.startswith("[^") else piece


def _malformed(pattern: str, advice: str) -> Refused:
    return Refused(f"The glob {pattern!r} cannot be used. {advice}.")
