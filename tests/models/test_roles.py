"""Any history reaches an open model in an order that the strictest chat templates take."""

import json
import random

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Image,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    tool,
)
from enfold.stores import MemoryStore
from enfold_middleware import Summarization
from support.wire import model_for, reply

pytestmark = pytest.mark.anyio

PNG = Image.from_bytes(b"\x89PNG", "image/png")
LETTERS = {"system": "s", "user": "u", "assistant": "a", "tool": "t"}


def roles(body):
    """A letter for each message, with "c" for one that calls tools."""
    if "messages" in body:
        return "".join("c" if m.get("tool_calls") else LETTERS[m["role"]] for m in body["messages"])
    kinds = {"function_call": "c", "function_call_output": "t"}
    letters = "".join(kinds.get(i.get("type")) or LETTERS[i["role"]] for i in body["input"])
    return "s" * ("instructions" in body) + letters.replace("ac", "c")


def assert_is_taken(order):
    """Mistral's and Gemma's templates count turns, leaving out tools; Qwen's has one system."""
    spoken = order.removeprefix("s").replace("c", "").replace("t", "")
    assert spoken == "ua" * (len(spoken) // 2) + "u", order
    assert order.removeprefix("s")[0] == "u" and "tu" not in order and "ac" not in order, order


def random_history(rng):
    history = []
    for n in range(rng.randrange(1, 9)):
        text = f"<{n}>"
        call = ToolCall(f"call_{n}", "look")
        history += rng.choice(
            [
                [UserMessage(text)],
                [UserMessage([text, PNG])],
                [SystemMessage(text)],
                [AssistantMessage(text)],
                [AssistantMessage(""), UserMessage(text)],
                [AssistantMessage("", [call]), ToolMessage(text, call.id)],
                [AssistantMessage("", [call]), ToolMessage([text, PNG], call.id)],
            ]
        )
    return history


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
async def test_random_histories_are_put_in_order_and_lose_nothing(server, api):
    rng = random.Random(0)
    server.answer(reply(api, "Fine."))
    model = model_for(api, server.url, "house-model")
    for _ in range(40):
        history = random_history(rng)
        await model.ask(history, system_prompt=rng.choice([None, "Be brief."]))
        assert_is_taken(roles(server.sent))
        sent = json.dumps([server.sent.get("instructions"), server.sent])
        places = [sent.index(message.text) for message in history if message.text]
        assert places == sorted(places)
        assert sent.count(PNG.url) == sum(
            PNG in m.content for m in history if type(m.content) is not str
        )


@pytest.mark.parametrize("options", [{}, {"provider": "openai"}, {"provider": "ollama"}])
async def test_a_summarized_thread_is_taken(server, options):
    @tool
    async def look() -> str:
        """Look around."""
        return "Nothing."

    summarize = Summarization(
        trigger=("messages", 5), keep=("messages", 2), summarizer=lambda old: "They talked."
    )
    model = model_for("openai-chat", server.url, "gemma-4", **options)
    agent = Agent(model, tools=[look], middleware=[summarize], store=MemoryStore())
    for turn in range(3):
        calls = [(f"call_{turn}", "look", {})]
        server.answer(reply("openai-chat", calls=calls), reply("openai-chat", "Fine."))
        result = await agent.run(f"Question {turn}", thread_id="t")
    assert "They talked." in json.dumps(server.sent)
    for seen in server.requests:
        assert_is_taken(roles(seen.json))
    assert [message.role for message in result.messages[:2]] == ["user"] * 2  # as it was stored


async def test_an_open_model_behind_the_messages_api_speaks_after_a_tool(server):
    server.answer(reply("anthropic", "Fine."))
    call = AssistantMessage("", [ToolCall("a", "look")])
    history = [UserMessage("Hi"), call, ToolMessage("Nothing.", "a"), UserMessage("Stop.")]
    for name, turns in [("devstral", 5), ("claude-sonnet-5", 3)]:
        await model_for("anthropic", server.url, name).ask(history)
        assert len(server.sent["messages"]) == turns


async def test_openais_models_get_the_history_as_it_is(server):
    server.answer(reply("openai-chat", "Fine."))
    history = [UserMessage("A"), UserMessage("B"), SystemMessage("C"), AssistantMessage("D")]
    await model_for("openai-chat", server.url, "gpt-5.2").ask(history, system_prompt="S")
    assert roles(server.sent) == "suusa"


@pytest.mark.parametrize(
    ("name", "order"),
    [("google/gemma-2-9b-it", "uau"), ("gemma2:9b", "uau"), ("gemma-3-27b", "su")],
)
async def test_a_template_without_a_system_role_gets_the_prompt_from_the_user(server, name, order):
    server.answer(reply("openai-chat", "Fine."))
    await model_for("openai-chat", server.url, name).ask("Hi", system_prompt="Be brief.")
    assert roles(server.sent) == order
    assert server.sent["messages"][0]["content"].startswith("Be brief.")


@pytest.mark.parametrize(
    ("name", "content", "reasoning"),
    [("qwen2.5-7b", "", None), ("deepseek-v4-pro", "", ""), ("claude-sonnet-5", None, None)],
)
async def test_the_fields_of_a_reply_that_a_server_insists_on(server, name, content, reasoning):
    server.answer(reply("openai-chat", "Fine."))
    call = AssistantMessage("", [ToolCall("a", "look")])
    history = [UserMessage("Hi"), call, ToolMessage("No.", "a"), AssistantMessage("No.")]
    await model_for("openai-chat", server.url, name).ask([*history, UserMessage("Why?")])
    replies = [message for message in server.sent["messages"] if message["role"] == "assistant"]
    assert replies[0]["content"] == content
    assert [message.get("reasoning_content") for message in replies] == [reasoning] * 2
