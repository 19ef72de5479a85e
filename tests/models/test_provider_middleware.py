"""PromptCaching and ProviderToolSearch, as each provider sees them."""

import json

import pytest

from enfold import Agent, MiddlewareError, ServerError, tool, wrap_model_call
from enfold_middleware.providers import PromptCaching, ProviderToolSearch
from support.http_server import Answer
from support.wire import model_for, recording, replay, reply, sdk_complaints

pytestmark = pytest.mark.anyio

MARKERS = {
    "openai-chat": "prompt_cache_breakpoint",
    "openai-responses": "prompt_cache_breakpoint",
    "anthropic": "cache_control",
    "bedrock": "cachePoint",
}


@tool
async def get_exchange_rate(pair: str) -> float:
    """The rate of a currency pair."""
    return 0.9


@tool
async def clock() -> str:
    """The time."""
    return "Noon"


TOOLS = [get_exchange_rate, clock]


@pytest.mark.parametrize("ttl", ["5m", "1h"])
async def test_markers_stay_within_the_limit_and_keep_thinking_valid(api, server, ttl):
    thought = None if api == "openai-chat" else "Hm"
    server.answer(*[reply(api, "", [("a", "clock", {})], thought)] * 5, reply(api, "Noon."))
    agent = Agent(
        model_for(api, server.url),
        tools=TOOLS,
        system_prompt="Be brief.",
        middleware=[PromptCaching(ttl)],
    )
    result = await agent.run("Time?")
    counts = [seen.data.decode().count(MARKERS[api]) for seen in server.requests]
    assert counts == ([1] * 6 if api.startswith("openai") else [2, 3, 3, 3, 3, 3])
    last = json.dumps(server.sent)
    assert last.count("SIGNED") == (5 if thought else 0)
    assert ('"ttl"' in last) is (ttl == "1h" and api != "openai-chat")
    assert sdk_complaints(api, server.sent) is None
    assert MARKERS[api] not in repr(result.messages)


@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
async def test_a_marker_stays_where_the_last_request_wrote(api, server):
    server.answer(reply(api, calls=[(str(n), "clock", {}) for n in range(30)]), reply(api, "Noon."))
    await Agent(model_for(api, server.url), tools=TOOLS, middleware=[PromptCaching()]).run("Time?")
    first, second = (seen.json["messages"] for seen in server.requests)
    assert first[0] == second[0]
    assert MARKERS[api] in second[-1]["content"][-1]


async def test_the_key_and_the_least_length(server):
    server.answer(reply("openai-chat", "Noon."))
    caching = PromptCaching(
        min_messages_to_cache=2, prompt_cache_key=lambda request: request.run.context
    )
    agent = Agent(model_for("openai-chat", server.url, "gpt-4o"), middleware=[caching])
    for _ in range(2):
        await agent.run("Time?", thread_id="t", context="tenant")
    assert [seen.json.get("prompt_cache_key") for seen in server.requests] == [None, "tenant"]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "bedrock"])
async def test_a_fallback_sees_no_trace_of_either(api, server):
    other = model_for(api, server.url, "some-other-model")

    @wrap_model_call
    async def fall_back(request):
        try:
            yield request
        except ServerError:
            yield request.replace(model=other)

    server.answer(Answer({}, 529), reply(api, "Noon."))
    middleware = [PromptCaching("1h", prompt_cache_key="k"), ProviderToolSearch(), fall_back]
    options = {"tools": TOOLS, "system_prompt": "Be brief."}
    await Agent(model_for("anthropic", server.url), middleware=middleware, **options).run("Time?")
    await Agent(other, **options).run("Time?")
    first, fallback, plain = (seen.data for seen in server.requests)
    assert b"cache_control" in first and b"defer_loading" in first
    assert fallback == plain


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
@pytest.mark.parametrize("deferred", [[get_exchange_rate], ["get_exchange_rate"], None])
async def test_deferred_tools(api, server, deferred):
    server.answer(reply(api, "Noon."))
    middleware = [ProviderToolSearch(deferred), PromptCaching()]
    await Agent(model_for(api, server.url), tools=TOOLS, middleware=middleware).run("Time?")
    rate, time, search = server.sent["tools"]
    assert rate["defer_loading"] and ("defer_loading" in time) is (deferred is None)
    assert search["type"].startswith("tool_search")
    assert sdk_complaints(api, server.sent) is None


def openai_search():
    answer = reply("openai-responses", calls=[("a", "get_exchange_rate", {"pair": "USD/EUR"})])
    common = {"execution": "server", "status": "completed", "call_id": None}
    found = {"type": "function", "name": "get_exchange_rate", "parameters": {}, "strict": False}
    answer["output"][0]["namespace"] = "get_exchange_rate"
    answer["output"][:0] = [
        {"type": "tool_search_call", "id": "s", "arguments": {"paths": ["rate"]}, **common},
        {"type": "tool_search_output", "id": "o", "tools": [found], **common},
    ]
    return answer


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
async def test_a_search_goes_back_while_its_tools_are_offered(shared, api, server):
    recorded = replay(recording(shared, "anthropic/anthropic-tool-search"))
    server.answer(recorded if api == "anthropic" else openai_search(), reply(api, "0.9"))
    model = model_for(api, server.url)
    result = await Agent(model, tools=TOOLS, middleware=[ProviderToolSearch()]).run("Rate?")
    assert result.messages[2].text == "0.9"
    history = "messages" if api == "anthropic" else "input"
    assert "tool_search" in json.dumps(server.sent[history])
    assert sdk_complaints(api, server.sent) is None

    await Agent(model, tools=[clock], middleware=[ProviderToolSearch()]).run(result.messages)
    assert "tool_search" not in json.dumps(server.sent[history])


def test_bad_options(server):
    with pytest.raises(ValueError, match="1h"):
        PromptCaching("1d")
    with pytest.raises(MiddlewareError, match="clokc"):
        Agent(
            model_for("anthropic", server.url),
            tools=TOOLS,
            middleware=[ProviderToolSearch("clokc")],
        )
