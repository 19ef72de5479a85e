"""The table of profiles: what it says of known models, and how a user changes it."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest

from enfold import Agent, BadReplyError, QuotaError, tool, wrap_model_call
from enfold.models import PROFILES, Bedrock, OpenAIChat, OpenAIResponses, Profile, resolve_model
from enfold.models._profiles import Traits, traits_of
from support.http_server import Answer
from support.wire import KEY, model_for, reply, sdk_complaints

pytestmark = pytest.mark.anyio


@pytest.fixture
def table():
    before = [*PROFILES]
    yield PROFILES
    PROFILES[:] = before


@dataclass
class City:
    name: str


@tool
async def look() -> str:
    """Look around."""
    return "Oslo"


def test_every_entry_has_a_source_and_every_trait_is_documented():
    assert all(profile.source for profile in PROFILES)
    page = (Path(__file__).parents[2] / "docs/profiles.md").read_text()
    assert [name for name in Traits.__struct_fields__ if f"`{name}`" not in page] == []


async def test_an_entry_adds_a_provider(table, server, monkeypatch):
    table.append(Profile(provider="acme", base_url=server.url, key_variables=["ACME_TOKEN"]))
    table.append(Profile(provider="acme", model="^big", max_tokens=77))
    monkeypatch.setenv("ACME_TOKEN", KEY)
    server.answer(reply("openai-chat", "Fine."))
    await Agent("acme:small").run("Hi")
    await Agent("acme:BIG-1").run("Hi")
    assert [seen.json.get("max_tokens") for seen in server.requests] == [None, 77]
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_models_own_entries_win_and_travel_with_it(api, server):
    own = Profile(errors={"wallet is empty": QuotaError})
    model = pickle.loads(pickle.dumps(model_for(api, server.url, profiles=[own])))
    server.answer(Answer({"error": f"The WALLET is empty for {KEY}"}, 429))
    with pytest.raises(QuotaError) as caught:
        await model.ask("Hi")
    error = caught.value
    assert (error.retryable, error.status, error.model) == (False, 429, model.id)
    assert KEY not in str(error) and error.__context__ is None


def test_mappings_add_up_with_the_later_entry_first():
    more = [Profile(errors={"insufficient_quota": QuotaError, "mine": QuotaError})]
    errors = traits_of("dashscope", "qwen-max", "chat", more=more).errors
    assert [*errors.items()][:2] == [*more[0].traits["errors"].items()] and len(errors) > 2


async def test_an_unknown_stop_reason_names_the_entry_that_accepts_it(server):
    server.answer({"choices": [{"message": {"content": "Hi"}, "finish_reason": "ALL_DONE"}]})
    with pytest.raises(BadReplyError, match=r'stop_reasons=\{"all_done": "stop"\}'):
        await model_for("openai-chat", server.url).ask("Hi")
    own = Profile(stop_reasons={"ALL_DONE": "stop"})
    assert (await model_for("openai-chat", server.url, profiles=[own]).ask("Hi")).text == "Hi"


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: Profile(max_token=5), "Did you mean max_tokens"),
        (lambda: Profile(forced_tool_choice=False), "forced_tool_choice cannot be False"),
        (lambda: Profile(key_variables="MY_KEY"), "key_variables cannot be"),
        (lambda: Profile(model="qwen("), "regular expression"),
        (lambda: Profile(model="qwen", since=(3, 0)), "two groups"),
        (lambda: Profile(api="completions"), "chat"),
        (lambda: Profile(base_url="http://localhost"), "one provider"),
        (lambda: Profile(errors={"x": "quota"}), "QuotaError"),
        (lambda: OpenAIChat("m", profiles=[{"max_tokens": 5}]), "Profile"),
        (lambda: Bedrock("m", region="us-east-1", profile=Profile()), "profiles="),
    ],
)
def test_a_bad_entry_names_the_remedy(make, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        make()


OFF = {"thinking": {"type": "disabled"}}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 20_000}}


@pytest.mark.parametrize(
    ("api", "name", "options", "is_forced"),
    [
        ("openai-chat", "deepseek-v4-flash", {}, False),
        ("openai-chat", "deepseek-v4-flash", OFF, True),
        ("openai-chat", "deepseek-ai/DeepSeek-V4-Pro", {"provider": "together"}, False),
        ("openai-chat", "deepseek-reasoner", OFF, False),
        ("openai-chat", "deepseek-chat", {}, True),
        ("openai-chat", "deepseek-chat", {"thinking": {"type": "enabled"}}, False),
        ("openai-chat", "qwen3.5-plus", {"provider": "dashscope"}, False),
        ("openai-chat", "qwen3.5-plus", {"enable_thinking": False}, True),
        ("openai-chat", "qwen-plus", {"provider": "dashscope", "enable_thinking": True}, False),
        ("openai-chat", "kimi-k2.5", {}, False),
        ("openai-chat", "z-ai/glm-5.3-flash", {"provider": "openrouter"}, False),
        ("openai-chat", "anthropic/claude-sonnet-5", {"reasoning": {"effort": "low"}}, False),
        ("openai-chat", "gpt-5.2", {"reasoning_effort": "high"}, True),
        ("openai-responses", "deepseek-v4-pro", {}, False),
        ("openai-responses", "deepseek-v4-pro", {"reasoning_effort": "none"}, True),
        ("anthropic", "deepseek-v4-pro", {}, False),
        ("anthropic", "an-alias", BUDGET, False),
    ],
)
async def test_a_call_is_forced_only_where_the_model_allows_it(
    server, api, name, options, is_forced
):
    server.answer(reply(api, calls=[("a", "final_answer", {"name": "Oslo"})]))
    model = model_for(api, server.url, name, native_output=False, **options)
    assert (await Agent(model, output_type=City).run("Where?")).output == City("Oslo")
    assert ("tool_choice" in server.sent) is is_forced


async def test_a_server_that_takes_no_named_choice_is_offered_only_that_tool(server):
    @wrap_model_call
    async def insist(request):
        yield request.replace(tool_choice="look")

    server.answer(reply("openai-chat", "Fine."))
    model = model_for("openai-chat", server.url, profiles=[Profile(named_tool_choice=False)])
    await Agent(model, tools=[look, look.replace(name="peek")], middleware=[insist]).run("Hi")
    assert [one["function"]["name"] for one in server.sent["tools"]] == ["look"]
    assert server.sent["tool_choice"] == "required"


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("global.anthropic.claude-opus-4-6-v1", {}, 16384),
        ("us.anthropic.claude-3-7-sonnet-20250219-v1:0", BUDGET, 36384),
        ("us.anthropic.claude-opus-4-1-20250805-v1:0", BUDGET, 32000),
        ("us.anthropic.claude-opus-4-20250514-v1:0", BUDGET, 32000),
        ("us.anthropic.claude-sonnet-5", {"additionalModelRequestFields": BUDGET}, 36384),
        ("us.anthropic.claude-sonnet-5", {"inferenceConfig": {"maxTokens": 9}}, 9),
        ("arn:aws:bedrock:us-east-1:1:application-inference-profile/x", BUDGET, 24096),
        ("anthropic.claude-3-haiku-20240307-v1:0", {}, None),
        ("us.meta.llama4-scout", {}, None),
    ],
)
async def test_claude_on_bedrock_gets_room_to_write(server, name, settings, limit):
    server.answer(reply("bedrock", "Fine."))
    await model_for("bedrock", server.url, name, **settings).ask("Hi")
    assert server.sent.get("inferenceConfig", {}).get("maxTokens") == limit
    assert sdk_complaints("bedrock", server.sent) is None


def test_the_models_that_the_sdk_has_only_for_responses_get_it():
    from openai.types.shared import ResponsesModel

    names = [*ResponsesModel.__args__[-1].__args__, "gpt-5.4-mini", "gpt-5.5", "codex-mini-latest"]
    assert [n for n in names if type(resolve_model(f"openai:{n}")) is not OpenAIResponses] == []
    for name in ("gpt-4o", "gpt-5.2", "gpt-5-search-api", "o3", "gpt-35-turbo"):
        assert type(resolve_model(f"openai:{name}")) is OpenAIChat


@pytest.mark.parametrize(
    ("prefix", "url", "kind"),
    [
        ("openai", "https://api.openai.com/v1", OpenAIResponses),
        ("openai", "https://eu.api.openai.com/v1", OpenAIResponses),
        ("openai", "https://gateway.example/v1", OpenAIChat),
        ("azure", "https://mine.openai.azure.com", OpenAIResponses),
        ("azure", "https://mine.openai.azure.com/openai/deployments/d?api-version=1", OpenAIChat),
    ],
)
def test_responses_is_chosen_only_where_it_is_known_to_be_served(monkeypatch, prefix, url, kind):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT" if prefix == "azure" else "OPENAI_BASE_URL", url)
    assert type(resolve_model(f"{prefix}:gpt-5.5")) is kind
