"""Middleware for everything that runs inside a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .hook_checks import as_middleware, checked_hooks
from .middleware import Middleware

SCOPED: ContextVar[tuple[Middleware, ...]] = ContextVar("enfold.scope", default=())


@contextmanager
def middleware_scope(*middleware: Middleware) -> Iterator[None]:
    """Put `middleware` outermost in every run that starts inside the block, nested ones too.

    Like any context variable, the scope follows the tasks that the block starts. An instance
    that is in scope runs once, even if an agent lists it too.
    """
    scoped = SCOPED.get()
    for one in as_middleware(middleware):
        checked_hooks(one)
        if not any(one is other for other in scoped):
            scoped += (one,)
    token = SCOPED.set(scoped)
    try:
        yield
    finally:
        SCOPED.reset(token)
