"""What `async with agent` holds open, and how a run finds it."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.abc

from .._api.middleware import Hook
from .._run.plan import Plan
from .._support.concurrency import reraise, task_group, unwrap
from .._support.connections import Connections
from ..errors import MiddlewareError
from ..stores import Store
from .plans import tools_with

_ENTERED: ContextVar[tuple[Session, ...]] = ContextVar("enfold.sessions", default=())


class Session:
    """One `async with agent` block."""

    tasks: anyio.abc.TaskGroup
    resources: Mapping[int, Any]

    def __init__(self) -> None:
        self.task = anyio.get_current_task().id
        self.thread = threading.get_ident()
        self.connections = Connections()
        self.manager: AbstractAsyncContextManager[None] | None = None


class Sessions:
    """The open blocks of an agent and its copies. Each belongs to the task that entered it."""

    def __init__(self) -> None:
        self.open: list[Session] = []

    def find(self) -> Session | None:
        """The block that this code is inside; else, as for a request handler, the oldest."""
        thread = threading.get_ident()
        for session in (*_ENTERED.get(), *self.open) if len(self.open) > 1 else self.open:
            if session.thread == thread and session in self.open:
                return session
        return None

    async def enter(self, plan: Plan, store: Store) -> None:
        session = Session()
        session.manager = self._hold(session, plan, store)
        await session.manager.__aenter__()

    async def exit(self, *exc_info: Any) -> bool | None:
        task = anyio.get_current_task().id
        for session in reversed(self.open):
            if session.task == task and session.manager is not None:
                return await session.manager.__aexit__(*exc_info)
        raise RuntimeError("Leave `async with agent` in the same task that entered it.")

    @asynccontextmanager
    async def _hold(self, session: Session, plan: Plan, store: Store) -> AsyncIterator[None]:
        outer = next((s for s in reversed(self.open) if s.task == session.task), None)
        if outer is not None:
            session.connections = outer.connections
        session.connections.users += 1
        try:
            async with (
                store,
                lifespans(plan.lifespans, outer.resources if outer else {}) as session.resources,
                task_group() as session.tasks,
            ):
                for one in plan.everyone:
                    if one.toolsets:  # A clash of names fails here, not in a run.
                        tools_with(one, session.resources)
                self.open.append(session)
                _ENTERED.set((session, *_ENTERED.get()))
                try:
                    yield
                finally:
                    _ENTERED.set(tuple(s for s in _ENTERED.get() if s is not session))
                    self.open.remove(session)
                    session.tasks.cancel_scope.cancel()
        finally:
            if session.connections.leave():
                await session.connections.close()


@asynccontextmanager
async def lifespans(
    hooks: Sequence[Hook], already: Mapping[int, Any]
) -> AsyncIterator[Mapping[int, Any]]:
    """Enter those lifespans that are not open yet, and give the values of all."""
    resources = dict(already)
    try:
        async with AsyncExitStack() as stack:
            for hook in hooks:
                if id(hook.owner) not in resources:
                    manager = asynccontextmanager(hook.function)()
                    resources[id(hook.owner)] = await stack.enter_async_context(manager)
            yield resources
            return
    except BaseExceptionGroup as errors:
        reraise(unwrap(errors))
    names = " or ".join(map(str, hooks))
    raise MiddlewareError(f"{names} swallowed an exception at its `yield`. Use try/finally.")
