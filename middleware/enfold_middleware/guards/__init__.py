"""Guards: what may reach the model, the store and the user."""

from ._filter import ContentFilter
from ._guard import BlockedError
from ._moderation import Moderation
from ._pii import PII
from ._validator import OutputValidator

__all__ = ["PII", "BlockedError", "ContentFilter", "Moderation", "OutputValidator"]
