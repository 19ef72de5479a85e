"""Guards: what may reach the model, the store and the user."""

from ._guard import BlockedError
from ._pii import PII

__all__ = ["PII", "BlockedError"]
