"""Tools that a front end declares, and runs itself."""

from __future__ import annotations

from typing import Any, TypedDict

from msgspec import Struct, to_builtins

from .._api.middleware import Middleware, ModelFlow, ToolFlow, Update
from .._api.requests import ModelRequest, ToolRequest
from .._api.run import Run, current_run
from .._api.tool import Tool
from .._values.state import State
from ..agent import Agent
from ..events import Interrupt
from ..messages import ToolMessage
from ._errors import Refusal

MAX_TOOLS = 128


class Declaration(Struct):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None


class ClientResult(Struct):
    """What the front end's tool gave, or why it failed."""

    content: str
    is_error: bool = False


class _Declared(TypedDict, total=False):
    client_tools: dict[str, Any]  # the `tools` that a message came with, and the id of its `run`


class ClientTools(Middleware):
    """Lets a front end offer tools of its own, for the run of the message that declares them.

    A call to one pauses the run, until the front end sends the result.
    """

    state_schema = _Declared
    inherit = True  # for specialists; a subagent's own state declares no tools

    def before_agent(self, state: State, run: Run) -> Update:
        declared = state.get("client_tools")
        if not declared:
            return None
        # A later run may start from a timer or another route, where no page would answer.
        is_stale = declared.get("run", run.id) != run.id
        return {"client_tools": {} if is_stale else declared | {"run": run.id}}

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        taken = {tool.name for tool in request.tools}
        extra = [_stand_in(one) for name, one in _usable(request.run).items() if name not in taken]
        yield request.replace(tools=[*request.tools, *extra]) if extra else request

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        # After a pause, the tools that the model was offered are gone.
        if request.tool is None and (one := _usable(request.run).get(request.tool_call.name)):
            request = request.replace(tool=_stand_in(one))
        yield request


def _usable(run: Run) -> dict[str, Declaration]:
    tools = run.state.get("client_tools", {}).get("tools", ())
    return {one["name"]: Declaration(**one) for one in tools if one["name"] not in run.tools}


def _stand_in(declared: Declaration) -> Tool:
    tool = Tool(_ask_client, name=declared.name, description=declared.description, parameters={})
    # It is set afterwards, so that the server never runs the patterns of a client's schema.
    tool.parameters = declared.parameters or {"type": "object", "properties": {}}
    return tool


async def _ask_client(**args: Any) -> ToolMessage:
    run = current_run()
    assert run is not None and run.tool_call is not None
    call = run.tool_call
    question = {"type": "client_tool", "tool": call.name, "args": args, "tool_call_id": call.id}
    result = run.interrupt(question, answer_type=ClientResult)
    return ToolMessage(result.content, is_error=result.is_error)


def is_for_client(question: Interrupt) -> bool:
    return isinstance(question.payload, dict) and question.payload.get("type") == "client_tool"


def declared_state(agent: Agent[Any], tools: list[Declaration]) -> dict[str, Any] | None:
    """The state with which a message brings its tools. Refuse those that it may not bring."""
    if not any(isinstance(one, ClientTools) for one in agent.middleware):
        if tools:
            raise Refusal(
                422,
                "A client may not declare tools. Leave them out, or have the server allow them: "
                "`enfold serve --client-tools`, or ClientTools() among the agent's middleware.",
            )
        return None
    if len(tools) > MAX_TOOLS:
        raise Refusal(422, f"Declare at most {MAX_TOOLS} tools.")
    taken = {*agent.runner.plans.plain.tools}
    for one in tools:
        if not (0 < len(one.name) <= 64 and one.name.isascii() and _is_word(one.name)):
            raise Refusal(422, "A tool's name has 1 to 64 ASCII letters, digits, _ or -.")
        if one.name in taken:
            raise Refusal(422, f"There is a tool called {one.name} already. Rename yours.")
        taken.add(one.name)
    return {"client_tools": {"tools": to_builtins(tools)} if tools else {}}


def _is_word(name: str) -> bool:
    return all(letter.isalnum() or letter in "_-" for letter in name)
