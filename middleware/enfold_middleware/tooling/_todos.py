"""A plan that the model writes down and keeps up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict

from enfold import (
    AssistantMessage,
    Message,
    Middleware,
    ModelFlow,
    ModelRequest,
    Run,
    Tool,
    ToolCall,
    ToolMessage,
)

from .._instructions import with_instructions

_PROMPT = """\
For work of three or more steps, keep a plan with write_todos. Mark a step in_progress when you \
start it and completed as soon as it is done. Skip the plan for a simple request."""
_DESCRIPTION = "Replace the whole todo list. Give every item, and call this once per reply."


class Todo(TypedDict):
    content: str
    status: Literal["pending", "in_progress", "completed"]


class TodoState:
    todos: list[Todo] = []  # noqa: RUF012 - each run gets a copy


class TodoList(Middleware):
    """Gives the model the tool `write_todos`, whose list is kept in the state key "todos".

    Of several writes in one reply the first counts, and the others get an error result. If the
    latest write has been summarized or trimmed away, the list is added to the system prompt.
    """

    state_schema = TodoState

    def __init__(
        self, *, system_prompt: str = _PROMPT, tool_description: str = _DESCRIPTION
    ) -> None:
        self.system_prompt = system_prompt
        self.tools = [Tool(write_todos, description=tool_description, idempotent=True)]

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        request = with_instructions(request, self.system_prompt)
        todos = request.state["todos"]
        if todos and not any(call.args for call in _latest_writes(request.messages)):
            items = "".join(f"\n- [{todo['status']}] {todo['content']}" for todo in todos)
            request = with_instructions(request, f"Your todo list:{items}")
        yield request


async def write_todos(todos: list[Todo], run: Run) -> ToolMessage:
    writes = _latest_writes(run.state["messages"])
    if run.tool_call and run.tool_call.id in [call.id for call in writes[1:]]:
        return ToolMessage(
            "Not saved: only the first write_todos of a reply counts. Send one whole list.",
            is_error=True,
        )
    run.update(todos=todos)
    done = sum(todo["status"] == "completed" for todo in todos)
    return ToolMessage(f"Saved. {done} of {len(todos)} completed.")


def _latest_writes(messages: Sequence[Message]) -> list[ToolCall]:
    for message in reversed(messages):
        if isinstance(message, AssistantMessage) and (
            writes := [call for call in message.tool_calls if call.name == "write_todos"]
        ):
            return writes
    return []
