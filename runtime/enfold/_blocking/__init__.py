"""The way in for synchronous code: one event loop in a thread, shared by all other threads."""

from .handle import BlockingAgent

__all__ = ["BlockingAgent"]
