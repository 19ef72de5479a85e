"""Finding the ancestors of a subagent's run."""

from __future__ import annotations

from enfold import Middleware, Run
from enfold.stores import Store


def root_run(run: Run) -> Run:
    while run.parent is not None:
        run = run.parent
    return run


def owning_run(middleware: Middleware, run: Run) -> Run:
    """The run that lists a middleware: this one, or the ancestor that it inherited it from."""
    while run.parent is not None and any(one is middleware for one in run.inherited):
        run = run.parent
    return run


def store_for(run: Run | None) -> Store | None:
    """The nearest durable store of the run or those around it, or else the outermost one."""
    store = None
    while run is not None and not (store is not None and store.durable):
        store, run = store if run.agent is None else run.agent.store, run.parent
    return store
