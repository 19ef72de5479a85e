"""Model calls through the providers' batch APIs."""

from __future__ import annotations

from hashlib import sha256

INPUT_KEY = "batch_key"  # in the state of a run that a batch started: the key of its input


def row_digest(thread_id: str | None, input_key: str) -> bytes:
    """What the keys of a row's requests begin with, so that the record can drop them together."""
    return sha256(repr((thread_id, input_key)).encode()).digest()[:12]
