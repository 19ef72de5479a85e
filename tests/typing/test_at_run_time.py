"""What is written for a type checker also works when the program runs."""

from dataclasses import dataclass
from typing import Optional, get_args, get_origin, get_type_hints

import pytest

import enfold
from enfold import (
    Agent,
    AgentRequest,
    AssistantMessage,
    ModelRequest,
    Run,
    RunResult,
    ToolCall,
    ToolRequest,
    tool,
)
from enfold._api.middleware import HOOKS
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


def test_the_context_type_may_be_left_out():
    assert Agent[str](ScriptedModel([])).name == Agent[str, Customer](ScriptedModel([])).name


@pytest.mark.parametrize("hook", [hook for hook in HOOKS if hook != "lifespan"])
def test_each_decorator_has_its_own_name_and_docstring_and_makes_its_hook(hook):
    decorator = getattr(enfold, hook)
    others = {getattr(enfold, other).__doc__ for other in set(HOOKS) - {hook, "lifespan"}}
    assert decorator.__name__ == hook
    assert decorator.__doc__ and decorator.__doc__ not in others
    assert [one.name for one in decorator(name="mine")(print).hooks()] == [hook]


@pytest.mark.parametrize("kind", [ModelRequest, ToolRequest, AgentRequest, RunResult])
def test_the_checkers_know_every_field_that_replace_can_change(kind):
    (changes,) = get_args(get_type_hints(kind.replace)["changes"])
    known = (get_origin(changes) or changes).__optional_keys__
    assert known == set(kind.__struct_fields__) - {"run"}


@pytest.mark.anyio
async def test_inner_hooks_get_a_model_where_an_outer_one_gave_a_name(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")

    @enfold.wrap_model_call
    async def swap(request):
        yield request.replace(model="openai:gpt-5.5")

    @enfold.wrap_model_call
    async def answer_with_the_id(request):
        yield AssistantMessage(request.model.id)

    agent = Agent(ScriptedModel([]), middleware=[swap, answer_with_the_id])
    assert (await agent.run("Hi")).output == "openai:gpt-5.5"
