"""Text that may hold JSON: reading it without its escapes, and replacing parts of it.

The text may be JSON, prose with JSON in it, or JSON in a JSON string, and may arrive in pieces.
The depth of a character is the number of JSON strings around it. Each of them doubles its
backslashes, so their count tells which string an escape or a quote belongs to.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Literal

from ._pacing import SLICE, give_way

# "bare" is a number or a word such as `null`. "punctuation" includes the space between values.
Kind = Literal["text", "bare", "punctuation", "quote"]
Token = tuple[str, str, Kind, int]  # as it reads, as it is written, its kind, and its depth

_DEEPEST = 5
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_ESCAPE = re.compile(
    r"""(\\{1,64}+)
    (?: u(d[89ab][0-9a-f]{2}) \\{1,64}+ u(d[c-f][0-9a-f]{2}) | u([0-9a-f]{4}) | (.) )?""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_UNFINISHED_ESCAPE = re.compile(r"(?:\\{1,64}u[dD][89abAB]\w\w)?(?:\\{1,64}(?:u\w{0,3})?)?\Z")
_BARE = re.compile(
    r"(?:-?[0-9]{1,40}(?:\.[0-9]{1,20})?(?:[eE][+-]?[0-9]{1,3})?|true|false|null|NaN)"
    r"(?= {0,8}[,\]}\r\n\t\\])"
)
_UNFINISHED_BARE = re.compile(r"[\w.+-]{1,70} {0,8}\Z", re.ASCII)
_PUNCTUATION = re.compile(r"[ ,:]+")
_MARK = re.compile(r'[\\"\[{\n]')
_OPENING = re.compile(r"[\\\[{]")  # the marks that count in prose, outside any JSON
_PROSE = re.compile(r'[^\\"\[{\n]+')


class JsonText:
    """Places are counted in the text as it reads, from its very beginning."""

    def __init__(self, whole: str = "") -> None:
        """A text that is given `whole` is read only as far as `reach` is asked to."""
        self._whole, self._read = whole, 0
        self._tokens: list[Token] = []
        self._starts: list[int] = []
        self._length = 0
        self._prose_from = 0  # from here on there is no escape and no number of JSON's
        self._rest = ""  # a token that the next piece may complete
        self._brackets = [0]  # how many are open in the text, and in each string that is open
        self._is_blank = True  # whether the innermost of those has had only spaces so far

    async def read(self, piece: str, last: bool) -> str:
        """What this piece adds to the text as it reads."""
        parts = []
        for at in range(0, len(piece) or 1, SLICE):
            await give_way()
            first = len(self._tokens)
            self._split(self._rest + piece[at : at + SLICE], last and at + SLICE >= len(piece))
            parts.append("".join([token[0] for token in self._tokens[first:]]))
        return "".join(parts)

    def skip_prose(self, piece: str, since: int) -> bool:
        """Pass over a piece if it and all from `since` are plain prose. See `catch_up`."""
        marks = _MARK if self._is_blank or len(self._brackets) > 1 else _OPENING
        if self._rest or self._brackets[-1] or since < self._prose_from or marks.search(piece):
            return False
        self._is_blank = self._is_blank and not piece.strip()
        return True

    def catch_up(self, text: str, start: int) -> None:
        """Before reading on, take what is still needed of the skipped prose: `text` at `start`."""
        self._length = max(self._length, start)
        if skipped := text[self._length - start :]:
            self._add(skipped, skipped, "text")

    async def reach(self, place: int) -> None:
        while self._length <= place and self._read < len(self._whole):
            start, self._read = self._read, self._read + SLICE
            await self.read(self._whole[start : self._read], self._read >= len(self._whole))

    def written(self, start: int, end: int) -> str:
        return "".join([token[1] for token in self._between(start, end)])

    def around(self, at: int) -> tuple[int, int]:
        """The number that this place is inside of. It needs quotes to take text, so it is whole."""
        if at < self._length:
            index = bisect_right(self._starts, at) - 1
            text, _, kind, _ = self._tokens[index]
            if kind == "bare" and at > self._starts[index]:
                return self._starts[index], self._starts[index] + len(text)
        return at, at

    def replaced(self, start: int, end: int, replace: Callable[[str], str]) -> str:
        """What to write for that part. If it runs past a string's end, the JSON keeps its shape."""
        tokens = [*self._between(start, end)]
        _, _, kind, depth = tokens[0]
        inside = depth if kind == "text" else depth + 1
        if len(tokens) == 1 or not any(one[2] == "quote" and one[3] < inside for one in tokens):
            return _replaced(tokens, replace)
        groups = groupby(tokens, lambda one: one[2] in ("quote", "punctuation") and one[3] < inside)
        return "".join(
            "".join(one[1] for one in group) if is_shape else _replaced([*group], replace)
            for is_shape, group in groups
        )

    def forget(self, before: int) -> None:
        if (index := bisect_right(self._starts, before) - 1) > 0:
            del self._tokens[:index], self._starts[:index]

    def _between(self, start: int, end: int) -> Iterator[Token]:
        index = bisect_right(self._starts, start) - 1
        while start < end:
            token, begins = self._tokens[index], self._starts[index]
            text = token[0]
            if start > begins or end < begins + len(text):  # an escape is one character, never cut
                part = text[start - begins : end - begins]
                token = part, part, token[2], token[3]
            yield token
            start, index = begins + len(text), index + 1

    def _add(self, text: str, written: str, kind: Kind) -> None:
        self._tokens.append((text, written, kind, len(self._brackets) - 1))
        self._starts.append(self._length)
        self._length += len(text)
        if kind == "bare" or text != written:
            self._prose_from = self._length
        self._is_blank = self._is_blank and text.isspace()

    def _split(self, text: str, last: bool) -> None:
        at, brackets = 0, self._brackets
        while at < len(text):
            if text[at] == "\\":
                if not last and _UNFINISHED_ESCAPE.match(text, at):
                    break
                at = self._escape(text, at)
                continue
            kind: Kind
            if not brackets[-1]:
                match, kind = _PROSE.match(text, at), "text"
            elif match := _PUNCTUATION.match(text, at):
                kind = "punctuation"
            elif not last and _UNFINISHED_BARE.match(text, at):
                break
            else:
                match, kind = _BARE.match(text, at), "bare"
            if match is None:
                self._character(text[at], text[at], 0)
                at += 1
            else:
                self._add(match[0], match[0], kind)
                at = match.end()
        self._rest = text[at:]

    def _character(self, character: str, written: str, owner: int) -> None:
        """`owner` is the depth at which the character stands for itself."""
        brackets = self._brackets
        kind: Kind = "punctuation"
        if character in '"\n' and owner < len(brackets) - 1:
            # A raw line break closes the string as well, since JSON allows none in one.
            del brackets[owner + 1 :]
            self._is_blank = False
            if character == '"':
                self._add(character, written, "quote")
                return
            brackets[-1] = 0
        if character == '"' and (brackets[-1] or self._is_blank) and len(brackets) <= _DEEPEST:
            self._add(character, written, "quote")
            brackets.append(0)
            self._is_blank = True
            return
        if character in "[{":
            brackets[-1] += 1
        elif brackets[-1] and character in "]}":
            brackets[-1] -= 1
        elif not (brackets[-1] and character.isspace()):
            brackets[-1], kind = 0, "text"
        self._add(character, written, kind)

    def _escape(self, text: str, at: int) -> int:
        """Take a run of backslashes, with the character that it escapes. Returns where it ends."""
        match = _ESCAPE.match(text, at)
        assert match is not None
        backslashes, high, low, code, letter = match.groups()
        count, depth = len(backslashes), len(self._brackets) - 1
        used = count & -count  # an escape has 1, 2, 4 or 8, and those before them are literal
        owner, character = used.bit_length(), ""
        if count == 64 or text[at + count : at + count + 1] == "U":
            pass
        elif high or code:  # these are read outside JSON too, since they mean nothing else
            character = bytes.fromhex(code or high + low).decode("utf-16-be", "replace")
        elif letter == '"':
            owner = min(((count + 1) & ~count).bit_length() - 1, depth)
            character, used = letter, 2**owner - 1
        elif letter == "/":
            character, used = letter, count % 2 ** max(depth, 1)
        elif letter in _ESCAPES and owner <= depth:
            character = _ESCAPES[letter]
        literal = backslashes[used:] if character else backslashes
        for start in range(0, len(literal), 2**depth):
            self._character("\\", literal[start : start + 2**depth], depth)
        if not character:
            return at + count
        written = text[at + len(literal) : match.end()]
        if code and character in '"[{':  # JSON in a string that is spelled so is read as prose
            self._brackets[-1] = 0
            self._add(character, written, "text")
        else:
            self._character(character, written, owner)
        return match.end()


def _replaced(tokens: list[Token], replace: Callable[[str], str]) -> str:
    value = "".join([token[0] for token in tokens])
    if (text := replace(value)) == value:
        return "".join([token[1] for token in tokens])
    _, _, kind, depth = tokens[0]
    if kind == "bare" and tokens[-1][2] == "bare":
        text = json.dumps(text, ensure_ascii=False)
    for _ in range(depth):
        text = json.dumps(text, ensure_ascii=False)[1:-1]
    return text


def is_prose(text: str) -> bool:
    """True if no part of this whole text can be JSON."""
    return not (_OPENING.search(text) or text.lstrip().startswith('"'))


async def unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    reader, parts = JsonText(), []
    for at in range(0, len(text), SLICE):
        parts.append(await reader.read(text[at : at + SLICE], at + SLICE >= len(text)))
        reader.forget(len(text))
    return "".join(parts)
