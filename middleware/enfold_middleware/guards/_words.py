"""Finding any of many words and phrases, in time that does not depend on how many there are."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ._pacing import SLICE
from ._scanning import Detector, Span

_UNSPACED = "\u0e00-\u0eff\u1100-\u11ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"  # `\w` lacks accents and Indic vowel signs
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"  # of a script that puts spaces between its words
_is_letter = re.compile(_LETTER).match
# An entry may begin anywhere but inside a word. Quoted code writes a line break as \n.
_BEGINNINGS = re.compile(rf"(?:(?<!{_LETTER})|(?!{_LETTER})|(?<=\\[nrt]))\S")
_PADDING = 16  # extra spaces and invisible characters that one occurrence may hold


class WordDetector(Detector):
    """Whole words in any case or width, and the longest where entries overlap."""

    context = 2

    def __init__(self, words: Iterable[str]) -> None:
        folded = (" ".join("".join(map(_fold, word)).split()) for word in words)
        self._words = {word for word in folded if word}
        self._prefixes = {word[:n] for word in self._words for n in range(1, len(word) + 1)}
        self._reach = max(map(len, self._words), default=0) + _PADDING

    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        done = start
        for first in range(start, stop, SLICE):
            for beginning in _BEGINNINGS.finditer(text, first, min(stop, first + SLICE)):
                at = beginning.start()
                if (
                    at >= done
                    and _fold(text[at]) in self._prefixes
                    and (end := self._walk(text, at)[0])
                ):
                    yield at, end
                    done = end
            yield done, done

    def clear_until(self, text: str, start: int) -> int:
        return next((at for at, end in self.spans(text, start, len(text)) if at < end), len(text))

    def waits(self, piece: str) -> bool:
        return False

    def settled(self, text: str) -> int:
        for beginning in _BEGINNINGS.finditer(text, max(0, len(text) - self._reach)):
            if _fold(beginning[0]) in self._prefixes and self._walk(text, beginning.start())[1]:
                return beginning.start()
        return len(text)

    def _walk(self, text: str, start: int) -> tuple[int, bool]:
        """Where the longest entry from `start` ends, or 0; and whether the text ran out first."""
        read, found = "", 0
        for end, character in enumerate(text[start : start + self._reach], start + 1):
            folded = _fold(character)
            if not folded or (folded == " " and read.endswith(" ")):
                continue
            read += folded
            if read not in self._prefixes:
                return found, False
            if read in self._words and not (_is_letter(character) and _is_letter(text, end)):
                found = end
        return found, start + self._reach >= len(text)


@lru_cache(16384)
def _fold(character: str) -> str:
    if character.isspace():
        return " "
    if unicodedata.category(character) == "Cf":  # zero-width spaces, soft hyphens and the like
        return ""
    return unicodedata.normalize("NFKD", character).casefold()
