"""The middleware that a run gets from around it: from a scope, and from its parent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .hook_checks import as_middleware, checked_hooks
from .middleware import Middleware
from .run import Run

SCOPED: ContextVar[tuple[Middleware, ...]] = ContextVar("enfold.scope", default=())

# While a subagent runs: the tool call that started it, and whether it inherits from that.
DELEGATION: ContextVar[tuple[Run, bool] | None] = ContextVar("enfold.delegation", default=None)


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


def inherited_from(parent: Run | None) -> tuple[Middleware, ...]:
    """What a run that starts now, inside `parent`, takes over from it."""
    if parent is None or not (offered := parent._turn.plan.inheritable):
        return ()
    if (delegation := DELEGATION.get()) is not None and delegation[0] is parent:
        if delegation[1]:
            return offered
        return tuple(one for one in offered if any(one is scoped for scoped in SCOPED.get()))
    if parent._in_body:
        return offered
    # A hook is starting this run. It may be a guard's own, which would then start runs forever.
    return tuple(one for one in offered if not one.guard)
