"""Random tool signatures, random JSON for a schema, and the providers' rules for schemas."""

import collections
import dataclasses
import datetime
import enum
import inspect
import itertools
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict, Union

import msgspec
import pydantic
from jsonschema import Draft202012Validator


@dataclasses.dataclass
class Folder:
    path: Path
    folders: "list[Folder]"


class Comment(pydantic.BaseModel):
    reply: "Comment | None" = None


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


# Of these, a schema that keeps only the commonest keywords says everything.
SIMPLE = [str, int, float, bool, Path, Size, Literal["a", "b"], Any, list, dict, object]
SIMPLE += [Annotated[int, msgspec.Meta(ge=2, le=9)], Annotated[str, pydantic.Field(max_length=3)]]
RICH = [datetime.date, datetime.datetime, datetime.time, uuid.UUID, Literal[1, "x", None], Folder]
RICH += [Comment, pydantic.PositiveInt, Literal[""], set[int], dict[int, bool], tuple]
TEXTS = {
    "date": "2026-02-28",
    "date-time": "2026-02-28T10:00:00Z",
    "time": "10:00:00Z",
    "uuid": str(uuid.UUID(int=7)),
}


class Signatures:
    def __init__(self, rng, *, rich):
        self.rng, self.rich, self.numbers = rng, rich, itertools.count()

    def function(self):
        def take(**args): ...

        names = self.rng.sample(["a", "b", "type", "properties", "json", "城市"], 3)
        take.__annotations__ = {name: self.type(3) for name in names[: self.rng.randrange(4)]}
        defaults = [inspect.Parameter.empty] * 3 + [None]
        take.__signature__ = inspect.Signature(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=self.rng.choice(defaults)
            )
            for name in take.__annotations__
        )
        take.__name__ = f"take_{next(self.numbers)}"
        return take

    def type(self, depth):
        rng = self.rng
        if not depth or rng.random() < 0.25:
            return rng.choice(SIMPLE + RICH * self.rich)
        a, b = self.type(depth - 1), self.type(depth - 1)
        name = rng.choice(["Item", "Thing"])  # different classes may have one name
        makers = [
            lambda: list[a],
            lambda: tuple[a, ...],
            lambda: collections.deque[a],
            lambda: Union[a, None],  # noqa: UP007
            lambda: Union[a, b],  # noqa: UP007
            lambda: dataclasses.make_dataclass(name, [("items", a), ("title", b)]),
            lambda: msgspec.defstruct(name, [("first_one", a), ("b", b)], rename="camel"),
            lambda: TypedDict(name, {"a": a, "required": NotRequired[b]}),
            self.model,
            self.tagged_models,
        ]
        if self.rich:
            makers += [lambda: tuple[a, b], lambda: dict[str, a]]
            makers += [lambda: NamedTuple(name, [("a", a), ("b", b)])]
        return rng.choice(makers)()

    def model(self, **more):
        rng = self.rng
        config = {"strict": rng.random() < 0.5, "extra": rng.choice(["ignore", "forbid", "allow"])}
        config["alias_generator"] = rng.choice([None, str.title]) if not more else None
        kinds = [int, str, Size, Path, list[float], *[datetime.date, tuple[int, str]] * self.rich]
        fields = {"a": (rng.choice(kinds), ...), "b": (rng.choice(kinds) | None, None)}
        return pydantic.create_model("Item", __config__=config, **fields, **more)

    def tagged_models(self):
        a, b = (self.model(kind=(Literal[tag], ...)) for tag in "ab")
        return Annotated[a | b, pydantic.Field(discriminator="kind")]


def example(rng, schema, root, depth=0):
    """Random JSON for a schema."""

    def inner(part):
        return example(rng, part, root, depth + 1)

    if schema is True or not schema.keys() & {"type", "enum", "const", "anyOf", "oneOf", "$ref"}:
        return rng.choice([1, "[1]", 2.5, True])
    if "$ref" in schema:
        return inner(root["$defs"][schema["$ref"].rpartition("/")[2]])
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return inner(options[-1] if depth > 12 else rng.choice(options))
    match schema["type"]:
        case "object":
            properties, required = schema.get("properties", {}), schema.get("required", ())
            chosen = [name for name in properties if name in required or rng.random() < 0.5]
            value = {name: inner(properties[name]) for name in chosen}
            if not properties and (other := schema.get("additionalProperties")):
                value["7" if "propertyNames" in schema else "key"] = inner(other)
            return value
        case "array" if "prefixItems" in schema:
            return [*map(inner, schema["prefixItems"])]
        case "array":
            most = 0 if depth > 8 else 1 if schema.get("uniqueItems") else 2
            return [inner(schema.get("items", True)) for _ in range(rng.randint(0, most))]
        case "string":
            return TEXTS.get(schema.get("format")) or rng.choice(["", "3", "[1]", "中文"])
        case "integer":
            return rng.choice([int, float])(rng.randint(schema.get("minimum", 1), 9))
        case kind:
            return rng.choice({"number": [1, -0.5], "boolean": [True, False], "null": [None]}[kind])


def nodes(schema):
    yield schema
    assert isinstance(schema, dict), "llama.cpp and Kimi refuse a boolean for a schema"
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(key, ())
    inner += [schema[key] for key in ("items", "not") if key in schema]
    if isinstance(schema.get("additionalProperties"), dict):
        inner.append(schema["additionalProperties"])
    for part in inner:
        yield from nodes(part)


GEMINI = {"type", "description", "default", "enum", "items", "properties", "required", "anyOf"}
GEMINI |= {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "pattern"}
STRICT = {"type", "description", "title", "enum", "const", "items", "anyOf", "$ref", "$defs"}
STRICT |= {"properties", "required", "additionalProperties"}


def check_tool_schema(schema, model_name):
    """The rules behind the errors that users of each provider have reported."""
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object" and "properties" in schema
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref", "$schema"}
    if "claude" in model_name:
        assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"])
    for node in nodes(schema):
        assert "items" in node or "array" not in node.get("type", ())
        assert "$ref" not in node or node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        if "gemini" in model_name or "kimi" in model_name:
            assert node.keys() <= GEMINI
            assert node.keys() == {"anyOf"} or (
                isinstance(node["type"], str) and "anyOf" not in node
            )
            assert "enum" not in node or (node["type"] == "string" and "" not in node["enum"])
            assert {*node.get("required", ())} <= node.get("properties", {}).keys()
        if "qwen" in model_name and "Root" in schema.get("$defs", ()):
            assert "allOf" not in node
        if "qwen" in model_name and "pattern" in node:
            assert re.fullmatch(r"\^.*\$", node["pattern"]) and "\\d" not in node["pattern"]


def check_strict_schema(schema, model_name):
    check_tool_schema(schema, "")
    for node in nodes(schema):
        assert node.keys() <= STRICT and node.keys() & {"type", "anyOf", "$ref"}
        assert "$ref" not in node or len(node) == 1
        if "object" in node.get("type", ()):
            assert (node["required"], node["additionalProperties"]) == (
                [*node["properties"]],
                False,
            )
    if "claude" in model_name:
        assert sum("anyOf" in node for node in nodes(schema)) <= 16
