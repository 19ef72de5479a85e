"""The plans of an agent and of the specialists that may take over its runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from .._api.driver import Call
from .._api.requests import AgentRequest
from .._api.run import AgentSettings
from .._run.plan import Plan, Team
from .._run.tools import ToolsByName
from .._values.state import StateSchema
from ..errors import MiddlewareError


class _TeamState:
    specialist: str | None = None


def in_place_of(first: AgentSettings, specialist: Any) -> AgentSettings:
    """A copy of the specialist with what must stay the same for a whole run."""
    if specialist.output_type not in (None, first.output_type):
        raise MiddlewareError(
            f"The specialist {specialist.name!r} has another output_type than {first.name!r}, "
            "whose callers rely on one type. Set it on the first agent only, or use a subagent."
        )
    max_steps = min(first.max_steps, specialist.max_steps)
    copy: AgentSettings = specialist.replace(
        store=first.store, output_type=first.output_type, max_steps=max_steps
    )
    return copy


def as_team(
    first: Plan,
    specialists: Sequence[Plan],
    tools_with: Callable[[Plan, Mapping[int, Any]], ToolsByName],
) -> Plan:
    """Give the plans one state, one context and the same resources. Return the first."""
    assert first.agent is not None
    by_name = {"": first}
    for plan in specialists:
        assert plan.agent is not None
        if plan.agent.name in (*by_name, first.agent.name):
            raise MiddlewareError(
                f"Two agents that share a thread are named {plan.agent.name!r}. List each once, "
                "and give it a name of its own."
            )
        by_name[plan.agent.name] = plan
    plans, team = [*by_name.values()], Team({}, tools_with)
    state_schema = StateSchema([_TeamState, *_state_schemas(plans)])
    context_schemas = [*{schema: 0 for plan in plans for schema in plan.context_schemas}]
    lifespans = {id(hook.owner): hook for plan in plans for hook in plan.lifespans}
    for name, plan in by_name.items():
        team.plans[name] = replace(
            plan,
            team=team,
            state_schema=state_schema,
            context_schemas=context_schemas,
            lifespans=[*lifespans.values()],
            lifespan_owners=frozenset(lifespans),
            # Any of these runs may come to have agent hooks, so each goes the way that has them.
            wrap_agent=plan.wrap_agent or [_pass_on],
        )
    return team.plans[""]


def _state_schemas(plans: Sequence[Plan]) -> Iterator[type]:
    holders: list[Any] = [one for plan in plans for one in (plan.agent, *plan.middleware)]
    return (one.state_schema for one in holders if one.state_schema)


def _pass_on(request: AgentRequest, inner: Call) -> Any:
    return inner(request)
