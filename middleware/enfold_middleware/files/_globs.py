"""Glob patterns with `**` and braces, matched name by name so that a walk can skip folders."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ._paths import Refused, relative

_MOST_ALTERNATIVES = 64
_BRACES = re.compile(r"\{([^{}]*)\}")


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
            elif place in places and fnmatchcase(name, part):
                following.add(place + 1)
        places = following
    return places


def _expanded(pattern: str) -> list[str]:
    done, waiting = [], [pattern]
    while waiting:
        one = waiting.pop()
        if (braces := _BRACES.search(one)) is None:
            done.append(one)
        else:
            start, end = one[: braces.start()], one[braces.end() :]
            waiting += [start + choice + end for choice in braces[1].split(",")]
        if len(done) + len(waiting) > _MOST_ALTERNATIVES:
            raise Refused(f"The braces give over {_MOST_ALTERNATIVES} patterns. Use fewer.")
    return done
