"""Letting another agent take over the conversation."""

from ._handoffs import Handoffs

__all__ = ["Handoffs"]
