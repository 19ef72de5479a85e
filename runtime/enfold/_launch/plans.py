"""A list of middleware, checked and built into chains, once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._api.driver import Call, compose
from .._api.hook_checks import as_middleware, check_hook, checked_hooks
from .._api.middleware import HOOKS, Hook, Middleware, locate
from .._api.output import ANSWER_TOOL
from .._api.tool import Tool, Toolset, as_tool
from .._loop.lifecycle import call_loop
from .._loop.model_call import BoundModel, around_attempts, dispatch, dispatch_unless
from .._loop.tool_call import execute
from .._run.tools_by_name import ToolsByName
from .._values.state import StateSchema
from ..errors import MiddlewareError

if TYPE_CHECKING:
    from ..agent import Agent

_ON_REPLIES = ("wrap_model_call", "wrap_model_attempt", "after_model", "after_agent")
_KEPT_PLANS = 32


class Plan:
    """`inherited` are those of `middleware` that came from the parent run, which has checked them.

    A wrapped function is no call that a model made, so the controls in `passing`, which nobody
    put around it, leave the call alone. They still cover the models and agents that it uses.
    """

    def __init__(
        self,
        middleware: Sequence[Middleware],
        inherited: Sequence[Middleware] = (),
        passing: Sequence[Middleware] = (),
        agent: Agent[Any] | None = None,
    ) -> None:
        listed = agent.tools if agent else ()
        toolsets = [item for item in listed if isinstance(item, Toolset)]
        self.middleware = _distinct((*middleware, *toolsets))
        self.toolsets = [one for one in self.middleware if isinstance(one, Toolset)]

        own_hooks = {id(one): checked_hooks(one) for one in self.middleware}
        owners = {key: _distinct(h.owner for h in found) for key, found in own_hooks.items()}
        self.inherited = _distinct(part for one in inherited for part in (one, *owners[id(one)]))
        self.inheritable = _having("inherit", self.middleware, owners)
        self.controls = tuple(one.name for one in _having("control", self.middleware, owners))
        idle = [one for one in passing if one.control] if agent is None else []
        in_order = [*middleware, *_others(toolsets, middleware)]
        hooks = self.hooks = _hooks_in_order(in_order, own_hooks, idle)
        self.before_agent = _labelled(hooks["before_agent"])
        self.before_model = _labelled(hooks["before_model"])
        self.after_model = _labelled(hooks["after_model"])
        self.after_agent = _labelled(hooks["after_agent"])
        self.transform_input = hooks["transform_input"]
        self.transform_stream = hooks["transform_stream"]
        self.call_agent = compose(hooks["wrap_agent"], call_loop) if hooks["wrap_agent"] else None
        self.attempt_model = around_attempts(hooks["wrap_model_attempt"])
        inner: Call = dispatch
        if agent and not isinstance(agent.model, BoundModel):
            inner = self.attempt_model
            if hooks["wrap_model_call"]:  # they may change the model
                inner = dispatch_unless(agent.model, inner)
        self.call_model = compose(hooks["wrap_model_call"], inner)
        self.call_tool = compose(hooks["wrap_tool_call"] + hooks["wrap_tool_attempt"], execute)

        models = [model for one in self.middleware for model in one.models]
        models += [agent.model] if agent else []
        self.lifespans = hooks["lifespan"] + [
            hook for model in models if isinstance(model, BoundModel) for hook in model.lifespans
        ]
        self.lifespan_owners = {id(hook.owner) for hook in self.lifespans}

        self.guarded = {name for name in HOOKS if any(hook.owner.guard for hook in hooks[name])}
        can_stream = {id(hook.owner) for hook in self.transform_stream}
        self.holds_stream = any(
            hook.owner.guard and id(hook.owner) not in can_stream
            for name in _ON_REPLIES
            for hook in hooks[name]
        )

        holders: list[Any] = [agent, *self.middleware] if agent else [*self.middleware]
        self.state_schema = StateSchema(one.state_schema for one in holders if one.state_schema)
        self.context_schemas = [*{one.context_schema: 0 for one in holders if one.context_schema}]

        self._reserved = ANSWER_TOOL if agent and agent.output_type is not None else None
        self._sources = [("the agent", as_tool(t)) for t in listed if not isinstance(t, Toolset)]
        self._sources += [(one.name, as_tool(t)) for one in self.middleware for t in one.tools]
        self.tools = self._by_name(self._sources, complete=not self.toolsets)
        if agent is not None:
            for one in self.middleware:
                one.check_agent(agent)

    def tools_with(self, resources: Mapping[int, Any]) -> ToolsByName:
        """All tools, now that the toolsets are open."""
        more = [(one.name, as_tool(t)) for one in self.toolsets for t in resources[id(one)]]
        return self._by_name(self._sources + more, complete=True)

    def _by_name(self, sources: Iterable[tuple[str, Tool]], *, complete: bool) -> ToolsByName:
        found: dict[str, tuple[str, Tool]] = {}
        for source, tool in sources:
            first_source, first = found.setdefault(tool.name, (source, tool))
            if first is not tool:
                raise MiddlewareError(
                    f"Two tools are named {tool.name!r}: one from {first_source} "
                    f"({locate(first.function)}) and one from {source} ({locate(tool.function)}). "
                    "Rename one, as with tool.replace(name=...)."
                )
            if tool.name == self._reserved:
                raise MiddlewareError(
                    f"With an output_type, the tool name {tool.name!r} is taken. Rename the one "
                    f"from {source} ({locate(tool.function)})."
                )
        tools = ToolsByName(tool for _, tool in found.values())
        if complete:
            with_children = _with_those_of_subagents(tools)
            for one in _others(self.middleware, self.inherited):
                if (seen := with_children if one.inherit else tools) is not None:
                    one.check_tools(seen)
        return tools

    def explain(self) -> str:
        order = [
            ("lifespan", "entered in this order"),
            ("transform_input", "once, before anything else"),
            ("wrap_agent", "outermost first"),
            ("before_agent", "once"),
            ("before_model", "each round"),
            ("wrap_model_call", "outermost first"),
            ("wrap_model_attempt", "inside those, and around side calls"),
            ("transform_stream", "when streamed"),
            ("after_model", "each round"),
            ("wrap_tool_call", "each call, outermost first"),
            ("wrap_tool_attempt", "inside those"),
            ("after_agent", "once"),
        ]
        lines = []
        for name, when in order:
            if self.hooks[name]:
                lines.append(f"{name} ({when})")
            for n, hook in enumerate(self.hooks[name], 1):
                guard = " [guard]" if hook.owner.guard else ""
                lines.append(f"  {n}. {hook.owner.name}{guard}  {locate(hook.function)}")
        if self.holds_stream:
            lines.append("A guard has no transform_stream, so a reply streams only once it passed.")
        return "\n".join(lines)


def _others(middleware: Iterable[Middleware], known: Sequence[Middleware]) -> list[Middleware]:
    return [one for one in middleware if not any(one is other for other in known)]


def _distinct(middleware: Iterable[Middleware]) -> tuple[Middleware, ...]:
    return tuple({id(one): one for one in middleware}.values())


def _having(
    flag: str, middleware: Iterable[Middleware], owners: Mapping[int, Sequence[Middleware]]
) -> tuple[Middleware, ...]:
    """Those with the flag set. Of a bundle that passes on others' hooks, the parts that have it."""
    found: list[Middleware] = []
    for one in middleware:
        if getattr(one, flag):
            found.append(one)
        elif flag not in vars(one):
            found += [owner for owner in owners[id(one)] if getattr(owner, flag)]
    return _distinct(found)


def _with_those_of_subagents(tools: Mapping[str, Tool]) -> Mapping[str, Tool] | None:
    """The tools at every depth; None if a subagent has a toolset, whose tools are not known."""
    found: dict[str, Tool] = {}
    for child in (child for tool in tools.values() for child in tool.subagents):
        plan = child._plans.plain
        if plan.toolsets or (below := _with_those_of_subagents(plan.tools)) is None:
            return None
        found |= below
    return {**found, **tools} if found else tools


def _hooks_in_order(
    middleware: Sequence[Middleware],
    own_hooks: Mapping[int, Sequence[Hook]],
    idle_on_tools: Sequence[Middleware],
) -> dict[str, list[Hook]]:
    watchers = [one for one in middleware if type(one).instrument is not Middleware.instrument]
    hooks: dict[str, list[Hook]] = {name: [] for name in HOOKS}
    for one in middleware:
        for hook in own_hooks[id(one)]:
            idle = idle_on_tools if hook.name.startswith("wrap_tool") else ()
            if any(one is other for other in idle):
                continue
            for watcher in _others(watchers, [one, *idle]):
                hook = watcher.instrument(hook)
                check_hook(hook)
            hooks[hook.name].append(hook)
    for name in ("after_model", "after_agent", "transform_stream"):
        hooks[name].reverse()
    return hooks


def _labelled(hooks: Iterable[Hook]) -> dict[str, Hook]:
    """By names that stay the same in another process, so that a paused hook is found again."""
    labelled: dict[str, Hook] = {}
    counts: dict[str, int] = {}
    for hook in hooks:
        count = counts[hook.owner.name] = counts.get(hook.owner.name, 0) + 1
        labelled[f"{hook.owner.name}#{count}"] = hook
    return labelled


class Plans:
    """The plans for a fixed list of middleware with others around it. Keeps the latest few."""

    def __init__(self, fixed: Sequence[Middleware], build: Callable[..., Plan]):
        self._fixed = fixed
        self._build = build
        self._kept: dict[tuple[int, ...], Plan] = {}
        self.plain = build(fixed)

    def get(
        self,
        scoped: Sequence[Middleware],
        per_call: Iterable[Middleware] = (),
        inherited: Sequence[Middleware] = (),
    ) -> Plan:
        if not scoped and not per_call and not inherited:
            return self.plain
        own = (*self._fixed, *as_middleware(per_call))
        # The plan keeps these alive, so their ids are not used again.
        key = (*map(id, scoped), 0, *map(id, inherited), 0, *map(id, own))
        plan = self._kept.get(key)
        if plan is None:
            if len(self._kept) >= _KEPT_PLANS:
                self._kept = {}
            outer = _distinct((*scoped, *inherited))
            middleware = (*outer, *_others(own, outer))
            passing = _others(inherited, (*scoped, *own))
            plan = self._kept[key] = self._build(middleware, inherited, passing)
        return plan
