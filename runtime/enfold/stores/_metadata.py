"""A thread's metadata, as stores keep it: a small JSON object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ..errors import StoreError

MAX_METADATA = 8 * 2**10  # bytes of JSON


class MetadataTooLargeError(StoreError, ValueError):
    """As a `StoreError`, it is a refusal that spoils no other job of its transaction."""


def as_json(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that is as it will be read back."""
    if not isinstance(changes, Mapping) or not all(isinstance(key, str) for key in changes):
        raise TypeError('Metadata is a dict with string keys, such as {"title": "Trip"}.')
    try:
        return decoded(msgspec.json.encode(dict(changes)))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"Metadata must be plain JSON: {error}.") from None


def merged(stored: bytes, changes: Mapping[str, Any]) -> bytes:
    both = {**decoded(stored), **changes}
    data = msgspec.json.encode({key: value for key, value in both.items() if value is not None})
    if len(data) > MAX_METADATA:
        raise MetadataTooLargeError(
            f"A thread's metadata takes at most {MAX_METADATA:,} bytes of JSON, and this would "
            f"take {len(data):,}. Nothing was changed. Keep larger values in the thread's state."
        )
    return data


def decoded(stored: bytes) -> dict[str, Any]:
    return msgspec.json.decode(stored, type=dict) if stored else {}
