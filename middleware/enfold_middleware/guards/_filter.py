"""Blocking or replacing listed words and patterns."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from .._options import one_of
from ._patterns import PatternDetector
from ._scanning import Detector
from ._text_guard import TextGuard
from ._words import WordDetector


class ContentFilter(TextGuard):
    """Blocks text that has any of `words` or `patterns`, or puts `replacement` in their place.

    Words and phrases match whole, in any case; in scripts without spaces they match anywhere.
    A pattern given as a string matches in any case, and a compiled one as its flags say.
    """

    _category = "listed content"

    def __init__(
        self,
        words: Iterable[str] | str = (),
        *,
        patterns: Iterable[str | re.Pattern[str]] | str | re.Pattern[str] = (),
        strategy: Literal["block", "redact", "mask"] = "block",
        replacement: str = "[FILTERED]",
        apply_to_input: bool = True,
        apply_to_output: bool = True,
        apply_to_tool_results: bool = False,
    ) -> None:
        one_of("strategy", strategy, "block", "redact", "mask")
        super().__init__(apply_to_input, apply_to_output, apply_to_tool_results)
        self.strategy = strategy
        self.replacement = replacement
        detectors: list[Detector] = [
            PatternDetector(re.compile(one, re.IGNORECASE) if isinstance(one, str) else one)
            for one in ([patterns] if isinstance(patterns, str | re.Pattern) else patterns)
        ]
        listed = [words] if isinstance(words, str) else [*words]
        if not all(isinstance(one, str) for one in listed):
            raise TypeError("words are strings. Pass regular expressions as patterns=.")
        if any(map(str.strip, listed)):
            detectors.append(WordDetector(listed))
        if not detectors:
            raise ValueError("ContentFilter has nothing to look for. Give it words or patterns.")
        self._detectors = detectors

    def _replace(self, value: str) -> str:
        return "*" * len(value) if self.strategy == "mask" else self.replacement
