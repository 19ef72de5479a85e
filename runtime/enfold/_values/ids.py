"""Ids: random ones, and those that follow from some data."""

from __future__ import annotations

import os

# Both ask the system. `urandom` lets go of the GIL, which beside a store's busy thread costs two
# switches of thread for each id.
_random_bytes = getattr(os, "getrandom", os.urandom)


def random_hex(size: int) -> str:
    """`size` random bytes, up to 256."""
    return _random_bytes(size).hex()


def sha256_hex(data: bytes) -> str:
    import hashlib  # It loads OpenSSL, which is slow.

    return hashlib.sha256(data).hexdigest()
