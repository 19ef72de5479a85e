"""The `Cache` middleware."""

from __future__ import annotations

import logging
import math
import os
import sqlite3
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from time import time
from typing import Any

import anyio.abc

from enfold import (
    Middleware,
    MiddlewareError,
    ModelHandler,
    ModelRequest,
    Run,
    Tool,
    ToolHandler,
    ToolRequest,
    task_group,
)

from .._calling import maybe_await
from .._options import check_count, check_numbers
from .._privacy import output_is_guarded
from .._tool_names import Tools, names_of, refuse_unknown
from ._backends import MemoryBackend, SQLiteBackend
from ._entries import Answer, is_whole, pack, unpack
from ._keys import Key, model_key, tool_key
from ._single_flight import Fetch, SharedCall

logger = logging.getLogger("enfold.cache")

MAX_ENTRY_BYTES = 2**20
Request = ModelRequest | ToolRequest
Handler = Callable[[Any], Awaitable[Any]]


class Cache(Middleware):
    """Answer a repeated call from memory, or from the SQLite file at `path`.

    It covers model calls, the tools named in `tools` ("*" for all), and, unless `tools` is given,
    functions under `with_middleware`. An entry lasts `ttl` seconds. A tool's or function's entry
    serves only the same caller with an equal context, unless `scope(run)` returns who may share
    entries, such as a tenant's id. Identical calls in flight share one request.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        ttl: float | None = None,
        max_entries: int = 10_000,
        max_bytes: int = 64 * 2**20,
        scope: Callable[[Run], Any] | None = None,
        tools: Tools | None = None,
        model_calls: bool = True,
        check_names: bool = True,
    ) -> None:
        check_count("max_entries", max_entries, 1)
        check_count("max_bytes", max_bytes, 1)
        check_numbers(ttl=ttl)
        if scope is not None and not callable(scope):
            raise TypeError("scope is a function of the run, as in lambda run: run.context.user.")
        self.path = None if path is None or path == ":memory:" else os.path.abspath(path)
        if self.path and not os.path.isdir(folder := os.path.dirname(self.path)):
            raise FileNotFoundError(f"The cache's folder {folder} does not exist. Create it.")
        self._ttl = math.inf if ttl is None else ttl
        self._max_entries = max_entries
        self._scope = scope
        self._tools = None if tools is None else frozenset(names_of(tools))
        self._model_calls = model_calls
        self._check_names = check_names
        self._memory = MemoryBackend(max_entries, self._ttl, max_bytes)
        self._in_flight: dict[Hashable, SharedCall] = {}

    async def clear(self) -> None:
        """Forget every entry."""
        await self._memory.clear()
        if self.path is not None:
            async with aclosing(SQLiteBackend(self.path, self._max_entries, self._ttl)) as backend:
                await backend.clear()

    def uses(self, hook: str) -> bool:
        return self._model_calls or hook == "wrap_tool_attempt"

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names and self._tools and tools:
            refuse_unknown(self.name, self._tools, tools)

    async def lifespan(self) -> AsyncIterator[anyio.abc.TaskGroup]:
        # Shared requests run in this task group, so one can outlast the run that started it.
        async with task_group() as tasks:
            yield tasks

    # The cache uses attempt hooks: they see a call as it is sent, and a hit still passes the guards
    # and permissions in the call hooks.
    async def wrap_model_attempt(self, request: ModelRequest, handler: ModelHandler) -> Any:
        key = model_key(request, await self._scope_of(request.run, "wrap_model_attempt"))
        return await self._answer(key, request, handler)

    async def wrap_tool_attempt(self, request: ToolRequest, handler: ToolHandler) -> Any:
        if request.tool is None or not self._covers(request):
            return await handler(request)
        return await self._answer(await self._tool_key(request), request, handler)

    async def _tool_key(self, request: ToolRequest) -> Key:
        assert request.tool is not None
        scope = await self._scope_of(request.run, "wrap_tool_attempt")
        return tool_key(request, request.tool, scope, scoped=self._scope is not None)

    async def _scope_of(self, run: Run, kind: str) -> Any:
        scope = None if self._scope is None else await maybe_await(self._scope(run))
        # A reversible guard further in puts this thread's own placeholders into the answer, so no
        # other thread may share the entry.
        restoring = [hook.owner for hook in run.hooks["wrap_agent"] if hook.owner.guard]
        if restoring and any(owner in restoring for owner in self._inside(run, kind)):
            return scope, run.thread_id or run.id
        return scope

    def _inside(self, run: Run, kind: str) -> list[Middleware]:
        owners = [hook.owner for hook in run.hooks[kind]]
        return owners[owners.index(self) + 1 :] if self in owners else owners

    def _covers(self, request: ToolRequest) -> bool:
        if self._tools is None:
            return request.run.agent is None
        if self._tools.isdisjoint(("*", request.tool_call.name)):
            return False
        # If an approval comes after the cache, a hit would skip it, and a reviewer's response would
        # be cached as the tool's result.
        inside = self._inside(request.run, "wrap_tool_attempt")
        return not any(one.approves and one.reviews(request.tool_call.name) for one in inside)

    async def _answer(self, key: Key, request: Request, handler: Handler) -> Answer:
        run = request.run
        if isinstance(request, ModelRequest) and request.purpose != "reply":
            return await self._shared(key, request, handler)
        # A hook that repeats a call which has not failed wants a new answer: it is hedging, or it
        # rejected the first one.
        asked = run.locals.setdefault(self, set())
        if (mark := (run.idempotency_key, key)) in asked:
            answer, data = await self._fetch(key, request, handler)
            if data is not None and (shared := self._in_flight.get(_on_this_loop(key))):
                shared.share(data)
            return answer
        asked.add(mark)
        try:
            return await self._shared(key, request, handler)
        except Exception:
            asked.discard(mark)
            raise

    async def _shared(self, key: Key, request: Request, handler: Handler) -> Answer:
        async def look_or_fetch() -> tuple[Answer, bytes | None]:
            return await self._get(key, request.run) or await self._fetch(key, request, handler)

        if self.path is None and (found := await self._get(key, request.run)) is not None:
            # Yield to the event loop, or a long series of hits would block it.
            await anyio.lowlevel.checkpoint()
            return found[0]
        while (shared := self._in_flight.get(_on_this_loop(key))) is not None:
            await shared.follow()
            if shared.data is not None:
                return unpack(shared.data)
            # The leader's outcome cannot be shared, so make a request of our own.
            if shared.answer is not None or shared.error is not None:
                return (await self._fetch(key, request, handler))[0]
        return await self._lead(key, request, look_or_fetch)

    async def _lead(self, key: Key, request: Request, fetch: Fetch) -> Answer:
        run, start = request.run, partial(SharedCall, self._in_flight, _on_this_loop(key))
        # A streamed request writes to this caller's stream, so it must end if the caller does.
        if run.streaming:
            return await start().lead_in_place(fetch)
        tasks = None
        if isinstance(request, ModelRequest):
            # The lifespan has not run if the cache is bound to a model that no open agent lists.
            with suppress(MiddlewareError):
                tasks = run.resource(self)
        if tasks is not None:
            return await start().lead(fetch, tasks)
        # A tool call uses its run, so the run stays until the call has ended.
        async with task_group() as tasks:
            return await start().lead(fetch, tasks)

    async def _fetch(
        self, key: Key, request: Request, handler: Handler
    ) -> tuple[Answer, bytes | None]:
        state = request.state
        answer = await handler(request)
        if not is_whole(answer):
            return answer, None
        if isinstance(request, ToolRequest):
            changed_state = request.state is not state  # a hit could not repeat that change
            is_reusable = request.run.cacheable and not changed_state
            if not is_reusable or not await self._still_has(key, request):
                return answer, None
        if len(data := pack(answer)) <= MAX_ENTRY_BYTES:
            try:
                await self._backend(key, request.run).put(key.digest, data, time())
            except (sqlite3.Error, OSError) as error:
                logger.warning("%s cannot write to %s: %s", self.name, self.path, error)
        return answer, data

    async def _still_has(self, key: Key, request: ToolRequest) -> bool:
        """If the context was changed during the call, the result may be another user's."""
        with suppress(MiddlewareError):
            return await self._tool_key(request) == key
        return False

    async def _get(self, key: Key, run: Run) -> tuple[Answer, bytes] | None:
        try:
            data = await self._backend(key, run).get(key.digest, time())
        except (sqlite3.Error, OSError) as error:
            logger.warning("%s cannot read %s: %s", self.name, self.path, error)
            return None
        # An older file may hold replies that were cut off.
        return (answer, data) if data is not None and is_whole(answer := unpack(data)) else None

    def _backend(self, key: Key, run: Run) -> MemoryBackend | SQLiteBackend:
        # An answer that a guard has yet to see stays off the disk.
        if self.path is None or not key.portable or output_is_guarded(run):
            return self._memory
        return run.connection(self, partial(SQLiteBackend, self.path, self._max_entries, self._ttl))


def _on_this_loop(key: Key) -> Hashable:
    return threading.get_ident(), key
