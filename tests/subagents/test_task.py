"""The `task` tool of `SubAgents`."""

import pytest

from enfold import Agent, wrap_model_call
from enfold.testing import ScriptedModel
from enfold_middleware import Approve, SubAgents
from support.agents import call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


def task(kind, id="1"):
    return call("task", id, description="do it", subagent_type=kind)


def spec(name="a", **more):
    return {"name": name, "description": f"Does {name}.", **more}


async def test_the_model_is_told_of_each_agent_and_reaches_it():
    built = ScriptedModel(["from b"])
    team = SubAgents(
        [spec("a", agent=scripted("from a")), spec("b", model=built, system_prompt="Be b.")],
        system_prompt="Delegate.",
    )
    calls = [task("a"), task("b", "2"), task("c", "3")]
    parent = scripted(calls, "done", middleware=[team], system_prompt="Lead.")
    a, b, unknown = results((await parent.run("go")).messages)
    assert texts([a, b]) == ["from a", "from b"]
    assert (unknown.is_error, "Choose from: a, b" in unknown.text) == (True, True)
    assert (built.requests[0].system_prompt, built.requests[0].run.agent.name) == ("Be b.", "b")
    request = parent.model.requests[0]
    assert request.system_prompt == "Lead.\n\nDelegate."
    assert "- a: Does a.\n- b: Does b." in request.tools[0].description
    assert request.tools[0].parameters["properties"]["subagent_type"]["enum"] == ["a", "b"]


async def test_interrupt_on_pauses_the_parent():
    model = ScriptedModel([call("echo", text="hi"), "echoed"])
    team = SubAgents([spec(model=model, tools=[echo], interrupt_on={"echo": True})])
    parent = scripted(task("a"), "done", middleware=[team])
    (question,) = (await parent.run("go", thread_id="t")).interrupts
    assert question.payload["tool"] == "echo"
    result = await parent.resume("t", {question.id: Approve()})
    assert texts(results(result.messages)) == ["echoed"]


@pytest.mark.parametrize(
    ("specs", "problem"),
    [
        ([], "at least one"),
        ([spec(agent=scripted()), spec(agent=scripted())], "Two subagents"),
        ([spec()], "needs an Agent"),
        ([spec(agent=scripted(), prompt="x")], "unknown keys: prompt"),
        ([{"name": "a", "agent": scripted()}], "description"),
        ([scripted()], "is a dict"),
    ],
)
def test_bad_specs_are_refused(specs, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        SubAgents(specs)


@pytest.mark.real_model
@pytest.mark.timeout(900)
async def test_the_embedded_model_delegates():
    asked = []

    async def get_weather(city: str) -> str:
        """Today's weather in a city."""
        asked.append(city)
        return "17 degrees and foggy"

    @wrap_model_call
    async def greedy(request):
        yield request.replace(settings={"temperature": 0})

    weather = {"name": "weather", "description": "Knows today's weather in any city."}
    team = SubAgents([weather | {"model": "local", "tools": [get_weather], "middleware": [greedy]}])
    result = await Agent("local", middleware=[team, greedy]).run(
        "Use the task tool to ask the weather agent: what is the weather in Oslo today?"
    )
    assert "Oslo" in asked
    assert "17" in results(result.messages)[0].text
    own = sum(m.usage.total_tokens for m in result.messages if m.role == "assistant")
    assert result.usage.total_tokens > own > 0
