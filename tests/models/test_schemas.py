"""Each provider gets a schema that it takes, and JSON for that schema is accepted."""

import json
import random
from typing import Literal

import msgspec
import pytest
from jsonschema import Draft202012Validator

from enfold import Agent, OutputSchema, tool
from enfold._api.tool import ForeignTool
from enfold.models import LocalModel
from enfold.models._common.schema import fits_claude, openai_strict_schema, strict_schema
from enfold.models._common.tool_schema import tool_schema
from enfold.models._local import _engine
from support.http_server import Answer
from support.schemas import Signatures, check_strict_schema, check_tool_schema, example
from support.wire import APIS, model_for, reply

pytestmark = pytest.mark.anyio

MODELS = [(api, name) for api, (_, name) in APIS.items()]
MODELS += [("openai-chat", n) for n in ("gemini-3-flash", "kimi-k3", "qwen3", "claude-sonnet-5")]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))]
TEXT = {"type": "string"}


async def sent_schemas(server, api, name, tools):
    server.answer(Answer(reply(api, "Hello.")))
    await Agent(model_for(api, server.url, name), tools=tools).run("Hi")
    body = server.sent
    if api == "bedrock":
        return [one["toolSpec"]["inputSchema"]["json"] for one in body["toolConfig"]["tools"]]
    described = [one.get("function", one) for one in body["tools"]]
    return [one.get("input_schema") or one["parameters"] for one in described]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
async def test_random_signatures(server, seed, rich, anyio_backend):
    rng = random.Random(seed)
    signatures = Signatures(rng, rich=rich)
    tools = [tool(signatures.function()) for _ in range(20)]
    for api, name in MODELS:
        for made, schema in zip(tools, await sent_schemas(server, api, name, tools), strict=True):
            check_tool_schema(schema, name)
            # These two read some constraints only in descriptions, which `example` does not.
            guide = made.parameters if rich and name.startswith(("gemini", "kimi")) else schema
            for _ in range(5):
                args = example(rng, guide, guide)
                if guide is schema:
                    Draft202012Validator(schema).validate(args)
                assert len(made.validate(made.coerce(args))) == len(schema["properties"])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_output_types(seed):
    rng = random.Random(seed)
    signatures, enforced = Signatures(rng, rich=True), 0
    for _ in range(60):
        output = OutputSchema(signatures.type(2))
        schemas = [tool_schema(output.schema)]
        check_tool_schema(schemas[0], "gpt")
        if strict := openai_strict_schema(output.schema):
            check_strict_schema(strict, "claude" if fits_claude(output.schema) else "gpt")
            enforced += 1
            # In a strict schema, formats and bounds are only in the descriptions.
            if not any(
                f'{{\\"{start}' in json.dumps(strict) for start in ("form", "m", "ex", "un")
            ):
                schemas.append(strict)
        for schema in schemas * 3:
            answer = example(rng, schema, schema)
            Draft202012Validator(schema).validate(answer)
            output.parse(json.dumps(answer))
    assert enforced > 5


def with_x(part, **root):
    return {"type": "object", "properties": {"x": part}, **root}


def form(kind, field):
    properties = {"kind": {"const": kind}, field: TEXT}
    return {"type": "object", "properties": properties, "required": ["kind", field]}


# Schemas of the kinds that MCP servers send, each with arguments that it is meant to take.
FOREIGN = [
    ({}, {}),
    ({"type": "object", "properties": None, "required": None}, {}),
    ({"oneOf": [form("a", "url"), form("b", "text")]}, {"kind": "b", "text": "t"}),
    (with_x(TEXT, anyOf=[{"required": ["x"]}, {"required": ["y"]}]), {"x": "a"}),
    (with_x(TEXT, allOf=[{"if": {"required": ["x"]}, "then": {"required": ["y"]}}]), {}),
    ({"$ref": "#/definitions/A", "definitions": {"A": form("a", "url")}}, {"kind": "a", "url": ""}),
    (
        with_x({"type": "array"}, **{"$schema": "http://json-schema.org/draft-07/schema#"}),
        {"x": [1]},
    ),
    (with_x({"type": ["array", "null"]}), {"x": None}),
    (with_x({"type": "array", "items": [TEXT, TEXT], "additionalItems": False}), {"x": ["a", "b"]}),
    (with_x({"items": {"prefixItems": [TEXT, {}]}}), {"x": [["a", 1]]}),
    (with_x({"type": "integer", "minimum": 0, "exclusiveMinimum": True}), {"x": 1}),
    (with_x({"type": "string", "required": True, "description": None, "examples": "a"}), {"x": ""}),
    (with_x({"type": "int", "enum": []}), {"x": 1}),
    (with_x({"type": "any"}), {"x": 1}),
    (with_x("object"), {"x": {}}),
    (with_x(True), {"x": 1}),
    (with_x({"anyOf": [{"not": {}}, TEXT]}), {"x": "a"}),
    (with_x({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}), {}),
    (with_x({"enum": ["", "a", 1, None]}), {"x": ""}),
    (with_x({"type": "string", "pattern": r"\d"}), {"x": "1"}),
    (with_x({"type": "string", "pattern": r"^\p{L}+$"}), {"x": "a"}),
    (with_x({"$ref": "#", "description": "More."}), {"x": {"x": {}}}),
    (with_x({"allOf": [{"$ref": "#"}, {"$ref": "#/$defs/A"}]}, **{"$defs": {"A": {}}}), {"x": {}}),
    (with_x({"allOf": [{"$ref": "#"}], "description": "More."}), {"x": {"x": {}}}),
    (with_x({"$ref": "#/properties/x"}), {"x": 1}),
    (with_x({"anyOf": [{"$ref": "#/properties/x"}, TEXT]}), {"x": "a"}),
    (with_x({"$ref": "#/$defs/missing"}), {"x": 1}),
    ({"properties": {"properties": {"type": "object"}, "title": TEXT}}, {"title": "a"}),
]


@pytest.mark.parametrize(("api", "name"), MODELS)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_foreign_schemas(server, api, name, anyio_backend):
    before = json.dumps(FOREIGN)
    tools = [
        ForeignTool(lambda **args: None, name=f"t{n}", parameters=s)
        for n, (s, _) in enumerate(FOREIGN)
    ]
    for schema, (_, args) in zip(
        await sent_schemas(server, api, name, tools), FOREIGN, strict=True
    ):
        check_tool_schema(schema, name)
        Draft202012Validator(schema).validate(args)
        assert args.keys() <= schema["properties"].keys()
    assert json.dumps(FOREIGN) == before


def test_alternatives_at_the_root_are_still_told_and_checked():
    schema = {"anyOf": [form("a", "url"), form("b", "text")]}
    fitted = tool_schema(schema)
    assert ([*fitted["properties"]], fitted["required"]) == (["kind", "url", "text"], ["kind"])
    assert json.loads(fitted["description"])["anyOf"][1] == {
        "required": ["kind", "text"],
        "properties": {"kind": {"const": "b"}},
    }
    with pytest.raises(ValueError, match="'text' is a required property"):
        tool(lambda **args: None, name="t", parameters=schema).validate({"kind": "b", "url": ""})


def test_references_that_multiply_stay_small():
    levels = {
        f"L{n}": {"properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "abcdef"}}
        for n in range(40)
    }
    schema = with_x({"$ref": "#/$defs/L0"}, **{"$defs": levels})
    assert len(json.dumps(tool_schema(schema, "openapi"))) < 200_000


async def test_names_that_claude_refuses_reach_the_tool_as_they_were(server):
    names = ["$top", "top", "page[size]", "城市", "国家"]
    schema = {"type": "object", "properties": dict.fromkeys(names, TEXT), "required": names}
    got = []
    made = tool(lambda **args: got.append(args), name="find", parameters=schema)
    [sent] = await sent_schemas(server, "anthropic", "claude-sonnet-5", [made])
    assert "城市" in sent["properties"][sent["required"][3]]["description"]
    asked = ("1", "find", dict(zip(sent["required"], names, strict=True)))
    server.answer(Answer(reply("anthropic", calls=[asked])), Answer(reply("anthropic", "Done.")))
    await Agent(model_for("anthropic", server.url), tools=[made]).run("Hi")
    assert got == [{name: name for name in names}]


@pytest.mark.parametrize(("unions", "is_native"), [(16, True), (17, False)])
async def test_claude_answers_by_a_tool_past_its_limit_of_unions(server, unions, is_native):
    inner = msgspec.defstruct("Inner", [(f"f{n}", int | None, None) for n in range(unions - 1)])
    server.answer(Answer(reply("anthropic", '{"value": null}')))
    await Agent(model_for("anthropic", server.url), output_type=list[inner] | None).run("Hi")
    body = server.sent
    assert ("output_config" in body, "tools" in body) == (is_native, not is_native)


def test_what_openai_cannot_enforce():
    deep = TEXT
    for _ in range(11):
        deep = with_x(deep)
    many = OutputSchema(Literal[tuple(range(1001))]).schema
    either = with_x(TEXT, anyOf=[{"required": ["x"]}])
    assert [openai_strict_schema(one) for one in (deep, many, either)] == [None] * 3
    nullable = strict_schema(with_x({"type": ["string", "null"], "enum": ["a", None]}))
    assert [one["type"] for one in nullable["properties"]["x"]["anyOf"]] == ["string", "null"]


@pytest.mark.real_model
@pytest.mark.timeout(600)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_llama_cpp_takes_the_schemas(anyio_backend, monkeypatch):
    monkeypatch.setattr(_engine, "_MAX_THREADS", 1)  # more only wait for each other under load
    signatures = Signatures(random.Random(0), rich=True)
    schemas = [schema for schema, _ in FOREIGN]
    schemas += [tool(signatures.function()).parameters for _ in range(4)]
    model = LocalModel(max_tokens=1)
    async with Agent(model):
        for schema in schemas:
            made = ForeignTool(lambda **args: None, name="take", parameters=schema)
            assert (await Agent(model, tools=[made]).run("Hi")).usage.input_tokens > 0
