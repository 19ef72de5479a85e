"""Detectors made of a regular expression or of a function."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

# Python has no public way to read a pattern, and only its own parser is sure to agree with `re` on
# what the pattern can match. Syntax that this file does not know makes a stream wait to its end.
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from anyio import to_thread

from ._pacing import SLICE
from ._scanning import Detector, Span

Found = Span | re.Match[str] | Mapping[str, Any]
Finder = Callable[[str], Iterable[Found]]

_UNBOUNDED = 2**30
_ANYTHING = r"[\s\S]"
_SINGLE = ("LITERAL", "NOT_LITERAL", "IN", "ANY")
_CATEGORIES = {
    f"CATEGORY_{negation}{name}": "\\" + (letter.upper() if negation else letter)
    for name, letter in (("DIGIT", "d"), ("SPACE", "s"), ("WORD", "w"))
    for negation in ("", "NOT_")
}


class PatternDetector(Detector):
    """The matches of a pattern.

    An attempt to match ends at the first character that the pattern has no use for, and after
    its greatest width. Both are read from the pattern, and say how much of a stream must wait.

    `accept` returns where the value in a match ends, or None if there is none. It may look at
    `context` characters before the match, and at one after. Every value contains a character
    of the class `needs`. A pattern with an open end gives `head`, the number of characters that
    decide whether it matches.
    """

    def __init__(
        self,
        pattern: str | re.Pattern[str],
        accept: Callable[[re.Match[str]], int | None] = re.Match.end,
        *,
        context: int = 0,
        needs: str = "",
        head: int | None = None,
    ) -> None:
        self._pattern = re.compile(pattern)
        self._accept = accept
        self.hint = re.compile(needs) if needs else None
        tree = _parser.parse(self._pattern.pattern, self._pattern.flags)
        self._usable: set[str] = set()
        self._reach: int = tree.getwidth()[1] + 2  # `$` looks at a newline, and past it
        self.context = context + 1
        self.reads_labels = context > 0
        self._read(tree)
        self._head = head or self._reach
        usable = "|".join(sorted(self._usable))
        self._run = re.compile(f"(?:{usable})*+", self._pattern.flags & ~re.VERBOSE)

    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        """A search cannot be interrupted, so each covers one slice and what an attempt may read."""
        while start < stop:
            limit = min(stop, start + SLICE)
            if self._head < _UNBOUNDED:
                horizon = limit + self._head
            else:
                horizon = self._usable_until(text, limit) + 1
                limit = min(stop, horizon)
            if self.hint is None or self.hint.search(text, start, horizon):
                while match := self._first(text, start, limit, horizon):
                    end = self._accept(match)
                    yield match.start(), end or match.start()
                    start = end or match.start() + 1
            start = max(start, limit)
            yield start, start

    def _first(self, text: str, start: int, limit: int, horizon: int) -> re.Match[str] | None:
        for match in self._pattern.finditer(text, start, horizon):
            if match.start() >= limit:
                break
            if self._head < self._reach:
                return self._pattern.match(text, match.start())
            if match.end() > match.start():
                return match
        return None

    def clear_until(self, text: str, start: int) -> int:
        if self.hint is not None and not self.hint.search(text, start):
            return len(text)
        match = self._pattern.search(text, start)
        return match.start() if match else len(text)

    def settled(self, text: str) -> int:
        return len(text) - self._usable_until(text[: -self._reach - 1 : -1])

    def waits(self, piece: str) -> bool:
        return self._reach >= _UNBOUNDED and self._usable_until(piece) == len(piece)

    def _usable_until(self, text: str, start: int = 0) -> int:
        match = self._run.match(text, start)
        assert match is not None
        return match.end()

    def _read(self, tree: Any) -> None:
        for code, value in tree:
            kind = str(code)
            if kind in _SINGLE:
                self._usable.add(_source(kind, value))
            elif kind.endswith("_REPEAT"):
                self._read(value[2])
            elif kind == "BRANCH":
                for branch in value[1]:
                    self._read(branch)
            elif kind == "ATOMIC_GROUP":
                self._read(value)
            elif kind == "SUBPATTERN":
                if value[1] or value[2]:  # flags of its own
                    self._usable.add(_ANYTHING)
                self._read(value[3])
            elif kind in ("ASSERT", "ASSERT_NOT"):
                self._read_lookaround(*value)
            elif kind == "AT":
                if str(value) == "AT_END":
                    self._usable.add(r"\n")
            else:  # a back-reference, a condition, or syntax newer than this code
                self._usable.add(_ANYTHING)
                self._reach = self.context = _UNBOUNDED

    def _read_lookaround(self, direction: int, tree: Any) -> None:
        width = tree.getwidth()[1]
        if direction < 0:
            self.context += width
        else:
            self._reach += width
        # Plain characters behind, or one ahead, are in view as soon as the match itself is.
        if not (all(str(code) in _SINGLE for code, _ in tree) and (direction < 0 or width == 1)):
            self._read(tree)


def _source(kind: str, value: Any) -> str:
    """A node that matches one character, as a pattern again."""
    if kind == "ANY":
        return "."
    if kind != "IN":
        return f"[{'^' * (kind == 'NOT_LITERAL')}\\U{value:08x}]"
    members = ""
    for code, member in value:
        if str(code) == "NEGATE":
            members += "^"
        elif str(code) == "LITERAL":
            members += f"\\U{member:08x}"
        elif str(code) == "RANGE":
            members += "\\U{:08x}-\\U{:08x}".format(*member)
        elif str(member) in _CATEGORIES:
            members += _CATEGORIES[str(member)]
        else:
            return _ANYTHING
    return f"[{members}]"


class FunctionDetector(Detector):
    """What a function finds. Nothing is known of how it reads, so it gets whole texts."""

    def __init__(self, function: Finder) -> None:
        self._function = function

    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        merged: list[Span] = []
        for begin, end in sorted(_as_span(found, len(text)) for found in self._function(text)):
            if merged and begin < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif begin < end:
                merged.append((begin, end))
        return iter(merged)

    async def search(self, text: str, start: int, stop: int) -> Iterable[Span]:
        if len(text) <= 4 * SLICE:
            return self.spans(text, start, stop)
        return await to_thread.run_sync(self.spans, text, start, stop, abandon_on_cancel=True)


def _as_span(found: object, length: int) -> Span:
    if isinstance(found, re.Match):
        found = found.span()
    elif isinstance(found, Mapping):
        found = found.get("start"), found.get("end")
    match found:
        case (int(start), int(end)) if 0 <= start <= end <= length:
            return start, end
    raise TypeError(
        "A detector gave something other than a place in the text. Return (start, end) pairs, "
        'matches of `re`, or dicts with "start" and "end".'
    )
