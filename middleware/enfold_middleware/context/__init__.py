"""Keeping a conversation within the model's window."""

from ._tokens import estimate_tokens

__all__ = ["estimate_tokens"]
