"""A JSON Schema is enforced in full, wherever one is given."""

import json
import pickle

import pytest

from enfold import Agent, AssistantMessage, OutputSchema, ResumeError, Run, tool
from enfold.testing import ScriptedModel
from support.agents import call, results, scripted
from support.http_server import Server

pytestmark = pytest.mark.anyio

SMALL = {"type": "integer", "maximum": 9}
CASES = {
    "bound": (SMALL, 9, 10),
    "reference": ({"type": "array", "items": {"$ref": "#/$defs/small"}}, [1], [1, "many"]),
    "recursion": ({"$ref": "#"}, {"x": {}}, {"y": 1}),
    "allOf": ({"allOf": [SMALL, {"minimum": 5}]}, 5, 4),
    "oneOf": ({"oneOf": [SMALL, {"minimum": 5}]}, 4, 5),
    "anyOf": ({"anyOf": [SMALL, False, {"type": "null"}]}, None, "one"),
    "not": ({"not": {"const": 1}}, True, 1),
    "condition": ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": 1}),
    "pattern": ({"pattern": r"^[a-z$]+\$$"}, "a$$", "a$\n"),
    "digits": ({"pattern": r"^\d[\d.]\D[^\D]\\d$"}, "12٣4\\d", "١2x4\\d"),
    "digits in a set": ({"pattern": r"^[a\d]+$"}, "a1", "a１"),
    "digits in a key": ({"patternProperties": {r"^\d$": False}}, {"१": 1}, {"1": 1}),
    "cents": ({"multipleOf": 0.01}, 0.07, 0.075),
    "unique": ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1}, {"a": 1.0}]),
    "format": ({"format": "date"}, "2026-02-28", "2026-02-30"),
}


@pytest.fixture(params=CASES)
def case(request):
    part, good, bad = CASES[request.param]
    schema = {"type": "object", "properties": {"x": part}, "additionalProperties": False}
    return schema | {"$defs": {"small": SMALL}}, {"x": good}, {"x": bad}


async def test_an_answer(case):
    schema, good, bad = case
    model = ScriptedModel([json.dumps(bad), json.dumps(good)], native_output=True)
    assert (await Agent(model, output_type=schema).run("go")).output == good
    assert "$.x" in model.requests[1].messages[-1].text


async def test_a_tools_arguments(case):
    schema, good, bad = case
    got = []

    @tool(parameters=schema)
    async def take(**args):
        got.append(args)

    result = await scripted(call("take", **bad), call("take", **good), "ok", tools=[take]).run("go")
    assert got == [good]
    assert "take was not run: $.x" in results(result.messages)[0].text


def asking(schema):
    async def ask(run: Run):
        return run.interrupt("?", answer_type=schema)

    return scripted(call("ask"), "ok", tools=[ask])


async def test_the_answer_to_a_pause(case):
    schema, good, bad = case
    agent = asking(schema)
    [asked] = (await agent.run("go", thread_id="t")).interrupts
    with pytest.raises(ResumeError, match=r"answer\.x"):
        await agent.resume("t", {asked.id: bad})
    result = await agent.resume("t", {asked.id: good})
    assert json.loads(results(result.messages)[0].text) == good


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "int"}, r"\$\.properties\.x\.type"),
        ({"pattern": "("}, "regex"),
        ({"required": True}, "array"),
        ({"default": object()}, "no JSON form"),
        ({"$ref": "#/$defs/missing"}, "leads to nothing"),
        ({"$ref": "#/elsewhere"}, "'nine'"),
    ],
)
async def test_a_malformed_schema_is_refused_at_once(part, cause):
    schema = {"type": "object", "properties": {"x": part}, "elsewhere": {"maximum": "nine"}}
    with pytest.raises(ValueError, match=f"the tool take .*{cause}"):
        tool(lambda: None, name="take", parameters=schema)
    with pytest.raises(ValueError, match=f"output_type .*{cause}"):
        scripted(output_type=schema)
    with pytest.raises(ValueError, match=f"answer_type .*{cause}"):
        await asking(schema).run("go", thread_id="t")


def test_no_other_document_is_fetched(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    with Server() as server:
        for address in (f"{server.url}/a.json", (tmp_path / "a.json").as_uri(), "a.json"):
            with pytest.raises(ValueError, match="no other document is fetched"):
                OutputSchema({"$id": f"{server.url}/root", "items": {"$ref": address}})
    assert server.connections == 0


def test_an_older_draft_is_read_as_that_draft():
    draft = "http://json-schema.org/draft-04/schema#"
    output = OutputSchema({"$schema": draft, "minimum": 1, "exclusiveMinimum": True})
    assert pickle.loads(pickle.dumps(output)).parse("2") == 2
    with pytest.raises(ValueError, match="minimum"):
        output.parse("1")


def test_dependencies_of_both_kinds():
    draft = "http://json-schema.org/draft-07/schema#"
    output = OutputSchema(
        {"$schema": draft, "dependencies": {"a": {"required": ["b"]}, "c": ["d"]}}
    )
    with pytest.raises(ValueError, match="'d' is a dependency of 'c'"):
        output.parse('{"c": 1}')


def test_a_correction_is_brief():
    with pytest.raises(ValueError, match=r"\$\[0\]: 'x.*x' is not of type 'integer'") as caught:
        OutputSchema({"items": SMALL}).parse(json.dumps(["x" * 9999] * 99))
    assert len(str(caught.value)) < 300


def test_a_cut_off_reply_is_no_answer():
    with pytest.raises(ValueError, match="cut off"):
        OutputSchema(int).parse(AssistantMessage("12", finish_reason="length"))
