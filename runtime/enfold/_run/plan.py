"""All that is settled before a run starts: its settings, its tools and its chains of hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .._api.driver import Around, Call, layers
from .._api.middleware import Hook, Middleware
from .._api.output import OutputSchema
from .._api.run import AgentSettings
from .._api.tool import Tool, Toolset
from .._values.state import StateSchema
from .tools import ToolsByName

SPECIALIST = (
    "specialist"  # the state key that names who has the thread, unless the first agent does
)


class Plan(Struct, frozen=True, kw_only=True, eq=False):
    """Built once for each combination of middleware, and shared by all runs that have it."""

    agent: AgentSettings | None  # None around a wrapped function, or a lone `model.ask`
    output: OutputSchema | None
    state_schema: StateSchema
    context_schemas: Sequence[type]

    middleware: Sequence[Middleware]
    inherited: Sequence[Middleware]  # those that came from the parent run
    inheritable: tuple[Middleware, ...]  # those that go on to child runs
    controls: tuple[str, ...]  # by name, which a resume in another process can compare

    tools: ToolsByName  # without those of the toolsets, which are known once they are open
    tool_sources: Sequence[tuple[str, Tool]]  # each tool, with the name of what brought it
    toolsets: Sequence[Toolset]
    lifespans: Sequence[Hook]
    lifespan_owners: frozenset[int]

    hooks: Mapping[str, Sequence[Hook]]  # by kind, in the order in which they run
    transform_input: Sequence[Hook]
    transform_stream: Sequence[Hook]
    # Node hooks go by labels that are the same in any process, so that a paused one is found again.
    before_agent: Mapping[str, Hook]
    before_model: Mapping[str, Hook]
    after_model: Mapping[str, Hook]
    after_agent: Mapping[str, Hook]
    wrap_agent: Sequence[Around]
    call_model: Call  # the `wrap_model_call` hooks, and all inside them
    attempt_model: Call  # the `wrap_model_attempt` hooks, and the model
    call_tool: Call  # both kinds of tool hook, and the function

    guarded: frozenset[str]  # the kinds of hook of which one belongs to a guard
    guards_replies: bool
    holds_stream: bool  # whether a guard of replies cannot work on a stream

    specialists: Sequence[AgentSettings]  # those that its own middleware name
    carried: Sequence[Middleware]  # of a specialist: those that stay from the agents above it
    team: Team | None = None  # if the run may change hands

    @property
    def everyone(self) -> Sequence[Plan]:
        """The plans that a run may come to have, with that of the first agent first."""
        return (self,) if self.team is None else (*self.team.plans.values(),)


class Team(Struct, frozen=True, eq=False):
    plans: dict[str, Plan]  # by the name of the specialist; the first agent's is under ""
    tools_with: Callable[[Plan, Mapping[int, Any]], ToolsByName]

    def plan_after(self, agents: Sequence[str]) -> Plan:
        """The plan of the last of the agents that have had a run.

        It lacks the `before_agent` hooks that have run, except those of guards that were away.
        It keeps the earlier agents' `wrap_agent` hooks, which are around the run until it ends.
        """
        plan = self.plans[agents[-1] if agents else ""]
        earlier = [self.plans[name] for name in agents[:-1] if name in self.plans]
        done = {
            id(hook.owner)
            for one in earlier
            for hook in one.before_agent.values()
            if one is earlier[-1] or not hook.owner.guard
        }
        left = {label: h for label, h in plan.before_agent.items() if id(h.owner) not in done}
        if done:
            plan = replace(plan, before_agent=left)
        if not any(one.hooks["wrap_agent"] for one in earlier):
            return plan
        around: list[Hook] = []
        for one in (*earlier, plan):
            entered = {id(hook.owner) for hook in around}
            around += [hook for hook in one.hooks["wrap_agent"] if id(hook.owner) not in entered]
        return replace(plan, hooks={**plan.hooks, "wrap_agent": around}, wrap_agent=layers(around))
