"""One history on any provider: private data goes back to its issuer, and only while it is valid."""

import json

import pytest

from enfold import Agent, AssistantMessage, ToolCall, ToolMessage, UserMessage, tool
from enfold.stores import SQLiteStore
from support.http_server import Server
from support.wire import APIS, model_for, recording, replay, reply, sdk_complaints

pytestmark = pytest.mark.anyio

CLAUDES = [("anthropic", None), ("bedrock", None), ("openai-chat", "anthropic/claude-opus-5.5")]
BUDGET = {"type": "enabled", "budget_tokens": 1024}


@tool
async def look(up: str = "") -> str:
    """Look something up."""
    return "Found."


def results(message):
    return [ToolMessage("Found.", tool_call_id=call.id) for call in message.tool_calls]


async def follow_up(server, model, first, tools=(look,)):
    """The body of the request that comes after the reply `first`."""
    server.answer(first)
    message = await model.ask("Hi", tools=tools)
    history = [UserMessage("Hi"), message, *(results(message) or [UserMessage("More")])]
    await model.ask(history, tools=tools)
    return server.sent


async def test_deepseek_echo(shared, server):
    first = recording(shared, "openai-chat/deepseek-reasoning-tool-cache")
    echo = recording(shared, "openai-chat/deepseek-reasoning-echo-parallel-tools")
    model = model_for("openai-chat", server.url, "deepseek-reasoner")
    server.answer(replay(first))
    own = await model.ask("Hi")
    foreign = AssistantMessage("", [ToolCall("auto", "search_tools")], reasoning="Not DeepSeek's")
    await model.ask([UserMessage("Hi"), own, *results(own), foreign, *results(foreign)])
    sent, recorded = (
        [m["reasoning_content"] for m in body["messages"] if m["role"] == "assistant"]
        for body in (server.sent, echo["request"])
    )
    assert sent == recorded


async def test_responses_echo(shared, server):
    first = replay(recording(shared, "openai-responses/openai-encrypted-reasoning-tool"))
    echo = recording(shared, "openai-responses/openai-encrypted-reasoning-echo")["request"]
    body = await follow_up(server, model_for("openai-responses", server.url), first)
    assert body["input"][1:3] == echo["input"][1:3]
    assert body["include"] == echo["include"]


@pytest.mark.parametrize(
    "name", ["anthropic/anthropic-redacted-thinking-echo", "bedrock/claude-thinking-echo"]
)
async def test_claude_echo(shared, server, name):
    echo = recording(shared, name)
    turn = echo["request"]["messages"][1]
    first = turn if echo["api"] == "anthropic" else {"output": {"message": turn}}
    body = await follow_up(server, model_for(echo["api"], server.url, thinking=BUDGET), first)
    assert body["messages"][1] == turn
    assert body.get("additionalModelRequestFields", body)["thinking"] == BUDGET


async def test_gemini_gets_its_signature_or_the_stand_in(shared, server):
    first = recording(shared, "openai-chat/gemini-tool-empty-id-signature")
    model = model_for("openai-chat", server.url, "gemini-3-pro")
    turn, result = (await follow_up(server, model, replay(first)))["messages"][1:]
    original = json.loads(first["body"])["choices"][0]["message"]
    assert turn["extra_content"] == original["extra_content"]
    assert turn["tool_calls"][0]["id"] == result["tool_call_id"] != ""

    signed = reply("openai-chat", calls=[("a", "look", {}), ("b", "look", {})])
    for extra in (None, {"google": {"thought_signature": "SIGNED"}}):
        signed["choices"][0]["message"]["tool_calls"][0]["extra_content"] = extra
        calls = (await follow_up(server, model, signed))["messages"][1]["tool_calls"]
        expected = extra or {"google": {"thought_signature": "skip_thought_signature_validator"}}
        assert [call.get("extra_content") for call in calls] == [expected, None]


async def test_openrouter_gets_its_streamed_details_whole(shared, server):
    first = replay(recording(shared, "openai-chat/openrouter-stream-reasoning-signature"))
    model = model_for("openai-chat", server.url, "anthropic/claude-sonnet-4.5")
    [detail] = (await follow_up(server, model, first))["messages"][1]["reasoning_details"]
    assert detail["text"].startswith("This") and detail["signature"].startswith("Et0B")


async def test_responses_replays_finished_items_with_their_phase(shared, server):
    first = replay(recording(shared, "openai-responses/openai-stream-commentary-reasoning-tool"))
    items = (await follow_up(server, model_for("openai-responses", server.url), first))["input"]
    assert items[1]["encrypted_content"].startswith("gAAAAABqaR3-pGgS")
    assert items[2]["phase"] == "commentary"


@pytest.mark.parametrize("api", ["openai-responses", "anthropic", "bedrock"])
async def test_every_recorded_reply_goes_back_as_the_sdk_allows(shared, server, api):
    for path in (shared / "wire" / api).iterdir():
        recorded = json.loads(path.read_text())
        # The advisor tool is in the SDK's beta types only.
        if "error" not in recorded["expect"] and "advisor" not in path.name:
            body = await follow_up(server, model_for(api, server.url), replay(recorded))
            assert sdk_complaints(api, body) is None, path.name


@pytest.mark.parametrize("api", ["openai-responses", "anthropic", "bedrock"])
async def test_reasoning_with_nothing_after_it_is_left_out(server, api):
    body = await follow_up(server, model_for(api, server.url), reply(api, thought="Hm"))
    assert "SIGNED" not in json.dumps(body)


async def test_signatures_survive_the_store_and_go_to_no_one_else(api, server, tmp_path):
    async def turn(api, server, **answer):
        server.answer(reply(api, "Fine.", **answer))
        agent = Agent(model_for(api, server.url), store=SQLiteStore(tmp_path / "db"))
        async with agent:
            await agent.run("Hi", thread_id="t")
        return json.dumps(server.sent)

    await turn(api, server, thought="My own thought")
    with Server() as elsewhere:
        for other, at in [(api, elsewhere), *((other, server) for other in APIS if other != api)]:
            body = await turn(other, at)
            assert "SIGNED" not in body and "My own" not in body and "Fine." in body
    body = await turn(api, server)
    assert "SIGNED" in body and "My own thought" in body


async def test_a_gateway_keeps_its_vendors_apart(server):
    server.answer(reply("openai-chat", "Fine.", thought="Hm"))
    message = await model_for("openai-chat", server.url, "x-ai/grok").ask("Hi")
    await model_for("openai-chat", server.url, "google/gemini").ask([UserMessage("Hi"), message])
    assert "SIGNED" not in json.dumps(server.sent)


@pytest.mark.parametrize("field", ["content", "reasoning", "tool_calls"])
async def test_what_a_hook_removes_does_not_go_back(api, server, field):
    parts = {"content": "Fine.", "reasoning": "Hm.", "tool_calls": "x"}
    secret = parts | {field: "a@b.example"}
    calls = [("a", "look", {"up": secret["tool_calls"]})]
    server.answer(reply(api, secret["content"], calls, secret["reasoning"]))
    model = model_for(api, server.url)
    message = await model.ask("Hi", tools=[look])
    clean = [ToolCall("a", "look", {"up": "[email]"})] if field == "tool_calls" else "[the email]"
    # As a guard might that builds its own message, and so keeps the private data.
    edited = message.replace(**{field: clean}, private=message.private)
    assert "a@b.example" not in repr(edited)
    await model.ask([UserMessage("Hi"), edited, *results(edited)], tools=[look])
    assert "a@b.example" not in json.dumps(server.sent) and "SIGNED" not in json.dumps(server.sent)


@pytest.mark.parametrize(("api", "name"), CLAUDES)
@pytest.mark.parametrize("change", ["nothing", "prompt", "tools", "trim", "result"])
async def test_thinking_goes_back_only_after_the_prefix_that_it_had(server, api, name, change):
    model = model_for(api, server.url, name)
    history, options = [], {"system_prompt": "Be brief.", "tools": [look]}

    async def step(thought, *new):
        history.extend(new)
        server.answer(reply(api, calls=[("same", "look", {})], thought=thought))
        message = await model.ask(history, **options)
        history.extend([message, *results(message)])
        return [word for word in ("first", "second", "third") if word in json.dumps(server.sent)]

    await step("first", UserMessage("Hi"))
    await step("second", UserMessage("More"))
    if change == "prompt":
        options["system_prompt"] = "Be long."
    elif change == "tools":
        options["tools"] = [look, look.replace(name="peek")]
    elif change == "trim":
        del history[:3]
    elif change == "result":
        history[2] = history[2].replace(content="[cleared]")
    kept = {"nothing": ["first", "second"], "result": ["first"]}.get(change, [])
    assert await step("third") == kept
    assert await step("fourth") == [*kept, "third"]


@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
async def test_a_thinking_budget_waits_for_the_end_of_a_foreign_tool_round(server, api):
    server.answer(reply(api, "Fine."))
    model = model_for(api, server.url, thinking=BUDGET)
    foreign = AssistantMessage("", [ToolCall("a", "look")])
    history = [UserMessage("Hi"), foreign, *results(foreign)]
    await model.ask(history, tools=[look])
    assert "budget_tokens" not in json.dumps(server.sent)
    await model.ask([*history, AssistantMessage("Done."), UserMessage("More")], tools=[look])
    assert "budget_tokens" in json.dumps(server.sent)


async def test_a_paused_turn_goes_on_with_the_providers_tool(server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    use = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {"query": "q"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    paused = [{"type": "text", "text": "Searching."}, use]
    rest = [found, {"type": "text", "text": "Nothing."}]
    server.answer({"content": paused, "stop_reason": "pause_turn"}, {"content": rest})
    agent = Agent(model_for("anthropic", server.url, tools=[search]), tools=[look])
    result = await agent.run("Hi")
    assert result.output == "Nothing."
    assert server.sent["messages"][-1] == {"role": "assistant", "content": paused}
    assert server.sent["tools"][-1] == search
    await agent.run([*result.messages, UserMessage("More")])
    assert server.sent["messages"][1]["content"] == paused + rest
    assert sdk_complaints("anthropic", server.sent) is None

    # With either half changed by a hook, the other would be refused.
    for index in (1, 2):
        history = [*result.messages, UserMessage("More")]
        history[index] = history[index].replace(content="[removed]")
        await agent.run(history)
        assert "srv" not in json.dumps(server.sent["messages"])
