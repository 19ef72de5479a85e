"""Calling the user's functions, and standing in for other middleware's hooks."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from enfold import Hook

T = TypeVar("T")


async def maybe_await(value: T | Awaitable[T]) -> T:
    """The result of a user's function, which may be a `def` or an `async def`."""
    return await value if inspect.isawaitable(value) else value


def replace_function(hook: Hook, body: Callable[..., Any]) -> Hook:
    """`hook.replace`, such that errors and `agent.explain()` still point to the user's source."""
    vars(body).update(__signature__=inspect.signature(body), __wrapped__=hook.function)
    return hook.replace(body)
