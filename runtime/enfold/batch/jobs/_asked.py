"""What a job asks of every row, such as its prompt, which may not change between runs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import msgspec

from ..._values.schema import encode_other
from ..tables import TableError, as_text
from ._output import Output

_BEFORE, _SHOWN = 40, 100  # characters before a change, and in all


def as_recorded(asked: Mapping[str, Any], context: Any) -> dict[str, Any]:
    """A context may hold keys, so only its digest is recorded, and only if it has a JSON form."""
    recorded: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(asked))
    with suppress(TypeError, ValueError, RecursionError):
        data = msgspec.json.encode(context, order="sorted", enc_hook=encode_other)
        recorded["digest of the context"] = hashlib.sha256(data).hexdigest()[:12]
    return recorded


def check_unchanged(output: Output, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """The command and `agent.batch` record some things of their own, which the other leaves be."""
    changes = [
        f"the {name} was {_excerpt(before[name], value)}, and now it is "
        f"{_excerpt(value, before[name])}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    if changes:
        raise TableError(
            f"When {output.path} was begun, {'; and '.join(changes)}. To resume, undo the "
            f"change. {output.how_to_redo}"
        )


def _excerpt(value: Any, other: Any) -> str:
    """A value, from shortly before the first place where it differs from the other."""
    if value is None:
        return "not given"
    text = as_text(value)
    pairs = enumerate(zip_longest(text, as_text(other)))
    start = max(0, next((n for n, (one, two) in pairs if one != two), 0) - _BEFORE)
    end = start + _SHOWN
    return repr("..." * (start > 0) + text[start:end] + "..." * (len(text) > end))
