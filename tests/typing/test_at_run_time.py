"""What is written for a type checker also works when the program runs."""

from dataclasses import dataclass
from typing import Optional

import pytest

from enfold import Agent, AssistantMessage, Run, ToolCall, tool
from enfold.testing import ScriptedModel


@dataclass
class Customer:
    name: str


@pytest.mark.anyio
@pytest.mark.parametrize(
    "hint",
    [
        Run[Customer],
        Run[Customer] | None,
        Optional[Run[Customer]],  # noqa: UP045
        Run["NotImported"],
        "Run[Customer]",
        "None | Run[Customer]",
        "Run[dict[str, Customer]]",
        "Run[NotImported] | None",
    ],
    ids=str,
)
async def test_a_run_with_a_context_type_is_the_run_argument(hint):
    async def greet(greeting: str, current: hint):
        return f"{greeting}, {current.context.name}"

    assert list(tool(greet).parameters["properties"]) == ["greeting"]
    call = ToolCall(id="1", name="greet", args={"greeting": "Hello"})
    model = ScriptedModel([AssistantMessage(tool_calls=[call]), "Done."])
    result = await Agent(model, tools=[greet]).run("Hi", context=Customer("Ada"))
    assert result.messages[2].text == "Hello, Ada"
