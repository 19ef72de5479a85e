"""Swapping hidden values and their placeholders, anywhere in JSON data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any


def swapped(data: Any, texts: Mapping[str, str]) -> Any:
    """JSON data with each key of `texts` replaced by its value, the longest first."""
    if not any(texts):
        return data
    sizes: dict[str, set[int]] = {}
    for text in filter(None, texts):
        sizes.setdefault(text[0], set()).add(len(text))
    # One pattern of all the texts would take time for each of them, at each character.
    beginnings = re.compile(f"[{re.escape(''.join(sizes))}]")
    longest_first = {first: sorted(some, reverse=True) for first, some in sizes.items()}

    def in_text(text: str) -> str:
        parts: list[str] = []
        done = 0
        for beginning in beginnings.finditer(text):
            at = beginning.start()
            for size in longest_first[beginning[0]] if at >= done else ():
                if (found := text[at : at + size]) in texts:
                    parts += text[done:at], texts[found]
                    done = at + len(found)
                    break
        return "".join([*parts, text[done:]])

    def in_data(data: Any) -> Any:
        if isinstance(data, str):
            return in_text(data)
        if isinstance(data, list | tuple):
            return [in_data(item) for item in data]
        if isinstance(data, dict):
            return {in_data(key): in_data(value) for key, value in data.items()}
        return data

    return in_data(data)
