"""What a model plainly meant is taken, and what is ambiguous goes back to it."""

import dataclasses
import json
from typing import Any, Literal

import pydantic
import pytest

from enfold import OutputSchema, tool
from enfold._api.tool import ForeignTool
from enfold_middleware import HumanInTheLoop
from support.agents import call, results, scripted


@dataclasses.dataclass
class Row:
    id: int
    below: "list[Row]" = dataclasses.field(default_factory=list)


class Exact(pydantic.BaseModel, strict=True):
    n: int


def readers(kind):
    """The ways in which a value of that type is read: by the type, and by its JSON Schema."""

    def take(x): ...

    take.__annotations__ = {"x": kind}
    typed = tool(take)
    return [
        lambda x: typed.validate(typed.coerce({"x": x}))["x"],
        lambda x: typed.validate({"x": x})["x"],
        lambda x: OutputSchema(kind).parse(json.dumps(x)),
    ]


@pytest.mark.parametrize(
    ("kind", "given", "meant"),
    [
        (int, 3.0, 3),
        (int | None, "-3", -3),
        (int, "3.0", 3),
        (float, "2.5", 2.5),
        (bool, "false", False),
        (bool, "True", True),
        (int | None, "null", None),
        (Literal[1, 2], 2.0, 2),
        (Literal["all"] | list[int], "[1]", [1]),
        (list[int], " [1, 2.0]\n", [1, 2]),
        (tuple[str, int], ["1", "1"], ("1", 1)),
        (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}),
        (list[Row], ['{"id": 1.0, "below": [{"id": "2"}]}'], [Row(1, [Row(2)])]),
        (Exact, '{"n": 1.0}', Exact(n=1)),
        # These fit as they are.
        (str | list[int], "[1]", "[1]"),
        (str | None, "null", "null"),
        (int | float, 3.0, 3.0),
        (list[Any], ["[1]", 1.0], ["[1]", 1.0]),
        (dict, {"a": "1"}, {"a": "1"}),
    ],
)
def test_what_was_plainly_meant(kind, given, meant):
    for read in readers(kind):
        assert repr(read(given)) == repr(meant)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (int, 3.5),
        (int, 1e300),
        (int, 2.0**53),
        (int, True),
        (int, "007"),
        (int, "1,000"),
        (int, ""),
        (int, None),
        (float, "NaN"),
        (str, 1.10),
        (bool, 1),
        (bool, "yes"),
        (list[str], "a, b"),
        (list[str], '"a"'),
        (list[str], "['a']"),
        (list[int], "[1, 2"),
        (list[int], 1),
        pytest.param(list[int], "[" * 100_000, id="deep"),
    ],
)
def test_what_is_ambiguous_or_lossy_is_refused(kind, given):
    for read in readers(kind):
        with pytest.raises(ValueError, match="Expected"):
            read(given)


@pytest.mark.anyio
async def test_a_json_schema_guides_it_too_and_the_history_keeps_what_was_sent():
    schema = {
        "properties": {"n": {"type": ["integer", "null"]}, "ids": {"$ref": "#/definitions/ids"}},
        "definitions": {"ids": {"allOf": [{"type": "array", "items": {"type": "integer"}}]}},
    }
    take = ForeignTool(lambda **args: repr(args), name="take", parameters=schema)
    asked = call("take", n=3.0, ids="[1]", other="1")
    messages = (await scripted(asked, "ok", tools=[take]).run("go")).messages
    assert results(messages)[0].text == "{'n': 3, 'ids': [1], 'other': '1'}"
    assert messages[1].tool_calls[0].args["ids"] == "[1]"


@pytest.mark.parametrize("part", ["int", None, [], {"type": {}}, {"$ref": "#/properties/x"}])
def test_a_malformed_schema_changes_nothing(part):
    made = ForeignTool(lambda **args: None, name="take", parameters={"properties": {"x": part}})
    assert made.coerce(args := {"x": ["1", {"a": 1.0}]}) is args


@pytest.mark.anyio
@pytest.mark.parametrize("others", [[], [call("wipe", "2", paths=[])]])
async def test_a_rule_judges_the_values_that_the_tool_will_get(others):
    def wipe(paths: list[str]): ...

    review = HumanInTheLoop({"wipe": lambda request: request.tool_call.args["paths"] == ["/"]})
    agent = scripted([call("wipe", paths='["\\/"]'), *others], tools=[wipe], middleware=[review])
    assert (await agent.run("go", thread_id="t")).status == "paused"


@pytest.mark.parametrize(
    "text",
    [
        "```json\n{}\n```",
        "```\n{}\n```\n",
        "```JSON\r\n{}\r\n```\r\n",
        "````json\n{}\n````",
        "~~~json\n{}\n~~~",
        "```json {} ```",
        "```json\n{}```",
        "```json\n{}",
        "Here it is:\n\n  ```json\n  {}\n  ```\n\nAnything else?",
        "Here it is: ```json\n{}\n```",
    ],
)
def test_an_answer_in_a_fence(text):
    answer = {"code": "```py\nx = 1\n```"}
    assert OutputSchema(dict[str, str]).parse(text.format(json.dumps(answer))) == answer


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("```json\n1\n```\nor\n```json\n2\n```", "2 code blocks"),
        ("```json\n1\n2\n```", "one JSON value"),
        ("I make it 1.", "one JSON value"),
        ("```json\n1.5\n```", "Expected `int`"),
    ],
)
def test_an_unclear_answer_is_refused_with_the_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        OutputSchema(int).parse(text)
