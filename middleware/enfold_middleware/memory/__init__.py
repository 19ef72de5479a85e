"""Remembering across threads."""

from ._memory import Memory
from ._notes import Note

__all__ = ["Memory", "Note"]
