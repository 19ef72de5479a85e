"""Prompts with `{field}` gaps, and the one way in which field names are compared."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._errors import UsageError
from .._terminal import as_text

_BRACES = "For a literal brace, write two: {{ or }}."


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """One spelling for "Thread ID", " thread-id " and "thread_id"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Template:
    """Unlike `str.format`, it only looks names up: a dot or a bracket is part of the name."""

    def __init__(self, text: str) -> None:
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"--prompt cannot be read: {error}. {_BRACES}") from None
        for _, name, spec, conversion in pieces:
            if name is not None and (spec or conversion or not name.strip()):
                raise UsageError(f"A gap in --prompt is just a name, as in {{title}}. {_BRACES}")
        self._pieces = [(words, name and field_name(name)) for words, name, _, _ in pieces]
        self.fields = [*dict.fromkeys(name for _, name in self._pieces if name)]
        if not self.fields:
            raise UsageError(
                "--prompt names no field, so every row would ask the same. Add one, as in "
                '"Summarize: {input}".'
            )

    def fill(self, fields: Mapping[str, Any]) -> str:
        return "".join(
            words if not name or fields[name] is None else words + as_text(fields[name])
            for words, name in self._pieces
        )
