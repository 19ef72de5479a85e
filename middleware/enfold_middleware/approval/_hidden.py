"""Values that a guard has put back into a call, and that must stay out of the store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from enfold import Run


def hidden_values(run: Run) -> dict[str, str]:
    """By the placeholders that the model wrote for them."""
    found: dict[str, str] = {}
    for hook in run.hooks["wrap_tool_call"]:
        if of_guard := getattr(hook.owner, "unstored_values", None):
            found |= of_guard(run)
    return found


def concealed(data: Any, hidden: Mapping[str, str]) -> Any:
    return swapped(data, {value: placeholder for placeholder, value in hidden.items()})


def swapped(data: Any, texts: Mapping[str, str]) -> Any:
    """JSON data with each key of `texts` replaced by its value."""
    if texts and isinstance(data, str):
        longest_first = sorted(texts, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), lambda one: texts[one[0]], data)
    if texts and isinstance(data, list | tuple):
        return [swapped(item, texts) for item in data]
    if texts and isinstance(data, dict):
        return {swapped(key, texts): swapped(value, texts) for key, value in data.items()}
    return data
