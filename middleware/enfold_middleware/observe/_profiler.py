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
from ._spans import Recording, Span

Handler = Callable[[Any], Awaitable[Any]]

_END = object()
_lock = threading.Lock()  # event loops in several threads may share a profiler


class Row(Struct, frozen=True):
    """Seconds, summed over `calls`. `kind` is "hook", "model", "tool", or "run" for the loop.

    `own` leaves out the layers inside, and `total` does not. `running` is the time in which its
    own code held the event loop, computing or blocking, so that no other run could go on.
    """

    kind: str
    name: str
    calls: int
    own: float
    total: float
    running: float

    @property
    def waiting(self) -> float:
        """The rest of `own`: in an `await`, or queueing for a loop that others held."""
        return max(0.0, self.own - self.running)


_OPEN: ContextVar[dict[Profiler, Span]] = ContextVar("enfold.profiler")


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
        self._sums: dict[tuple[str, str], tuple[int, float, float, float]] = {}

    def rows(self) -> list[Row]:
        """One for each hook, model, tool and agent, with the longest `running` first."""
        with _lock:
            rows = [Row(kind, name, *sums) for (kind, name), sums in self._sums.items()]
        return sorted(rows, key=lambda row: (-row.running, -row.own))

    def table(self) -> str:
        """`rows()` as text."""
        rows = self.rows()
        width = max((len(row.name) for row in rows), default=4)
        titles = "running ms", "waiting ms", "running/call", "waiting/call", "total ms"
        lines = [f"kind   {'name':{width}}   calls" + "".join(f"{one:>14}" for one in titles)]
        for row in rows:
            times = row.running, row.waiting, row.running / row.calls, row.waiting / row.calls
            cells = "".join(f" {seconds * 1e3:13.3f}" for seconds in (*times, row.total))
            lines.append(f"{row.kind:5}  {row.name:{width}}  {row.calls:6}{cells}")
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

        async def call(given: Any, run: Run) -> Any:
            return await maybe_await(hook.function(given, run))

        async def timed(given: Any, run: Run) -> Any:
            with self._span(run, "hook", hook.label) as span:
                return await span.run(call, given, run)

        return replace_function(hook, timed)

    def _timed_wrap(self, hook: Hook) -> Callable[..., Any]:
        around = hook.as_handler()

        async def timed(request: Any, handler: Handler) -> Any:
            handler = self._timing_the_callee(hook.owner, hook.name, handler)

            async def inner(passed: Any) -> Any:
                return await span.run_inner(handler, passed)

            with self._span(request.run, "hook", hook.label) as span:
                return await span.run(around, request, inner)

        async def reported(request: Any, handler: Handler) -> Any:
            return await self._reporting(request, lambda request: timed(request, handler))

        return reported if hook.name == "wrap_agent" else timed

    def _timed_stream(self, hook: Hook) -> Callable[..., Any]:
        async def timed(deltas: AsyncIterator[Any], run: Run) -> AsyncIterator[Any]:
            async def source() -> Any:
                while (delta := await span.run_inner(_next, deltas)) is not _END:
                    yield delta

            # A stream hook runs while the model is generating, so it does not suspend the model's
            # span.
            span = Span(self._recording(run), _OPEN.get({}).get(self), "hook", hook.label)
            with self._closing(span):
                async with aclosing(source()) as given, aclosing(hook.function(given, run)) as out:
                    while (delta := await span.run(_next, out)) is not _END:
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
                answer = await span.run(handler, request)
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

    def _recording(self, run: Run) -> Recording:
        if self not in run.locals:
            home = owning_run(self, run)
            run.locals[self] = Recording(run) if home is run else self._recording(home)
        recording: Recording = run.locals[self]
        return recording

    @contextmanager
    def _span(self, run: Run, kind: str, name: str) -> Iterator[Span]:
        spans = _OPEN.get({})
        parent = spans.get(self)
        if parent is not None:
            parent.suspend()
        span = Span(self._recording(run), parent, kind, name)
        token = _OPEN.set(spans | {self: span})
        try:
            with self._closing(span):
                yield span
        finally:
            _OPEN.reset(token)
            if parent is not None:
                parent.resume()

    @contextmanager
    def _closing(self, span: Span) -> Iterator[None]:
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
                calls, own, total, running = self._sums.get(key, (0, 0.0, 0.0, 0.0))
                self._sums[key] = (
                    calls + 1,
                    own + span.own,
                    total + span.duration,
                    running + span.running,
                )


async def _next(deltas: AsyncIterator[Any]) -> Any:
    return await anext(deltas, _END)


def _callee_of(request: AgentRequest | ModelRequest | ToolRequest) -> tuple[str, str]:
    if isinstance(request, ModelRequest):
        return "model", request.model.id
    if isinstance(request, ToolRequest):  # a model can invent any number of names
        return "tool", request.tool.name if request.tool else "(unknown)"
    return "run", request.run.agent.name if request.run.agent else ""
