"""Middleware for everything that runs inside a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ._hook_checks import as_middleware, checked_hooks
from ._hooks import Middleware
from ._run import current_run

SCOPED: ContextVar[tuple[Middleware, ...]] = ContextVar("enfold.scope", default=())


@contextmanager
def middleware_scope(*middleware: Middleware) -> Iterator[None]:
    """Put `middleware` outermost in every run that starts inside the block, nested ones too.

    Like any context variable, the scope follows the tasks that the block starts. An instance
    that is in scope runs once, even if an agent lists it too.
    """
    run, scoped = current_run(), SCOPED.get()
    for one in middleware:
        if run is None or id(one) not in run._turn.plan.checked:
            checked_hooks(*as_middleware([one]))
        if not any(one is other for other in scoped):
            scoped += (one,)
    token = SCOPED.set(scoped)
    try:
        yield
    finally:
        SCOPED.reset(token)
