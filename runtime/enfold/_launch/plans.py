"""Checking a list of middleware and building its plan, once."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

from .._api.driver import Call, compose, layers
from .._api.hook_checks import check_hook, checked_hooks
from .._api.middleware import HOOKS, Hook, Middleware
from .._api.model import BoundModel, dispatch
from .._api.output import ANSWER_TOOL, OutputSchema
from .._api.run import AgentSettings
from .._api.tool import ChangingTools, Tool, Toolset
from .._loop.model_call import around_attempts, dispatch_unless
from .._loop.tool_call import execute
from .._run.plan import Plan
from .._run.tools import ToolsByName, as_tool
from .._support.introspection import locate
from .._values.state import StateSchema
from ..errors import MiddlewareError
from .teams import as_team, in_place_of

logger = logging.getLogger("enfold.tools")

_ON_REPLIES = ("wrap_model_call", "wrap_model_attempt", "after_model", "after_agent")
_KEPT_PLANS = 32


class Plans:
    """The plans for a fixed list of middleware with others around it. Keeps the latest few."""

    def __init__(self, fixed: Sequence[Middleware], agent: AgentSettings | None) -> None:
        self._fixed, self._agent = fixed, agent
        output_type = agent and agent.output_type
        self._output = None if output_type is None else OutputSchema(output_type)
        self._kept: dict[tuple[int, ...], Plan] = {}
        self.plain = self._with_specialists(self._build(agent, fixed, (), ()), (), ())

    def get(
        self,
        scoped: Sequence[Middleware],
        per_call: Sequence[Middleware] = (),
        inherited: Sequence[Middleware] = (),
    ) -> Plan:
        if not scoped and not per_call and not inherited:
            return self.plain
        # The plan keeps these alive, so their ids are not used again.
        key = (*map(id, scoped), 0, *map(id, inherited), 0, *map(id, per_call))
        plan = self._kept.get(key)
        if plan is None:
            if len(self._kept) >= _KEPT_PLANS:
                self._kept = {}
            outer, own = _distinct((*scoped, *inherited)), (*self._fixed, *per_call)
            # A wrapped function is no call that a model made, so the controls that it has only
            # inherited leave its call alone. They still cover the models and agents that it uses.
            passing = [] if self._agent else _others(inherited, (*scoped, *own))
            idle = [one for one in passing if one.control]
            plan = self._build(self._agent, (*outer, *_others(own, outer)), inherited, idle)
            plan = self._kept[key] = self._with_specialists(plan, (*outer, *per_call), inherited)
        return plan

    def _with_specialists(
        self, first: Plan, of_run: Sequence[Middleware], inherited: Sequence[Middleware]
    ) -> Plan:
        if first.agent is None or not first.specialists:
            return first
        staying = [one for one in of_run if not one.specialists(first.agent)]
        return as_team(first, [*self._specialists(first, staying, inherited)], tools_with)

    def _specialists(
        self, above: Plan, staying: Sequence[Middleware], inherited: Sequence[Middleware]
    ) -> Iterator[Plan]:
        """Controls, observers and what was given for the run stay, outside a specialist's own."""
        assert above.agent is not None
        carried: list[Middleware] = []
        for one in above.middleware:
            owners = {id(one): _distinct(hook.owner for hook in one.hooks())}
            parts = (*_having("inherit", [one], owners), *_having("control", [one], owners))
            carried += parts if _others([one], staying) else [one]
        outer = _distinct(carried)
        for specialist in above.specialists:
            agent = in_place_of(above.agent, specialist)
            listed = (*outer, *_others(agent.middleware, outer))
            yield (plan := self._build(agent, listed, inherited, (), outer))
            yield from self._specialists(plan, staying, inherited)

    def _build(
        self,
        agent: AgentSettings | None,
        listed: Sequence[Middleware],
        inherited: Sequence[Middleware],
        idle_on_tools: Sequence[Middleware],
        carried: Sequence[Middleware] = (),
    ) -> Plan:
        tools = agent.tools if agent else ()
        toolsets = _others([item for item in tools if isinstance(item, Toolset)], listed)
        middleware = _distinct((*listed, *toolsets))
        own_hooks = {id(one): checked_hooks(one) for one in middleware}
        owners = {key: _distinct(h.owner for h in found) for key, found in own_hooks.items()}
        hooks = _hooks_in_order([*listed, *toolsets], own_hooks, idle_on_tools)

        sources = [("the agent", item) for item in tools if isinstance(item, Tool)]
        sources += [(one.name, as_tool(item)) for one in middleware for item in one.tools]
        holders: list[Any] = [agent, *middleware] if agent else [*middleware]
        lifespans = hooks["lifespan"] + _lifespans_of_models(middleware, agent)
        attempt_model = around_attempts(hooks["wrap_model_attempt"])
        reply_guards = [h.owner for kind in _ON_REPLIES for h in hooks[kind] if h.owner.guard]
        can_stream = [hook.owner for hook in hooks["transform_stream"]]

        plan = Plan(
            agent=agent,
            output=self._output,
            state_schema=StateSchema(one.state_schema for one in holders if one.state_schema),
            context_schemas=[*{one.context_schema: 0 for one in holders if one.context_schema}],
            middleware=middleware,
            inherited=_distinct(part for one in inherited for part in (one, *owners[id(one)])),
            inheritable=_having("inherit", middleware, owners),
            controls=tuple(one.name for one in _having("control", middleware, owners)),
            tools=_by_name(sources, self._output),
            tool_sources=sources,
            toolsets=[one for one in middleware if isinstance(one, Toolset)],
            lifespans=lifespans,
            lifespan_owners=frozenset(id(hook.owner) for hook in lifespans),
            hooks=hooks,
            transform_input=hooks["transform_input"],
            transform_stream=hooks["transform_stream"],
            before_agent=_labelled(hooks["before_agent"]),
            before_model=_labelled(hooks["before_model"]),
            after_model=_labelled(hooks["after_model"]),
            after_agent=_labelled(hooks["after_agent"]),
            wrap_agent=layers(hooks["wrap_agent"]),
            call_model=_around_calls(hooks["wrap_model_call"], attempt_model, agent),
            attempt_model=attempt_model,
            call_tool=compose(hooks["wrap_tool_call"] + hooks["wrap_tool_attempt"], execute),
            guarded=frozenset(kind for kind in HOOKS if any(h.owner.guard for h in hooks[kind])),
            guards_replies=bool(reply_guards),
            holds_stream=bool(_others(reply_guards, can_stream)),
            specialists=[
                s for one in _others(middleware, carried) if agent for s in one.specialists(agent)
            ],
            carried=carried,
        )
        if not plan.toolsets:
            _check_tools(plan, plan.tools)
        if agent is not None:
            for one in middleware:
                one.check_agent(agent)
        return plan


def tools_with(plan: Plan, resources: Mapping[int, Any]) -> ToolsByName:
    """All tools, now that the toolsets are open."""
    lists = [resources[id(one)] for one in plan.toolsets]
    if not any(isinstance(one, ChangingTools) for one in lists):
        return _with_lists(plan, lists)
    try:
        tools = _with_lists(plan, lists)
    except MiddlewareError as error:
        # A server has renamed a tool that needs approval, say, or added one whose name is taken.
        # That must neither get around the middleware nor fail every run.
        first = [one.first if isinstance(one, ChangingTools) else one for one in lists]
        tools = _with_lists(plan, first)
        logger.warning("Changed tools do not fit the agent, which keeps its first ones. %s", error)
    tools.latest = partial(tools_with, plan, resources)
    return tools


def _with_lists(plan: Plan, lists: Sequence[Any]) -> ToolsByName:
    pairs = zip(plan.toolsets, lists, strict=True)
    more = [(one.name, as_tool(item)) for one, items in pairs for item in items]
    tools = _by_name([*plan.tool_sources, *more], plan.output)
    _check_tools(plan, tools)
    return tools


def _by_name(sources: Iterable[tuple[str, Tool]], output: OutputSchema | None) -> ToolsByName:
    found: dict[str, tuple[str, Tool]] = {}
    for source, tool in sources:
        first_source, first = found.setdefault(tool.name, (source, tool))
        if first is not tool:
            raise MiddlewareError(
                f"Two tools are named {tool.name!r}: one from {first_source} "
                f"({locate(first.function)}) and one from {source} ({locate(tool.function)}). "
                "Rename one, as with tool.replace(name=...)."
            )
        if output is not None and tool.name == ANSWER_TOOL:
            raise MiddlewareError(
                f"With an output_type, the tool name {tool.name!r} is taken. Rename the one "
                f"from {source} ({locate(tool.function)})."
            )
    return ToolsByName(tool for _, tool in found.values())


def _check_tools(plan: Plan, tools: ToolsByName) -> None:
    """Inherited and carried middleware have seen these tools already, with their own agent's."""
    with_children = _with_those_of_subagents(tools, plan.specialists)
    for one in _others(plan.middleware, (*plan.inherited, *plan.carried)):
        reaches_them = one.inherit or (plan.specialists and one.control)
        if (seen := with_children if reaches_them else tools) is not None:
            one.check_tools(seen)


def _around_calls(hooks: Sequence[Hook], attempt: Call, agent: AgentSettings | None) -> Call:
    if agent is None or isinstance(agent.model, BoundModel):
        return compose(hooks, dispatch)
    return compose(hooks, dispatch_unless(agent.model, attempt)) if hooks else attempt


def _lifespans_of_models(
    middleware: Sequence[Middleware], agent: AgentSettings | None
) -> list[Hook]:
    models = [model for one in middleware for model in one.models]
    models += [agent.model] if agent else []
    return [hook for model in models if isinstance(model, BoundModel) for hook in model.lifespans]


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


def _with_those_of_subagents(
    tools: Mapping[str, Tool], specialists: Sequence[AgentSettings]
) -> Mapping[str, Tool] | None:
    """The tools at every depth; None if a subagent has a toolset, whose tools are not known."""
    found: dict[str, Tool] = {}
    for child in (*specialists, *(child for tool in tools.values() for child in tool.subagents)):
        own = [*child.tools, *(tool for one in child.middleware for tool in one.tools)]
        if any(isinstance(item, Toolset) for item in (*own, *child.middleware)):
            return None
        further = cast(Any, child).runner.plans.plain.specialists
        if (below := _with_those_of_subagents(ToolsByName(map(as_tool, own)), further)) is None:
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
    labelled: dict[str, Hook] = {}
    counts: dict[str, int] = {}
    for hook in hooks:
        count = counts[hook.owner.name] = counts.get(hook.owner.name, 0) + 1
        labelled[f"{hook.owner.name}#{count}"] = hook
    return labelled
