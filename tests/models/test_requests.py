"""What goes on the wire: it fits the SDKs' types and each provider's rules."""

import json
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    BadRequestError,
    Image,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    tool,
    wrap_model_call,
)
from enfold.models._common.schema import is_recursive, strict_schema
from support.wire import model_for, reply, sdk_complaints

pytestmark = pytest.mark.anyio

PNG = Image.from_bytes(b"\x89PNG", "image/png")


@tool
async def weather(city: str, days: int = 1) -> str:
    """The weather in a city."""
    return f"Sun in {city}"


class Place(msgspec.Struct):
    city: str
    size: Literal["small", "large"] = "small"
    rank: Annotated[int, msgspec.Meta(ge=1)] | None = None


def changing(**changes):
    @wrap_model_call
    async def change(request):
        yield request.replace(**changes)

    return change


def called(*ids):
    calls = [ToolCall(call_id, "weather", {"city": "Oslo"}) for call_id in ids]
    results = [ToolMessage("Sun", tool_call_id=call_id) for call_id in ids]
    return [AssistantMessage("", calls), *results]


AWKWARD = [
    SystemMessage("Be kind."),
    AssistantMessage("Hello!"),
    UserMessage(["What is this?", PNG, " "]),
    AssistantMessage(
        "", [ToolCall("functions.weather:0", "weather"), ToolCall("x" * 80, "no such", {}, "{")]
    ),
    ToolMessage([PNG], tool_call_id="functions.weather:0"),
    ToolMessage("", tool_call_id="x" * 80, is_error=True),
    UserMessage("And now?"),
    *called("call_1"),
    *called("call_1"),
    SystemMessage("Hurry."),
    AssistantMessage(""),
    UserMessage(""),
    AssistantMessage("Well"),
]


async def sent(api, server, messages="Hi", name=None, tools=(weather,), **changes):
    server.answer(reply(api, "Fine."))
    hook = changing(messages=messages, **changes) if messages != "Hi" else changing(**changes)
    model = model_for(api, server.url, name)
    await Agent(model, tools=tools, system_prompt="Be brief.", middleware=[hook]).run("Hi")
    return server.sent


@pytest.mark.parametrize("choice", [None, "auto", "none", "required", "weather"])
async def test_requests_fit_the_sdk(api, server, choice):
    settings = {"max_tokens": 99} | ({} if api == "openai-responses" else {"stop": "END"})
    body = await sent(api, server, AWKWARD, tool_choice=choice, settings=settings)
    assert sdk_complaints(api, body) is None
    assert PNG.inline()[1] in json.dumps(body)
    assert sdk_complaints(api, body | {"unheard_of": 1})
    assert sdk_complaints(api, body | {"input" if "input" in body else "messages": [{"role": 1}]})


async def test_a_streamed_request_fits_the_sdk(api, server):
    server.answer(reply(api, "Fine."))
    async with Agent(model_for(api, server.url)).stream("Hi") as events:
        assert "Fine." in [getattr(event, "text", None) async for event in events]
    assert sdk_complaints(api, server.sent) is None
    assert server.sent.get("stream") or server.requests[0].path.endswith("/converse-stream")


async def test_parallel_calls_round_trip(api, server):
    calls = [("a", "weather", {"city": "Oslo"}), ("b", "weather", {"city": "Bergen"})]
    server.answer(reply(api, "Checking.", calls, "Two cities."), reply(api, "Sunny."))
    result = await Agent(model_for(api, server.url), tools=[weather]).run("Weather?")
    assert result.output == "Sunny."
    text = json.dumps(server.sent)
    assert text.index("Two cities.") < text.index("Sun in Oslo") < text.index("Sun in Bergen")
    if api != "openai-chat":  # reasoning_details is OpenRouter's
        assert sdk_complaints(api, server.sent) is None


@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
async def test_turns_alternate_with_results_first_and_nothing_blank(api, server):
    turns = (await sent(api, server, AWKWARD))["messages"]
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * 5 + ["user"]
    asked, seen = [], []
    for turn in turns:
        blocks = [b.get("toolUse") or b.get("toolResult") or b for b in turn["content"]]
        ids = [b.get("id") or b.get("tool_use_id") or b.get("toolUseId") for b in blocks]
        if turn["role"] == "user":
            assert ids[: len(asked)] == asked
        else:
            asked = [*filter(None, ids)]
            seen += asked
    assert len(set(seen)) == 4
    assert all(len(i) <= 64 and i.replace("_", "").isalnum() for i in seen)
    assert '"text": ""' not in json.dumps(turns) and '"text": " "' not in json.dumps(turns)


def call_ids(value, keys=("id", "call_id", "tool_call_id", "tool_use_id", "toolUseId")):
    if isinstance(value, dict):
        return [i for k, v in value.items() for i in ([v] if k in keys else call_ids(v))]
    return [i for item in value for i in call_ids(item)] if isinstance(value, list) else []


@pytest.mark.parametrize("name", [None, "mistral-large", "kimi"])
async def test_repeated_call_ids_become_unique_and_stay_put(api, server, name):
    history = [UserMessage("Hi"), *called("a"), *called("a", "a"), *called("", "b")]
    ids = call_ids(await sent(api, server, history, name))
    asked = [ids[0], *ids[2:4], *ids[6:8]]
    assert asked == [ids[1], *ids[4:6], *ids[8:]]
    assert len(set(asked)) == 5 and all(asked)
    longer = await sent(api, server, [*history, *called("b", asked[1])], name)
    assert call_ids(longer)[:10] == ids  # or the provider's cache would miss
    assert len(set(call_ids(longer))) == 7


async def test_mistral_on_bedrock_gets_its_form_of_id(server):
    history = [UserMessage("Hi"), *called("tooluse_abcdefgh1", "tooluse_abcdefgh2")]
    ids = call_ids(await sent("bedrock", server, history, "mistral.mistral-large-2407-v1:0"))
    assert len(set(ids)) == 2 and all(len(i) == 9 and i.isalnum() for i in ids)


@pytest.mark.parametrize(
    "name", ["us.meta.llama4-scout", "mistral.pixtral-large", "us.writer.palmyra-x5-v1:0"]
)
async def test_some_bedrock_vendors_get_nothing_beside_tool_blocks(server, name):
    asking, result = called("last")
    history = [*AWKWARD, asking.replace(content="Let me see."), result, AssistantMessage(" ")]
    body = await sent("bedrock", server, [*history, UserMessage("Stop.")], name)
    kinds = [{key for block in turn["content"] for key in block} for turn in body["messages"]]
    assert kinds.count({"toolUse"}) == kinds.count({"toolResult"}) == 4
    assert body["messages"][-1]["content"] == [{"text": "Stop."}]
    assert sdk_complaints("bedrock", body) is None


@pytest.mark.parametrize(
    ("name", "inside"),
    [(None, True), ("amazon.nova-pro", True), ("meta.llama4", True), ("qwen.qwen3-vl", False)],
)
async def test_a_tools_image_stays_in_its_result_where_bedrock_allows_it(server, name, inside):
    turns = (await sent("bedrock", server, AWKWARD, name))["messages"]
    results = [block for turn in turns for block in turn["content"] if "toolResult" in block]
    assert (PNG.inline()[1] in json.dumps(results)) is inside
    assert json.dumps(turns).count(PNG.inline()[1]) == 2


@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
async def test_the_image_of_a_failed_call_follows_the_results(api, server):
    asking, failed, fine = called("a", "b")
    failed = failed.replace(content=["It broke.", PNG], is_error=True)
    turns = (await sent(api, server, [UserMessage("Hi"), asking, failed, fine]))["messages"]
    blocks = [json.dumps(block) for block in turns[-1]["content"]]
    assert "It broke." in blocks[0] and "error" in blocks[0]
    assert [PNG.inline()[1] in block for block in blocks] == [False, False, False, True]


async def test_an_invented_tool_name_does_not_spoil_later_requests(api, server):
    text = json.dumps(await sent(api, server, AWKWARD))
    assert "no such" not in text and '"no_such"' in text


async def test_a_compatible_server_gets_its_own_form_of_id_back(server):
    history = [UserMessage("Hi"), *called("functions.weather:0")]
    assert call_ids(await sent("openai-chat", server, history, "kimi"))[0] == "functions.weather:0"


async def test_bedrock_gets_old_calls_as_text_when_no_tools_are_offered(server):
    body = await sent("bedrock", server, [UserMessage("Hi"), *called("a")], tools=())
    text = json.dumps(body)
    assert "toolUse" not in text and "toolResult" not in text and "toolConfig" not in body
    assert "Oslo" in text and "Sun" in text


async def test_bedrock_refuses_a_web_image_before_sending(server):
    with pytest.raises(BadRequestError, match="from_bytes"):
        await sent("bedrock", server, [UserMessage([Image("https://example.invalid/a.png")])])
    assert not server.requests


async def test_mistral_order_and_ids(server):
    messages = (await sent("openai-chat", server, AWKWARD, "mistral-large-latest"))["messages"]
    roles = " ".join(message["role"] for message in messages)
    assert "tool user" not in roles and "tool system" not in roles and roles.endswith("user")
    asked = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert asked == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert all(len(call_id) == 9 and call_id.isalnum() for call_id in asked)


async def test_claude_behind_a_gateway_is_not_left_with_the_last_word(server):
    body = await sent("openai-chat", server, AWKWARD, "anthropic/claude-opus-5")
    assert [message["role"] for message in body["messages"][-2:]] == ["assistant", "user"]


async def test_a_tools_images_follow_the_whole_batch_in_chat(server):
    messages = (await sent("openai-chat", server, AWKWARD))["messages"]
    assert [message["role"] for message in messages[4:8]] == ["assistant", "tool", "tool", "user"]
    assert messages[7]["content"][1]["image_url"]["url"] == PNG.url


async def test_settings_merge_and_take_the_providers_names(api, server):
    server.answer(reply(api, "Fine."))
    model = model_for(api, server.url, max_tokens=5, settings={"temperature": 1, "top_p": 0.5})
    await model.ask("Hi", settings={"max_tokens": 7, "top_p": None})
    expected = {
        "openai-chat": {"max_completion_tokens": 7, "temperature": 1},
        "openai-responses": {"max_output_tokens": 7, "temperature": 1, "store": False},
        "anthropic": {"max_tokens": 7, "temperature": 1},
        "bedrock": {"inferenceConfig": {"maxTokens": 7, "temperature": 1}},
    }[api]
    assert expected.items() <= server.sent.items()
    assert "top_p" not in server.sent


@pytest.mark.parametrize(
    ("name", "settings", "forced"),
    [
        ("claude-sonnet-4-5-20250929", {}, True),
        ("claude-sonnet-4-5", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, False),
        ("claude-opus-5-5", {}, False),
    ],
)
@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
async def test_claude_is_forced_only_where_it_allows_it(api, server, name, settings, forced):
    body = await sent(api, server, name=name, tool_choice="required", settings=settings)
    assert ('"any"' in json.dumps(body)) is forced


async def test_structured_output_by_schema(api, server):
    server.answer(reply(api, '{"city": "Oslo", "size": "large", "rank": null}'))
    model = model_for(api, server.url, "anthropic.claude-opus-4-6-v1" if api == "bedrock" else None)
    result = await Agent(model, output_type=Place).run("Where?")
    assert result.output == Place("Oslo", "large")
    assert sdk_complaints(api, server.sent) is None
    assert "json_schema" in json.dumps(server.sent) and "final_answer" not in json.dumps(
        server.sent
    )


@pytest.mark.parametrize("options", [{"name": "other"}, {"native_output": False}])
async def test_structured_output_by_tool(api, server, options):
    server.answer(reply(api, calls=[("a", "final_answer", {"city": "Oslo"})]))
    agent = Agent(model_for(api, server.url, **options), tools=[weather], output_type=Place)
    assert (await agent.run("Where?")).output == Place("Oslo")
    assert "json_schema" not in json.dumps(server.sent)


@pytest.mark.parametrize("name", ["us.anthropic.claude-opus-4-7", "anthropic.claude-sonnet-5"])
async def test_later_claudes_on_bedrock_answer_by_tool(server, name):
    server.answer(reply("bedrock", calls=[("a", "final_answer", {"city": "Oslo"})]))
    result = await Agent(model_for("bedrock", server.url, name), output_type=Place).run("Where?")
    assert result.output == Place("Oslo") and "outputConfig" not in server.sent


class Tree(msgspec.Struct):
    children: list["Tree"]


def test_strict_schemas():
    strict = strict_schema(msgspec.json.schema(list[Place]))
    place = strict["$defs"]["Place"]
    assert place["required"] == ["city", "size", "rank"] and place["additionalProperties"] is False
    assert place["properties"]["rank"]["anyOf"][0] == {
        "type": "integer",
        "description": '{"minimum":1}',
    }
    jsonschema.validate([{"city": "Oslo", "size": "small", "rank": None}], strict)
    for open_ended in (dict[str, int], list, tuple[int, str]):
        assert strict_schema(msgspec.json.schema(open_ended)) is None
    assert is_recursive(msgspec.json.schema(Tree))
    assert not is_recursive(strict)
