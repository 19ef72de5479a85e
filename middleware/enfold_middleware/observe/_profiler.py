"""Each hook's own time, apart from the layers inside it."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from msgspec import Struct

from enfold import (
    AgentHandler,
    AgentRequest,
    Hook,
    Middleware,
    ModelHandler,
    ModelRequest,
    Run,
    ToolHandler,
    ToolRequest,
)

from .._calling import maybe_await, replace_function
from .._lineage import owning_run
from ._base import status_of

MAX_SPANS = 5_000
Handler = Callable[[Any], Awaitable[Any]]

_lock = threading.Lock()  # event loops in several threads may share a profiler


class Row(Struct, frozen=True):
    """Seconds, summed over `calls`. `kind` is "hook", "model", "tool", or "run" for the loop."""

    kind: str
    name: str
    calls: int
    own: float
    total: float


class _Recording:
    """The spans of one top run and its children."""

    def __init__(self, run: Run) -> None:
        self.run_id = run.id
        self.start = perf_counter()
        self.spans: list[_Span] = []
        self.count = 0
        self.agent_hooks = 0  # how many of the top run's `wrap_agent` hooks are open

    def data(self) -> dict[str, Any]:
        return {
            "type": "profile",
            "run_id": self.run_id,
            "duration": perf_counter() - self.start,
            "dropped": self.count - len(self.spans),
            "spans": [span.data(self.start) for span in self.spans],
        }


class _Span:
    """One timed call. Its own time stops while any span inside it is open."""

    duration = own = 0.0
    status = "ok"
    _inner = 0

    def __init__(self, recording: _Recording, parent: _Span | None, kind: str, name: str) -> None:
        self.id, self.parent_id = recording.count, parent and parent.id
        self.kind, self.name = kind, name
        recording.count += 1
        if self.id < MAX_SPANS:
            recording.spans.append(self)
        self.start = self._since = perf_counter()

    def suspend(self) -> None:
        if not self._inner:
            self.own += perf_counter() - self._since
        self._inner += 1

    def resume(self) -> None:
        self._inner -= 1
        self._since = perf_counter()

    def data(self, origin: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "parent": self.parent_id,
            "kind": self.kind,
            "name": self.name,
            "start": self.start - origin,
            "duration": self.duration,
            "own": self.own,
            "status": self.status,
        }


_OPEN: ContextVar[dict[Profiler, _Span]] = ContextVar("enfold.profiler")


class Profiler(Middleware):
    """Time every other hook, each model request and tool, and the loop, with child runs.

    `table()` and `rows()` add up all runs so far. `last` has the spans of the latest run, and a
    streamed run sends its own as a `Progress` event. Times are by the wall clock.
    """

    inherit = True

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all runs so far."""
        self.last: dict[str, Any] | None = None
        self._sums: dict[tuple[str, str], tuple[int, float, float]] = {}

    def rows(self) -> list[Row]:
        """One for each hook, model, tool and agent, with the most own time first."""
        with _lock:
            rows = [Row(kind, name, *sums) for (kind, name), sums in self._sums.items()]
        return sorted(rows, key=lambda row: -row.own)

    def table(self) -> str:
        """`rows()` as text."""
        rows = self.rows()
        width = max((len(row.name) for row in rows), default=4)
        lines = [f"kind   {'name':{width}}   calls      own ms  own ms/call    total ms"]
        lines += [
            f"{row.kind:5}  {row.name:{width}}  {row.calls:6}  {row.own * 1e3:10.3f}  "
            f"{row.own * 1e3 / row.calls:11.3f}  {row.total * 1e3:10.3f}"
            for row in rows
        ]
        return "\n".join(lines)

    # A callee is timed from the innermost hook around it. These three hooks make sure that there is
    # one, even if the agent has no other middleware.
    async def wrap_agent(self, request: AgentRequest, handler: AgentHandler) -> Any:
        return await self._reporting(request, self._timing_the_callee(self, "wrap_agent", handler))

    async def wrap_model_attempt(self, request: ModelRequest, handler: ModelHandler) -> Any:
        return await self._timing_the_callee(self, "wrap_model_attempt", handler)(request)

    async def wrap_tool_attempt(self, request: ToolRequest, handler: ToolHandler) -> Any:
        return await self._timing_the_callee(self, "wrap_tool_attempt", handler)(request)

    def instrument(self, hook: Hook) -> Hook:
        if hook.name == "lifespan":
            return hook
        if hook.name == "transform_stream":
            return replace_function(hook, self._timed_stream(hook))
        if hook.name.startswith("wrap_"):
            return replace_function(hook, self._timed_wrap(hook))

        async def timed(given: Any, run: Run) -> Any:
            with self._span(run, "hook", hook.label):
                return await maybe_await(hook.function(given, run))

        return replace_function(hook, timed)

    def _timed_wrap(self, hook: Hook) -> Callable[..., Any]:
        around = hook.as_handler()

        async def timed(request: Any, handler: Handler) -> Any:
            handler = self._timing_the_callee(hook.owner, hook.name, handler)

            async def inner(passed: Any) -> Any:
                span.suspend()
                try:
                    return await handler(passed)
                finally:
                    span.resume()

            with self._span(request.run, "hook", hook.label) as span:
                return await around(request, inner)

        async def reported(request: Any, handler: Handler) -> Any:
            return await self._reporting(request, lambda request: timed(request, handler))

        return reported if hook.name == "wrap_agent" else timed

    def _timed_stream(self, hook: Hook) -> Callable[..., Any]:
        async def timed(deltas: AsyncIterator[Any], run: Run) -> AsyncIterator[Any]:
            async def source() -> Any:
                while True:
                    span.suspend()
                    try:
                        delta = await anext(deltas, None)
                    finally:
                        span.resume()
                    if delta is None:
                        return
                    yield delta

            # A stream hook runs while the model is generating, so it does not suspend the model's
            # span.
            span = _Span(self._recording(run), _OPEN.get({}).get(self), "hook", hook.label)
            with self._closing(span):
                async with aclosing(source()) as given, aclosing(hook.function(given, run)) as out:
                    async for delta in out:
                        span.suspend()
                        yield delta
                        span.resume()

        return timed

    def _timing_the_callee(self, owner: object, kind: str, handler: Handler) -> Handler:
        """Time what the innermost hook of a kind calls: the agent's loop, a model or a tool."""
        if kind in ("wrap_model_call", "wrap_tool_call"):
            return handler

        async def timed(request: Any) -> Any:
            run = request.run
            if (hooks := run.hooks[kind]) and hooks[-1].owner is not owner:
                return await handler(request)
            with self._span(run, *_callee_of(request)) as span:
                answer = await handler(request)
                if getattr(answer, "is_error", False):
                    span.status = "error"
                elif getattr(answer, "status", "") == "paused":
                    span.status = "paused"
                return answer

        return timed

    async def _reporting(self, request: AgentRequest, handler: Handler) -> Any:
        """Report the recording when the top run leaves its outermost hook."""
        run = request.run
        recording = self._recording(run)
        recording.agent_hooks += 1
        ended = False
        try:
            result = await handler(request)
            ended = True
            return result
        except Exception:
            ended = True
            raise
        finally:
            recording.agent_hooks -= 1
            if not recording.agent_hooks:
                self.last = recording.data()
                # A cancelled run has no consumer left to send the event to.
                if ended:
                    await run.emit(self.last)

    def _recording(self, run: Run) -> _Recording:
        if self not in run.locals:
            home = owning_run(self, run)
            run.locals[self] = _Recording(run) if home is run else self._recording(home)
        recording: _Recording = run.locals[self]
        return recording

    @contextmanager
    def _span(self, run: Run, kind: str, name: str) -> Iterator[_Span]:
        spans = _OPEN.get({})
        parent = spans.get(self)
        if parent is not None:
            parent.suspend()
        span = _Span(self._recording(run), parent, kind, name)
        token = _OPEN.set(spans | {self: span})
        try:
            with self._closing(span):
                yield span
        finally:
            _OPEN.reset(token)
            if parent is not None:
                parent.resume()

    @contextmanager
    def _closing(self, span: _Span) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            span.status = status_of(error)
            raise
        finally:
            span.suspend()
            span.duration = perf_counter() - span.start
            key = span.kind, span.name
            with _lock:
                calls, own, total = self._sums.get(key, (0, 0.0, 0.0))
                self._sums[key] = calls + 1, own + span.own, total + span.duration


def _callee_of(request: AgentRequest | ModelRequest | ToolRequest) -> tuple[str, str]:
    if isinstance(request, ModelRequest):
        return "model", request.model.id
    if isinstance(request, ToolRequest):  # a model can invent any number of names
        return "tool", request.tool.name if request.tool else "(unknown)"
    return "run", request.run.agent.name if request.run.agent else ""
