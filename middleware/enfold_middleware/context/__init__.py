"""Keeping a conversation within the model's window."""

from ._summarization import Summarization
from ._tokens import estimate_tokens

__all__ = ["Summarization", "estimate_tokens"]
