"""Instructions that the model loads when a task calls for them."""

from ._skills import Skills

__all__ = ["Skills"]
