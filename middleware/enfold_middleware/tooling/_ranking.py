"""Ranking tools for a query."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from enfold import Tool

from .._bm25 import scores, terms


def rank(query: str, tools: Sequence[Tool]) -> list[Tool]:
    """The tools that share a term with the query, best first. An exact name beats all else."""
    found = scores(query, [_counted(_text_of(tool)) for tool in tools])
    found = [math.inf if tool.name == query.strip() else found[n] for n, tool in enumerate(tools)]
    best = sorted(range(len(tools)), key=lambda n: -found[n])
    return [tools[n] for n in best if found[n]]


def _text_of(tool: Tool) -> str:
    arguments = " ".join(tool.parameters.get("properties", ()))
    return f"{tool.name} {tool.name} {tool.description} {arguments}"  # the name counts double


@lru_cache(8192)
def _counted(text: str) -> Counter[str]:
    return Counter(terms(text))
