"""The actors behind the routes, whether or not the app's lifespan has opened them."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any

import anyio

from .._support.concurrency import task_group
from ..actors import Actors
from ._routing import Caller


async def actors_for(caller: Caller, actors: Actors[Any]) -> Actors[Any]:
    """`actors` if they are open, and else a replica that lasts until the request's work is done.

    Call it in the route's own task, outside any cancel scope.
    """
    if actors.is_open or caller.exits is None:
        return actors
    if caller.actors is None:
        caller.actors = await caller.exits.enter_async_context(_replica_of(actors))
    return caller.actors


@asynccontextmanager
async def _replica_of(actors: Actors[Any]) -> AsyncIterator[Actors[Any]]:
    replica, opened, done = actors._replica(), anyio.Event(), anyio.Event()
    failures: list[Exception] = []

    async def host() -> None:
        try:
            async with replica:
                opened.set()
                await done.wait()
        except Exception as error:
            if opened.is_set():
                raise
            failures.append(error)
            opened.set()

    async with task_group() as group:
        # It may take over the turns of other callers, which must not see this request's variables.
        Context().run(group.start_soon, host)
        await opened.wait()
        if failures:
            raise failures[0]
        yield replica
        done.set()
