"""What a child run finds in the runs around it."""

from __future__ import annotations

from enfold import Middleware, Run


def top_of(run: Run) -> Run:
    while run.parent is not None:
        run = run.parent
    return run


def home_of(middleware: Middleware, run: Run) -> Run:
    """The run that brought a middleware: this one, unless it has inherited the middleware."""
    while run.parent is not None and any(one is middleware for one in run.inherited):
        run = run.parent
    return run
