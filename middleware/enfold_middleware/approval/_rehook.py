"""Giving a hook another body."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from enfold import Hook


def rehook(hook: Hook, body: Callable[..., Any]) -> Hook:
    """`hook.replace`, such that errors and `agent.explain()` still point to the user's source."""
    vars(body).update(__signature__=inspect.signature(body), __wrapped__=hook.function)
    return hook.replace(body)
