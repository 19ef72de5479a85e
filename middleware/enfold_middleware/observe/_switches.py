"""Running any middleware for some runs only."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import takewhile
from typing import Any

from enfold import (
    AgentSettings,
    Hook,
    Middleware,
    MiddlewareError,
    ModelFlow,
    ModelRequest,
    Run,
    Tool,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    Toolset,
    middleware_scope,
)

from .._calling import maybe_await, replace_function
from .._lineage import owning_run
from .._tool_names import name_of
from ._base import checked_rate, is_sampled

logger = logging.getLogger("enfold.switches")


class When(Middleware):
    """Apply `middleware`, with its tools, only to the runs for which `predicate(run)` is true.

    The predicate may be async. It is asked once for a run, and subagents that inherit the
    middleware follow that answer. A resume asks again, but a control that was on stays on.
    """

    def __init__(
        self, predicate: Callable[[Run], bool | Awaitable[bool]], middleware: Middleware
    ) -> None:
        if not callable(predicate):
            raise MiddlewareError("The predicate comes first: When(lambda run: ..., middleware).")
        with middleware_scope(middleware):  # refuses a malformed one, as an agent would
            pass
        if isinstance(middleware, Toolset):
            raise MiddlewareError("A toolset cannot be switched. Use ToolPermission for its tools.")
        self._predicate = predicate
        self.middleware = middleware
        self.name = middleware.name
        parts = _parts(middleware)
        self.guard = any(one.guard for one in parts)
        self.control = any(one.control for one in parts)
        self.inherit = any(one.inherit for one in parts)
        self.tools = middleware.tools
        self.models = middleware.models
        self.state_schema = middleware.state_schema
        self.context_schema = middleware.context_schema
        self._tool_names = {name_of(tool) for tool in middleware.tools}

    def hooks(self) -> list[Hook]:
        hooks = [self._gated(hook, None) for hook in self.middleware.hooks()]
        if self._tool_names:
            hiding = _HideTools(self)
            hooks = hiding.hooks() + hooks
        return hooks

    def instrument(self, hook: Hook) -> Hook:
        changed = self.middleware.instrument(hook)
        return hook if changed is hook else self._gated(changed, hook)

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        self.middleware.check_tools(tools)

    def check_agent(self, agent: AgentSettings) -> None:
        self.middleware.check_agent(agent)

    def specialists(self, agent: AgentSettings) -> Sequence[AgentSettings]:
        return self.middleware.specialists(agent)

    def divided(self, parts: int) -> When:
        """For one of a batch's workers: a switched `RateLimit` is shared out like any other."""
        part = self.middleware.divided(parts)
        return self if part is self.middleware else When(self._predicate, part)

    async def _is_on(self, run: Run) -> bool:
        if self not in run.locals:
            run.locals[self] = not await self._is_duplicate(run) and await self._decide(run)
        on: bool = run.locals[self]
        return on

    async def _is_duplicate(self, run: Run) -> bool:
        """Whether the middleware is already on. A subagent may both inherit it and list it."""
        switches = [one for one in run.middleware if isinstance(one, When)]
        for earlier in takewhile(lambda one: one is not self, switches if self in switches else ()):
            if earlier.middleware is self.middleware and await earlier._is_on(run):
                return True
        return any(one is self.middleware for one in run.middleware)

    async def _decide(self, run: Run) -> bool:
        if (home := owning_run(self, run)) is not run:
            return await self._is_on(home)
        if not self.control or run.thread_id is None:
            return bool(await maybe_await(self._predicate(run)))
        same_name = [one for one in run.middleware if one.name == self.name]
        label = f"{self.name}#{len([*takewhile(lambda one: one is not self, same_name)])}"
        if label in _switched_on(run):
            return True
        if on := bool(await maybe_await(self._predicate(run))):
            run.keep(switched_on={run.id: [*_switched_on(run), label]})
        return on

    def _gated(self, on: Hook, off: Hook | None) -> Hook:
        """A hook that acts as `on`, or else as `off`, or else as if it were not there."""
        if on.name == "lifespan":
            return on

        if on.name.startswith("wrap_"):
            around, otherwise = on.as_handler(), off and off.as_handler()

            async def wrap(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
                chosen = around if await self._is_on(request.run) else otherwise
                return await (chosen(request, handler) if chosen else handler(request))

            return replace_function(on, wrap)

        async def node(given: Any, run: Run) -> Any:
            chosen = on if await self._is_on(run) else off
            return chosen and await maybe_await(chosen.function(given, run))

        async def stream(deltas: Any, run: Run) -> AsyncIterator[Any]:
            chosen = on if await self._is_on(run) else off
            async with aclosing(chosen.function(deltas, run) if chosen else deltas) as out:
                async for delta in out:
                    yield delta

        return replace_function(on, stream if on.name == "transform_stream" else node)


def _parts(middleware: Middleware) -> list[Middleware]:
    """The middleware, and any others whose hooks it passes on."""
    return [middleware, *(hook.owner for hook in middleware.hooks())]


def _switched_on(run: Run) -> list[str]:
    """The controls that were switched on for this run before it paused."""
    labels: list[str] = run.state.get("switched_on", {}).get(run.id, [])
    return labels


class _HideTools(Middleware):
    """While a switch is off, its middleware's tools are neither offered nor run."""

    def __init__(self, switch: When) -> None:
        self._switch = switch
        self.name = f"When({switch.name})"

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        hidden = await self._hidden(request.run)
        yield request.replace(tools=[tool for tool in request.tools if tool.name not in hidden])

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        if (name := request.tool_call.name) in await self._hidden(request.run):
            yield ToolMessage(f"{name} is not available, so it was not run.", is_error=True)
        else:
            yield request

    async def _hidden(self, run: Run) -> set[str]:
        return set() if await self._switch._is_on(run) else self._switch._tool_names


class Sampled(When):
    """Apply `middleware` to a share of the runs, from 0 to 1. A pause does not change the draw."""

    def __init__(self, rate: float, middleware: Middleware) -> None:
        super().__init__(partial(is_sampled, rate=checked_rate(rate)), middleware)
        if self.control:
            raise MiddlewareError(
                f"{middleware.name} is a control, and sampling would let the other runs past it. "
                "List it as it is, or use When to say which runs need it."
            )


def switched_by_env(
    middleware: Iterable[Middleware], *, variable: str = "ENFOLD_SWITCHES"
) -> list[Middleware]:
    """The list, as an environment variable such as `Tracing=off,Logging=0.1` changes it.

    Each name is set to `on`, `off` or a sampling rate. Controls always stay on.
    """
    rates = _read_rates(variable)
    given, kept = [*middleware], []
    for one in given:
        rate = rates.get(one.name, 1)
        if rate < 1 and any(part.control for part in _parts(one)):
            logger.warning("%s stays on: %s cannot switch a control.", one.name, variable)
            rate = 1
        if rate:
            kept.append(one if rate == 1 else Sampled(rate, one))
    names = [one.name for one in given]
    for name in sorted(rates.keys() - names):
        logger.warning("%s names %r, which is not among: %s.", variable, name, ", ".join(names))
    return kept


def _read_rates(variable: str) -> dict[str, float]:
    rates = {}
    for item in filter(str.strip, os.environ.get(variable, "").split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        try:
            rates[name] = checked_rate(float({"on": 1, "off": 0}.get(value.lower(), value)))
        except ValueError:
            raise ValueError(
                f"{variable} has {item.strip()!r}. Write NAME=on, NAME=off, or NAME=0.1 for a "
                "share of the runs, with commas between."
            ) from None
    return rates
