"""Guards read JSON without its escapes, and what they write is JSON still."""

import json
import random
import re

import pytest

from enfold import Agent, AssistantMessage, TextDelta, Withdrawn, tool
from enfold.testing import FunctionModel
from enfold_middleware import PII, BlockedError, ContentFilter, Moderation
from support.agents import call, results, scripted, streamed

pytestmark = pytest.mark.anyio

MARK = 'a "cut" \\ é\n'
VALUES = ["坏话", "Scheiße", "darn", "𠮷田", "bad\tword", "nasty", "a/b"]
AROUND = [*'\n\t\r\b\f"\\/[]{},: 中😀', "\\n ", '{"', '["x"]', " ok "]


def sieve():
    return ContentFilter(VALUES, strategy="redact", replacement=MARK, apply_to_tool_results=True)


async def seen(text, *middleware):
    agent = Agent(FunctionModel(lambda request: "ok"), middleware=middleware)
    return (await agent.run(text)).messages[0].text


def nested(text, depth, **options):
    for _ in range(depth):
        text = json.dumps({"k": [1.5, None, text]}, **options)
    return text


def unnested(text, depth):
    for _ in range(depth):
        text = json.loads(text)["k"][2]
    return text


@pytest.mark.parametrize("depth", [1, 2, 3])
async def test_a_value_is_replaced_at_any_depth_however_the_stream_is_cut(depth):
    rng = random.Random(depth)
    guard = sieve()
    for _ in range(60):
        before, after = ("".join(rng.choices(AROUND, k=3)) for _ in "12")
        before = "." + before.replace('"', "'") + rng.choice("\n\t\b 中")
        options = {"ensure_ascii": rng.random() < 0.8, "indent": rng.choice([None, 1])}
        text = nested(before + rng.choice(VALUES) + after, depth, **options)

        async def model(request, text=text):
            while text:
                size = rng.choice([1, 1, 2, 7])
                yield text[:size]
                text = text[size:]

        events, result = await streamed(Agent(FunctionModel(model), middleware=[guard]).stream("."))
        assert unnested(result.output, depth) == before + MARK + after, text
        assert Withdrawn() not in events
        assert "".join(one.text for one in events if isinstance(one, TextDelta)) == result.output


async def test_text_with_nothing_to_remove_stays_as_it_is_written():
    rng = random.Random(0)
    pieces = [*AROUND, "\\u", "d83d", "\\ud83d", "\\ude00", "\\u0022", "12", "true", "\\" * 70, "U"]
    for _ in range(100):
        text = "".join(rng.choices(pieces, k=rng.choice([20, 20, 20, 600])))
        assert await seen(text, sieve()) == text


async def test_input_arguments_and_results_are_all_read_so():
    @tool
    async def fetch(body: str) -> dict:
        return {"sent": body, "body": json.dumps(["Scheiße"])}

    said = json.dumps(["坏话"])
    agent = scripted(call("fetch", body=said), "ok", tools=[fetch], middleware=[sieve()])
    messages = (await agent.run(said)).messages
    texts = [messages[0].text, *json.loads(results(messages)[0].text).values()]
    assert [json.loads(text) for text in texts] == [[MARK]] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\temp\nasty", r"C:\temp\#"),
        (r'["C:\\temp\\nasty"]', r'["C:\\temp\\#"]'),
        (r"'Well.\ndarn'", r"'Well.\n#'"),
        (r'cut off", "b": "Schei\u00DFe', r'cut off", "b": "#'),
        ('```json\n{"a": "x\\bdarn"}\n```', '```json\n{"a": "x\\b#"}\n```'),
        (r'{"a": "a\/b"}', r'{"a": "#"}'),
        (r'{"a": "{\u0022b\u0022: \u0022\\u574f\\u8bdd\u0022}"}',
         r'{"a": "{\u0022b\u0022: \u0022#\u0022}"}'),
    ],
)  # fmt: skip
async def test_backslashes_outside_json_and_other_spellings(text, expected):
    assert await seen(text, ContentFilter(VALUES, strategy="redact", replacement="#")) == expected


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("indent", [None, 2])
async def test_a_number_that_is_replaced_gets_quotes(depth, indent):
    record = {"card": 4111111111111111.0, "phones": [13800138000, 7], "tel": 4155552671}
    guards = PII("credit_card"), PII("phone_number")
    text = await seen(nested(json.dumps(record, indent=indent), depth), *guards)
    phone = "[REDACTED_PHONE_NUMBER]"
    expected = {"card": "[REDACTED_CREDIT_CARD]", "phones": [phone, 7], "tel": phone}
    assert json.loads(unnested(text, depth)) == expected


async def test_a_pattern_neither_cuts_an_escape_nor_eats_the_end_of_a_string():
    guard = ContentFilter(patterns=[r"\d{4}", r"pin \S+"], strategy="redact", replacement="#")
    text = await seen(json.dumps({"a": "\u1234 pin 12", "b": ["pin x"]}), guard)
    assert json.loads(text) == {"a": "\u1234 #", "b": ["#"]}


async def test_a_restored_value_is_escaped():
    guard = PII("name", detector=re.compile(r'Jo "\w+" Ng'), strategy="reversible")
    model = FunctionModel(lambda request: json.dumps([request.messages[0].text]))
    output = (await Agent(model, middleware=[guard]).run('Jo "Jay" Ng')).output
    assert json.loads(output) == ['Jo "Jay" Ng']


@pytest.mark.parametrize("in_arguments", [False, True])
async def test_a_classifier_gets_the_text_without_escapes(in_arguments):
    async def classify(text):
        return "so\n坏话😀" in text

    text = nested("so\n坏话😀", 2)
    reply = call("post", body=text) if in_arguments else AssistantMessage(text)
    with pytest.raises(BlockedError):
        await scripted(reply, middleware=[Moderation(classify, exit_behavior="error")]).run("hi")


@pytest.mark.parametrize("address", ["bob%40example.com", "bob%2Bnews%40example.com"])
async def test_an_address_is_found_as_a_url_spells_it(address):
    agent = Agent(
        FunctionModel(lambda request: request.messages[-1].text), middleware=[PII("email")]
    )
    result = await agent.run(f"https://shop.test/leave?to={address}&off=50%")
    assert result.output == "https://shop.test/leave?to=[REDACTED_EMAIL]&off=50%"
