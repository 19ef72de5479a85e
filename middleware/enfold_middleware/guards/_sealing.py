"""Encrypting the values behind placeholders, so that a store never has them in the clear."""

from __future__ import annotations

import base64
import hmac
import json
import secrets
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from enfold import StateError

# For threads that end with the process. All guards share it, as they may share such a thread.
_PROCESS_KEY = secrets.token_bytes(32)


class Sealer:
    """Each use of the secret has a key of its own, derived from it."""

    def __init__(self, secret: bytes | None) -> None:
        self.has_key = secret is not None
        self._sealing = hmac.digest(secret or _PROCESS_KEY, b"enfold.pii.seal", "sha256")
        self._naming = hmac.digest(secret or _PROCESS_KEY, b"enfold.pii.name", "sha256")

    def suffix(self, *parts: str | int | None) -> str:
        """Six hex digits. With a key, the same parts always give the same ones."""
        if not self.has_key:
            return secrets.token_hex(3)
        return hmac.digest(self._naming, json.dumps(parts).encode(), "sha256")[:3].hex()

    def digest(self, text: str) -> str:
        return hmac.digest(self._naming, json.dumps(text).encode(), "sha256")[:16].hex()

    def seal(self, values: Any) -> str:
        return self._fernet().encrypt(json.dumps(values).encode()).decode()

    def open(self, token: str) -> Any:
        try:
            return json.loads(self._fernet().decrypt(token))
        except InvalidToken:
            raise StateError(
                "The values behind this thread's PII placeholders were sealed with another key. "
                "Give that one as key= or in ENFOLD_SECRET_KEY. Nothing has been lost."
            ) from None

    def _fernet(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._sealing))
