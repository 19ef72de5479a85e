"""One `task` tool in front of several agents."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Required, TypedDict

from enfold import (
    Agent,
    Middleware,
    Model,
    ModelFlow,
    ModelRequest,
    Run,
    Tool,
    ToolMessage,
    Toolset,
)

from .._instructions import with_instructions
from ..approval import HumanInTheLoop

_DESCRIPTION = """\
Hand a self-contained task to another agent, and get its answer. The agent sees nothing of this \
conversation, and the user sees nothing of its work. Several calls in one reply run side by side.

The agents:
{available_agents}"""


class SubAgent(TypedDict, total=False):
    """A name and a description, with either a ready `agent` or the settings to build one."""

    name: Required[str]
    description: Required[str]
    agent: Agent[Any]
    model: Model | str
    tools: Iterable[Tool | Toolset | Callable[..., Any]]
    system_prompt: str
    middleware: Iterable[Middleware]
    interrupt_on: dict[str, Any]
    output_type: Any
    max_steps: int
    inherit: bool


class SubAgents(Middleware):
    """Give the model a `task` tool, which runs one of `subagents` as a child of the run.

    The run's controls and observers cover each child, unless it has `"inherit": False`.
    `task_description` replaces the tool's description; "{available_agents}" in it becomes the
    list. `system_prompt` is added to the agent's. `max_depth` is as for `Agent.as_tool`.
    """

    def __init__(
        self,
        subagents: Iterable[SubAgent],
        *,
        system_prompt: str | None = None,
        task_description: str = _DESCRIPTION,
        max_depth: int = 3,
    ) -> None:
        self.system_prompt = system_prompt
        self._children: dict[str, Tool] = {}
        for spec in subagents:
            agent = _build(spec)
            if spec["name"] in self._children:
                raise ValueError(f"Two subagents are named {spec['name']!r}. Rename one.")
            self._children[spec["name"]] = agent.as_tool(
                name="task",
                description=spec["description"],
                max_depth=max_depth,
                inherit=spec.get("inherit", True),
            )
        if not self._children:
            raise ValueError("SubAgents needs at least one subagent.")
        listed = "\n".join(f"- {name}: {one.description}" for name, one in self._children.items())
        description = task_description.replace("{available_agents}", listed)
        agents = [agent for child in self._children.values() for agent in child.subagents]
        task = Tool(
            self._task, name="task", description=description, subagents=agents, delegates=True
        )
        task.parameters["properties"]["subagent_type"]["enum"] = [*self._children]
        self.tools = [task]

    def uses(self, hook: str) -> bool:
        return bool(self.system_prompt)

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        yield with_instructions(request, self.system_prompt)

    async def _task(self, description: str, subagent_type: str, run: Run) -> Any:
        """Run a child.

        Args:
            description: What to do and what to report, with every detail needed.
            subagent_type: The name of the agent.
        """
        if (child := self._children.get(subagent_type)) is None:
            return ToolMessage(
                f"There is no agent {subagent_type!r}. Choose from: {', '.join(self._children)}.",
                is_error=True,
            )
        return await child(description, run)


def _build(spec: SubAgent) -> Agent[Any]:
    if not isinstance(spec, dict) or not (spec.get("name") and spec.get("description")):
        raise TypeError(
            'A subagent is a dict with a "name", a "description" that tells the model when to '
            'use it, and an "agent" or a "model".'
        )
    name = spec["name"]
    if unknown := spec.keys() - SubAgent.__annotations__.keys():
        raise TypeError(
            f"The subagent {name!r} has unknown keys: {', '.join(sorted(unknown))}. "
            f"The keys are: {', '.join(SubAgent.__annotations__)}."
        )
    settings: dict[str, Any] = {
        k: v for k, v in spec.items() if k not in ("description", "inherit")
    }
    ready, interrupt_on = settings.pop("agent", None), settings.pop("interrupt_on", None)
    if isinstance(ready, Agent):
        agent = ready.replace(**settings)
    elif ready is None and "model" in settings:
        agent = Agent(**settings)
    else:
        raise TypeError(f'The subagent {name!r} needs an Agent under "agent", or a "model".')
    return agent.with_middleware(HumanInTheLoop(interrupt_on)) if interrupt_on else agent
