"""Tokens that are easy to miss, and what they cost and count for."""

import genai_prices
import pytest

from enfold import Agent, AssistantMessage, Usage, UserMessage
from enfold_middleware import RateLimit, RateLimitWaitError, cost_of
from support.wire import model_for, reply

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("name", "provider", "usage"),
    [
        ("gemini-3-pro", "gemini", Usage(10, 90, reasoning_tokens=85)),
        ("google/gemini-3-pro", None, Usage(10, 90, reasoning_tokens=85)),
        ("other", None, Usage(10, 5)),
    ],
)
async def test_thinking_that_is_only_in_the_total(server, name, provider, usage):
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 100}
    server.answer(reply("openai-chat", "Hi") | {"usage": counts})
    model = model_for("openai-chat", server.url, name, provider=provider)
    assert (await model.ask("Hi")).usage == usage


CLAUDE = {
    "input_tokens": 10,
    "output_tokens": 5,
    "cache_creation_input_tokens": 9000,
    "cache_creation": {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 7000},
}
CONVERSE = {
    "inputTokens": 10,
    "outputTokens": 5,
    "cacheWriteInputTokens": 9000,
    "cacheDetails": [{"ttl": "1h", "inputTokens": 7000}, {"ttl": "5m", "inputTokens": 2000}],
}
WRITES = Usage(9010, 5, cache_write_tokens=9000, cache_write_1h_tokens=7000)


@pytest.mark.parametrize(
    ("api", "name", "counts"),
    [
        ("anthropic", "claude-sonnet-4-6", CLAUDE),
        ("bedrock", "global.anthropic.claude-sonnet-4-6", CONVERSE),
    ],
)
async def test_writes_for_an_hour_cost_more(server, api, name, counts):
    server.answer(reply(api, "Hi") | {"usage": counts})
    model = model_for(api, server.url, name)
    usage = (await Agent(model).run("Hi")).usage
    assert usage == WRITES and (usage + usage).cache_write_1h_tokens == 14000
    theirs = genai_prices.extract_usage(
        {"model": "claude-sonnet-4-6", "usage": CLAUDE}, provider_id="anthropic"
    )
    assert cost_of(usage, model) == pytest.approx(float(theirs.calc_price().total_price))
    assert cost_of(usage, model) > cost_of(usage.replace(cache_write_1h_tokens=0), model)


def test_your_own_price_for_an_hour():
    rates = {"input": 0, "output": 0, "cache_write": 1000, "cache_write_1h": 2000}
    assert cost_of(WRITES, "my:model", prices={"my:model": rates}) == 2 + 14


READS = {
    "anthropic": {"input_tokens": 5, "cache_read_input_tokens": 5000},
    "bedrock": {"inputTokens": 5, "cacheReadInputTokens": 5000},
    "openai-chat": {"prompt_tokens": 5005, "prompt_tokens_details": {"cached_tokens": 5000}},
    "openai-responses": {"input_tokens": 5005, "input_tokens_details": {"cached_tokens": 5000}},
}


async def test_cache_reads_count_against_a_limit_only_where_the_provider_counts_them(api, server):
    server.answer(reply(api, "Hi") | {"usage": READS[api]})
    limit = RateLimit(tokens_per_minute=1000, max_wait=0.2)
    agent = Agent(model_for(api, server.url), middleware=[limit])
    await agent.run("Hi")
    if api.startswith("openai"):
        with pytest.raises(RateLimitWaitError):
            await agent.run("Hi")
    else:
        assert (await agent.run("Hi")).output == "Hi"


async def test_a_cached_history_may_be_longer_than_the_limit(server):
    server.answer(reply("anthropic", "Fine.") | {"usage": READS["anthropic"]})
    model = model_for("anthropic", server.url)
    earlier = AssistantMessage("Read.", usage=Usage(5005, 1, 5000), model=model.id)
    agent = Agent(model, middleware=[RateLimit(tokens_per_minute=1000)])
    result = await agent.run([UserMessage("word " * 3000), earlier, UserMessage("And?")])
    assert result.output == "Fine."


async def test_a_compaction_is_counted(server):
    last = {"input_tokens": 10, "output_tokens": 5}
    compaction = {"input_tokens": 900, "output_tokens": 70, "cache_read_input_tokens": 100}
    steps = [{"type": "compaction", **compaction}, {"type": "message", **last}]
    server.answer(reply("anthropic", "Hi") | {"usage": last | {"iterations": steps}})
    model = model_for("anthropic", server.url, "claude-sonnet-4-6")
    assert (await model.ask("Hi")).usage == Usage(1010, 75, cache_read_tokens=100)
