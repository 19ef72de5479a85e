"""Scoring texts for a query with BM25, in any script."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao and CJK
_RUNS = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_FILLERS = frozenset({"a", "an", "and", "for", "in", "is", "of", "on", "or", "the", "to", "的"})
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def scores(query: str, documents: Sequence[Counter[str]]) -> list[float]:
    """One for each document, given as its counted `terms`. It is zero if they share no term."""
    lengths = [document.total() for document in documents]
    mean = sum(lengths) / len(documents) if any(lengths) else 1
    found = [0.0] * len(documents)
    for term in dict.fromkeys(terms(query)):
        holders = [n for n, document in enumerate(documents) if term in document]
        rarity = math.log(1 + (len(documents) - len(holders) + 0.5) / (len(holders) + 0.5))
        for n in holders:
            count = documents[n][term]
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths[n] / mean)
            found[n] += rarity * count / (count + damping)
    return found


def terms(text: str) -> Iterator[str]:
    """Words without a plural ending; where words have no spaces, characters and their pairs."""
    text = _HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    for run in _RUNS.finditer(text):
        if run[1]:
            yield from (character for character in run[1] if character not in _FILLERS)
            yield from map("".join, pairwise(run[1]))
        elif run[0] not in _FILLERS:
            yield re.sub(r"(?<=...)(?:ies|y|es|e|(?<!s)s)$", "", run[0])
