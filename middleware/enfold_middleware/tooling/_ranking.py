"""Ranking tools for a query with BM25, in any script."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from enfold import Tool

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao and CJK
_RUNS = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_FILLERS = frozenset({"a", "an", "and", "for", "in", "is", "of", "on", "or", "the", "to", "的"})
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def rank(query: str, tools: Sequence[Tool]) -> list[Tool]:
    """The tools that share a term with the query, best first. An exact name beats all else."""
    documents = [_counted(_text_of(tool)) for tool in tools]
    lengths = [document.total() for document in documents]
    mean = sum(lengths) / len(tools) if any(lengths) else 1
    scores = [math.inf if tool.name == query.strip() else 0.0 for tool in tools]
    for term in dict.fromkeys(_terms(query)):
        holders = [n for n, document in enumerate(documents) if term in document]
        rarity = math.log(1 + (len(tools) - len(holders) + 0.5) / (len(holders) + 0.5))
        for n in holders:
            count = documents[n][term]
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths[n] / mean)
            scores[n] += rarity * count / (count + damping)
    best = sorted(range(len(tools)), key=lambda n: -scores[n])
    return [tools[n] for n in best if scores[n]]


def _text_of(tool: Tool) -> str:
    arguments = " ".join(tool.parameters.get("properties", ()))
    return f"{tool.name} {tool.name} {tool.description} {arguments}"  # the name counts double


@lru_cache(8192)
def _counted(text: str) -> Counter[str]:
    return Counter(_terms(text))


def _terms(text: str) -> Iterator[str]:
    """Words without a plural ending; where words have no spaces, characters and their pairs."""
    text = _HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    for run in _RUNS.finditer(text):
        if run[1]:
            yield from (character for character in run[1] if character not in _FILLERS)
            yield from map("".join, pairwise(run[1]))
        elif run[0] not in _FILLERS:
            yield re.sub(r"(?<=...)(?:ies|y|es|e|(?<!s)s)$", "", run[0])
