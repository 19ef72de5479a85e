"""Answering a repeated model or tool call from memory or from a file."""

from ._cache import Cache

__all__ = ["Cache"]
