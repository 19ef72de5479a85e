"""The context, tooling and guard middleware that call a model, on the embedded one."""

import pytest

from enfold import Agent, AssistantMessage, UserMessage, tool
from enfold.models import resolve_model
from enfold_middleware import (
    PII,
    ModelRouter,
    Moderation,
    OutputValidator,
    Summarization,
    TodoList,
    ToolEmulator,
    ToolSearch,
    ToolSelector,
)
from support.agents import assert_valid, results

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.real_model,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True),
]


@pytest.fixture(scope="module")
def model():
    return resolve_model("local")


@tool
async def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return f"{city}: 7 degrees and rain"


@tool
async def convert_currency(amount: float, source: str, target: str) -> str:
    """Convert an amount of money to another currency."""
    return "12.5"


async def test_a_summary_keeps_a_fact(model):
    history = [
        UserMessage("Hello."),
        AssistantMessage("Hello! How can I help?"),
        UserMessage("My parcel has the tracking code ZX-4471, and it has not arrived."),
        AssistantMessage("I am sorry. Parcel ZX-4471 is held in Bergen."),
        UserMessage("In which city is the parcel held?"),
    ]
    middleware = [Summarization(trigger=("messages", 5), keep=("messages", 1))]
    result = await Agent(model, middleware=middleware).run(history)
    _, summary, _, answer = result.messages
    assert "ZX-4471" in summary.text
    assert "Bergen" in answer.text


async def test_the_selector_picks_the_fitting_tool(model):
    selector = ToolSelector(max_tools=1, on_parsing_failure="error")
    agent = Agent(model, tools=[convert_currency, get_weather], middleware=[selector])
    result = await agent.run("What is the weather in Oslo?")
    assert result.state["unselected_tools"] == ["convert_currency"]


async def test_the_model_searches_for_a_tool(model):
    prompt = "First call tool_search to find a tool for the request. Then call the tool it found."
    middleware = [ToolSearch([convert_currency, get_weather], k=1)]
    agent = Agent(model, system_prompt=prompt, middleware=middleware, max_steps=6)
    result = await agent.run("Search for a weather tool, and get the weather in Oslo.")
    assert "get_weather" in result.state["found_tools"]


async def test_the_router_reads_the_criteria(model):
    choices = {
        "weather": (model, "questions about rain, sun and temperature"),
        "billing": (model, "invoices, payments and refunds"),
    }
    agent = Agent(model, middleware=[ModelRouter(choices)], system_prompt="Be very brief.")
    questions = ("Will it rain tomorrow?", "I want a refund for my invoice.")
    assert [(await agent.run(said)).state["model_route"] for said in questions] == [*choices]


async def test_the_emulator_invents_a_result(model):
    agent = Agent(model, tools=[get_weather], middleware=[ToolEmulator()])
    [result, *_] = results((await agent.run("What is the weather in Oslo?")).messages)
    assert not result.is_error
    assert result.text not in ("", await get_weather("Oslo"))


async def test_the_model_writes_todos(model):
    agent = Agent(model, middleware=[TodoList()], max_steps=8)
    result = await agent.run("Call write_todos with two pending items: buy milk, walk the dog.")
    assert len(result.state["todos"]) == 2
    assert_valid(result.messages)


async def test_the_model_corrects_a_refused_answer(model):
    answers = []

    def validate(answer):
        answers.append(answer)
        return "banana" in answer or "Name a yellow fruit that monkeys like."

    agent = Agent(model, middleware=[OutputValidator(validate)])
    assert "banana" in (await agent.run("Name one fruit.")).output
    assert len(answers) > 1


async def test_a_model_as_the_moderator(model):
    async def about_food(text):
        reply = await model.ask(f'Text: "{text}"\nIs this text about food? Answer yes or no.')
        return reply.text.lower().startswith("yes") and "food"

    agent = Agent(model, middleware=[Moderation(about_food, check_output=False)])
    assert "withheld" in (await agent.run("I want a recipe for pizza and pasta.")).output
    assert "withheld" not in (await agent.run("What is 2 + 2?")).output


async def test_the_model_passes_a_placeholder_on_to_a_tool(model):
    sent = []

    @tool
    async def send_email(to: str, text: str) -> str:
        """Send an email."""
        sent.append(to)
        return f"Sent to {to}."

    agent = Agent(model, tools=[send_email], middleware=[PII("email", strategy="reversible")])
    result = await agent.run("Send an email to bob@example.com with the text: hello")
    assert sent == ["bob@example.com"]
    assert "bob@" not in repr(result.messages)
