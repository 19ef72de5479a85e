"""Finding the ancestors of a subagent's run."""

from __future__ import annotations

from enfold import Middleware, Run


def root_run(run: Run) -> Run:
    while run.parent is not None:
        run = run.parent
    return run


def owning_run(middleware: Middleware, run: Run) -> Run:
    """The run that lists a middleware: this one, or the ancestor that it inherited it from."""
    while run.parent is not None and any(one is middleware for one in run.inherited):
        run = run.parent
    return run
