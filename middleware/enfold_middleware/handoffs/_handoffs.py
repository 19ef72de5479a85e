"""Tools that hand the conversation to another agent.

The runtime does the changing of hands. A middleware only names the `specialists`, and jumps to one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

from enfold import (
    Agent,
    AgentSettings,
    AssistantMessage,
    Message,
    Middleware,
    MiddlewareError,
    ModelFlow,
    ModelRequest,
    Run,
    Tool,
    ToolMessage,
)

from .._instructions import with_instructions
from .._options import check_count

_BACK = "It had the conversation first. Use this if no other agent fits the request."
_NONE = ("", 0, 0, "")


class HandoffState(TypedDict, total=False):
    last_handoff: tuple[str, int, int, str]  # its run, round and number in the run, and from whom


class Handoffs(Middleware):
    """Offer `transfer_to_NAME` for each of `agents`, which then takes over the thread.

    Each specialist can hand on to the others, and back. The first agent's controls cover them all.

    Args:
        agents: The specialists, or a dict that tells the model what each of them is for.
        max_handoffs: How often one run may change hands. After that, the model is told to answer.
    """

    state_schema = HandoffState

    def __init__(
        self, agents: Iterable[Agent[Any]] | Mapping[Agent[Any], str], *, max_handoffs: int = 5
    ) -> None:
        check_count("max_handoffs", max_handoffs, 1)
        listed = [*agents] if isinstance(agents, Iterable) else []
        if not listed or not all(isinstance(one, Agent) for one in listed):
            raise TypeError("Handoffs takes a list of agents, as in Handoffs([billing, tech]).")
        if any(one.name == "agent" for one in listed):
            raise ValueError('A specialist needs a name, as in Agent(..., name="billing").')
        self._agents = {one: agents[one] if isinstance(agents, Mapping) else "" for one in listed}
        self._max_handoffs = max_handoffs
        self._transfers = [self._tool(one.name, why) for one, why in self._agents.items()]
        self.tools = self._transfers

    def specialists(self, agent: AgentSettings) -> list[Agent[Any]]:
        """Copies of the agents, each with tools that lead to the others and back to `agent`."""
        names = [*(one.name for one in self._agents), agent.name]
        tools = dict(zip(names, [*self._transfers, self._tool(agent.name, _BACK)], strict=True))
        copies = []
        for specialist in self._agents:
            if names.count(specialist.name) > 1:
                raise MiddlewareError(f"Two agents are named {specialist.name!r}. Rename one.")
            others = [tool for name, tool in tools.items() if name != specialist.name]
            copies.append(specialist.with_middleware(_Transfers(others)))
        return copies

    def divided(self, parts: int) -> Handoffs:
        """A batch shares out the limits of the specialists too."""
        whole = {id(one): one for agent in self._agents for one in agent.middleware}
        shares = {key: one.divided(parts) for key, one in whole.items()}
        if all(shares[key] is one for key, one in whole.items()):
            return self
        agents = {
            agent.replace(middleware=[shares[id(one)] for one in agent.middleware]): purpose
            for agent, purpose in self._agents.items()
        }
        return Handoffs(agents, max_handoffs=self._max_handoffs)

    def _tool(self, name: str, purpose: str) -> Tool:
        return Tool(
            partial(_transfer, name, self._max_handoffs),
            name=f"transfer_to_{re.sub(r'[^A-Za-z0-9_-]', '_', name)}",
            description=f"Hand the conversation to the agent {name}. {purpose}".strip(),
            idempotent=True,
            run_alone=True,  # so that the second of two in one reply sees the first
        )


class _Transfers(Middleware):
    """What a specialist gets: its ways on, and a request that reads as if it came to it first."""

    def __init__(self, tools: list[Tool]) -> None:
        self.tools = tools

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        run_id, _, _, sender = request.state.get("last_handoff", _NONE)
        if run_id == request.run.id:  # Else it might hand the request straight back.
            request = with_instructions(request, f"The agent {sender} has passed this to you.")
        yield request.replace(messages=_without_transfers(request.messages))


def _without_transfers(messages: Sequence[Message]) -> list[Message]:
    """A model that sees one takes it for its own call, and tells the user that help is coming."""
    kept: list[Message] = []
    for message in messages:
        call = kept[-1] if kept and message.metadata.get("handoff") else None
        if isinstance(call, AssistantMessage) and len(call.tool_calls) == 1:
            kept.pop()
        else:
            kept.append(message)
    return kept


async def _transfer(name: str, max_handoffs: int, run: Run) -> ToolMessage:
    run.cacheable = False
    run_id, step, count, _ = run.state.get("last_handoff", _NONE)
    if run_id != run.id:
        step, count = 0, 0
    if step == run.step:
        return ToolMessage("Not transferred: only the first transfer counts.", is_error=True)
    if count >= max_handoffs:
        return ToolMessage(
            "Not transferred: this request has changed hands too often. Answer it yourself.",
            is_error=True,
        )
    assert run.agent is not None
    run.update(jump_to=f"agent:{name}", last_handoff=(run.id, run.step, count + 1, run.agent.name))
    return ToolMessage(f"Transferred to {name}.", metadata={"handoff": name})
