"""Allowing and denying tools by who is asking."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping

from enfold import (
    Hook,
    Middleware,
    MiddlewareError,
    ModelFlow,
    ModelRequest,
    Run,
    Tool,
    ToolFlow,
    ToolHandler,
    ToolMessage,
    ToolRequest,
)

from .._calling import maybe_await
from .._changed_calls import on_change
from .._lineage import owning_run
from .._tool_names import Named, names_of, refuse_unknown

Names = Iterable[Named] | Callable[[Run], Iterable[Named] | Awaitable[Iterable[Named]]]


class ToolPermission(Middleware):
    """Hide the tools that a run may not use, and refuse them if they are called anyway.

    `allow` and `deny` are lists of tools, or functions from the run (see `run.context`) to such a
    list. `check(request)` judges a single call, with its arguments. A call must pass all three.
    """

    approves = True

    def __init__(
        self,
        allow: Names | None = None,
        *,
        deny: Names = (),
        check: Callable[[ToolRequest], bool | Awaitable[bool]] | None = None,
        check_names: bool = True,
    ) -> None:
        if allow is None and not deny and check is None:
            raise ValueError("ToolPermission would permit everything. Give allow, deny or check.")
        if not (check is None or callable(check)):
            raise TypeError(f"check is {check!r}. Give a function of the request.")
        self._allow = _fixed("*" if allow is None else allow)
        self._deny = _fixed(deny)
        self._check = check
        self._check_names = check_names

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        for names in (self._allow, self._deny):
            if self._check_names and isinstance(names, frozenset):
                refuse_unknown(self.name, names, tools)
            if any(tool.function is names for tool in tools.values()):
                raise MiddlewareError(
                    f"{self.name} was given a tool's own function, which it would call to get a "
                    "list of tools. Put the tool in a list."
                )

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        permits = await self._permits(request.run)
        yield request.replace(tools=[tool for tool in request.tools if permits(tool.name)])

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        yield await self._refusal(request) or request

    def instrument(self, hook: Hook) -> Hook:
        """Judge a call again whenever another hook changes it, as a reviewer's edit does."""
        if not hook.name.startswith("wrap_tool") or hook.owner.guard:
            return hook

        async def judge(request: ToolRequest, handler: ToolHandler) -> ToolMessage:
            return await self._refusal(request) or await handler(request)

        return on_change(hook, judge)

    async def _permits(self, run: Run) -> Callable[[str], bool]:
        run = owning_run(self, run)  # a child may do no more than the run that it works for
        allow, deny = [
            names if isinstance(names, frozenset) else names_of(await maybe_await(names(run)))
            for names in (self._allow, self._deny)
        ]
        return lambda name: (name in allow or "*" in allow) and not (name in deny or "*" in deny)

    async def _refusal(self, request: ToolRequest) -> ToolMessage | None:
        name, permits = request.tool_call.name, await self._permits(request.run)
        if permits(name) and (self._check is None or await maybe_await(self._check(request))):
            return None
        return ToolMessage(
            f"This call is not permitted, so {name} was not run. Do not repeat it.", is_error=True
        )


def _fixed(
    names: Names,
) -> frozenset[str] | Callable[[Run], Iterable[Named] | Awaitable[Iterable[Named]]]:
    if callable(names) and not isinstance(names, Tool):
        return names
    return frozenset(names_of(names))
