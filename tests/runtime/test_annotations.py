"""Any ordinary annotation works, as an argument and as an output type."""

import collections
import collections.abc
import dataclasses
import datetime
import enum
import ipaddress
import json
import re
import subprocess
import sys
import zoneinfo
from pathlib import Path, PurePosixPath
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import jsonschema
import msgspec
import pydantic
import pydantic.v1
import pytest
from pydantic import AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

from enfold import Agent, OutputSchema, Run, tool
from enfold._values.schema import plain
from enfold.testing import FunctionModel
from enfold_middleware import PII
from support.agents import call, results, scripted

T = TypeVar("T")


@dataclasses.dataclass
class Point:
    x: int


@dataclasses.dataclass
class Circle:
    """A round shape."""

    x: int
    radius: float
    tags: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Sum:
    terms: "list[Sum | Product | int]"
    op: Literal["+"]


@dataclasses.dataclass
class Product:
    terms: "list[Sum | Product | int]"
    op: Literal["*"]


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Job(msgspec.Struct, rename="camel", tag="job"):
    log_file: Path
    retries: int = 2


class Plain(msgspec.Struct):
    n: int


class Tree(msgspec.Struct):
    children: "list[Tree]"


class Narrow(msgspec.Struct):
    children: "Annotated[list[Narrow], Field(max_length=1)]"


class Forest(msgspec.Struct):
    tree: Tree


class Options(TypedDict):
    folder: Path
    level: NotRequired[pydantic.PositiveInt]


class Pair(NamedTuple):
    source: Path
    mode: str = "r"


class Rate(enum.Enum):
    HALF = 0.5
    FULL = 1.0


class Color(enum.Enum):
    RED = "red"


class Name(str):
    pass


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", alias_generator=to_camel)
    due_day: datetime.date
    span: tuple[int, int]
    color: Color


class Deep(BaseModel):
    city: str = Field(validation_alias=AliasPath("address", "city"))


class Handle:
    def __init__(self, name):
        self.name = name

    def __eq__(self, other):
        return self.name == other.name


class Arbitrary(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    made: Annotated[Handle, pydantic.BeforeValidator(Handle)]
    cache: Handle | None = Field(default=None)
    own: Handle = Handle("own")


class Node(BaseModel):
    children: "list[Node]"


class Old(pydantic.v1.BaseModel):
    n: int = pydantic.v1.Field(gt=0)


@pydantic.dataclasses.dataclass
class Checked:
    n: int = Field(gt=0)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Twin = pydantic.create_model("Cat", lives=(int, ...))
STRICT = {"dueDay": "2026-01-02", "span": [1, 2], "color": "red"}
LISTS = collections.defaultdict(list, a=[1])
TERMS = {"terms": [{"terms": [2, 3], "op": "*"}, 1], "op": "+"}

# The annotation, JSON that fits it, what that becomes, and JSON that does not fit.
CASES = {
    "bare list": (list, [1, "a"], [1, "a"], {}),
    "object": (list[object], [{"a": 1}], [{"a": 1}], 1),
    "path": (Path, "a/b", Path("a/b"), 1),
    "paths": (dict[Path, PurePosixPath | None], {"a": "b"}, {Path("a"): PurePosixPath("b")}, []),
    "path or paths": (Path | list[Path], ["a"], [Path("a")], [1]),
    "text or path": (str | Path, "a", "a", 1),
    "enum or text": (Color | str, "red", Color.RED, 1),
    "listed or any number": (Literal[1] | float, 2, 2.0, "a"),
    "two lists": (list[int] | list[str], ["1"], ["1"], [None]),
    "the fuller dataclass": (Point | Circle, {"x": 1, "radius": 2.0}, Circle(1, 2.0), {}),
    "the first dataclass": (Point | Circle | None, {"x": 1}, Point(1), {"x": "a"}),
    "lists of them": (list[Point] | list[Circle], [{"x": 1, "radius": 2.0}], [Circle(1, 2.0)], 1),
    "recursive union": (Sum | Product, TERMS, Sum([Product([2, 3], "*"), 1], "+"), {"terms": []}),
    "generic": (Box[Path], {"item": "a"}, Box(Path("a")), {"item": 1}),
    "struct": (Job, {"type": "job", "logFile": "a"}, Job(Path("a")), {"log_file": "a"}),
    "untagged structs": (Plain | Job, {"n": 1}, Plain(1), {}),
    "typed dict": (Options, {"folder": "a"}, {"folder": Path("a")}, {"folder": "a", "level": 0}),
    "named tuple": (Pair, ["a"], Pair(Path("a")), []),
    "float enum": (Rate, 1, Rate.FULL, True),
    "literal member": (Literal[Color.RED, 1.5], "red", Color.RED, "blue"),
    "subclass": (Name, "a", Name("a"), 1),
    "new type": (NewType("Home", Path), "a", Path("a"), 1),
    "alias": (TypeAliasType("Shape", Point | Circle), {"x": 1}, Point(1), 1),
    "deque": (collections.deque[int], [1], collections.deque([1]), ["a"]),
    "counter": (collections.Counter[str], {"a": 1}, collections.Counter("a"), {"a": "b"}),
    "default dict": (collections.defaultdict[str, list[int]], {"a": [1]}, LISTS, {"a": 1}),
    "field around a struct": (Annotated[Plain, Field(description="d")], {"n": 1}, Plain(1), {}),
    "field around a recursive struct": (
        Annotated[Tree, Field(description="d")],
        {"children": [{"children": []}]},
        Tree([Tree([])]),
        {"children": [{}]},
    ),
    "field in a recursive struct": (
        Narrow,
        {"children": [{"children": []}]},
        Narrow([Narrow([])]),
        {"children": [{"children": [{"children": []}] * 2}]},
    ),
    "field far from a recursive struct": (
        Annotated[list[Forest | None], Field(min_length=1)],
        [{"tree": {"children": []}}],
        [Forest(Tree([]))],
        [],
    ),
    "field around structs": (Annotated[list[Plain], Field(min_length=1)], [{"n": 1}], None, []),
    "field around a typed dict": (
        Annotated[Options | None, Field(description="d")],
        {"folder": "a"},
        {"folder": Path("a")},
        {"folder": "a", "level": 0},
    ),
    "iterable": (collections.abc.Iterable[int], [1], [1], ["a"]),
    "set": (set, [1], {1}, [{}]),
    "address": (ipaddress.IPv4Address, "10.0.0.1", ipaddress.IPv4Address("10.0.0.1"), "10"),
    "zone": (zoneinfo.ZoneInfo, "UTC", zoneinfo.ZoneInfo("UTC"), "Nowhere/Town"),
    "regex": (re.Pattern[str], "a+", re.compile("a+"), "("),
    "bounded paths": (Annotated[list[Path], msgspec.Meta(min_length=1)], ["a"], [Path("a")], []),
    "models": (Cat | Dog, {"kind": "dog"}, Dog(kind="dog"), {"kind": "eel"}),
    "discriminated": (list[Pet], [{"kind": "dog"}], [Dog(kind="dog")], [{}]),
    "model or text": (Cat | str | None, "a", "a", 1),
    "model or struct": (Cat | Plain, {"n": 1}, Plain(1), {}),
    "same names": (tuple[Cat, Plain, Twin], [{"kind": "cat"}, {"n": 1}, {"lives": 9}], None, []),
    "strict": (Strict, STRICT, Strict.model_validate_json(json.dumps(STRICT)), STRICT | {"a": 1}),
    "alias path": (Deep, {"city": "Oslo"}, Deep(address={"city": "Oslo"}), {}),
    "arbitrary": (Arbitrary, {"made": "a"}, Arbitrary(made="a"), {}),
    "root model": (pydantic.RootModel[list[int]], [1], pydantic.RootModel[list[int]]([1]), ["a"]),
    "recursive model": (Node, {"children": [{"children": []}]}, None, {"children": [1]}),
    "pydantic 1": (Old, {"n": 1}, Old(n=1), {"n": 0}),
    "pydantic dataclass": (Checked, {"n": 1}, Checked(1), {"n": 0}),
    "constraint": (list[pydantic.PositiveInt], [1], [1], [0]),
    "in a dataclass": (Box[pydantic.conint(lt=5)], {"item": 1}, Box(1), {"item": 5}),
    "url": (pydantic.HttpUrl, "https://a.example/", pydantic.HttpUrl("https://a.example/"), "a"),
}


def taking(kind):
    def take(x): ...

    take.__annotations__ = {"x": kind}
    return tool(take)


@pytest.mark.parametrize("name", CASES)
def test_an_annotation_as_an_argument_and_as_an_output_type(name):
    kind, good, expected, bad = CASES[name]
    made, output = taking(kind), OutputSchema(kind)
    jsonschema.validate({"x": good}, made.parameters)
    for got in (made.validate({"x": good})["x"], output.parse(json.dumps(good))):
        if expected is None:
            assert plain(got) == good
        else:
            assert (got, type(got)) == (expected, type(expected))
    with pytest.raises(ValueError, match=r"\$\.x|set|dict"):
        made.validate({"x": bad})
    with pytest.raises(ValueError, match=r"\w"):
        output.parse(json.dumps(bad))


@pytest.mark.parametrize("name", ["path", "struct", "deque", "zone", "regex", "address", "url"])
def test_such_an_output_can_be_served_as_json(name):
    _, good, expected, _ = CASES[name]
    assert plain(expected) == (good | {"retries": 2} if name == "struct" else good)


def test_the_schema_says_what_to_write():
    def schema(kind):
        return taking(kind).parameters["properties"]["x"]

    assert schema(Path) == {"type": "string"}
    assert schema(Box[datetime.datetime])["properties"]["item"]["format"] == "date-time"
    assert schema(Job)["properties"]["retries"] == {"type": "integer", "default": 2}
    assert [o.get("description") for o in schema(Point | Circle)["anyOf"]] == [None, Circle.__doc__]
    assert [*schema(Arbitrary)["properties"]] == ["made"]
    assert not jsonschema.Draft202012Validator(schema(dict[int, str])).is_valid({"a": "b"})


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("field")])
def test_the_schema_around_a_field_refuses_what_the_type_does(name):
    kind, _, _, bad = CASES[name]
    assert not jsonschema.Draft202012Validator(taking(kind).parameters).is_valid({"x": bad})


def test_pydantic_fields_beside_other_parameters():
    def search(
        schema: Annotated[int, msgspec.Meta(gt=0)],
        _plain: Plain,
        start: Annotated[int, Field(alias="from", ge=0)] = None,  # noqa: RUF013
        tags: list[str] = Field(default_factory=list, description="Labels."),  # noqa: B008
    ): ...

    made = tool(search)
    assert made.parameters["required"] == ["schema", "_plain"]
    assert made.parameters["properties"]["tags"]["description"] == "Labels."
    given = {"schema": 1, "_plain": {"n": 1}}
    assert made.validate(given) == {"schema": 1, "_plain": Plain(1), "start": None, "tags": []}
    assert made.validate(given | {"from": 2})["start"] == 2
    for bad in ({"schema": 0}, {"from": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            made.validate(given | bad)


def test_a_recursive_union_is_read_in_one_pass():
    data = 1
    for _ in range(40):
        data = {"terms": [data], "op": "*"}
    assert plain(OutputSchema(Sum | Product).parse(json.dumps(data))) == data
    with pytest.raises(ValueError, match="Expected") as caught:
        OutputSchema(Sum | Product).parse(json.dumps(data).replace("[1]", "[null]"))
    assert len(str(caught.value)) < 1000


def test_other_types_need_no_pydantic():
    program = """
import dataclasses, pathlib, sys
from enfold import OutputSchema
A, B = (dataclasses.make_dataclass(n, [(n, pathlib.Path)]) for n in "AB")
assert OutputSchema(A | B).parse('{"B": "x"}') == B(pathlib.Path("x"))
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.anyio
async def test_the_answer_to_a_pause():
    async def ask(run: Run):
        return type(run.interrupt("Which?", answer_type=Cat | Dog)).__name__

    agent = scripted(call("ask"), "ok", tools=[ask])
    [asked] = (await agent.run("go", thread_id="t")).interrupts
    assert results((await agent.resume("t", {asked.id: {"kind": "dog"}})).messages)[0].text == "Dog"


@pytest.mark.anyio
async def test_an_output_with_a_path_gets_its_private_values_back():
    model = FunctionModel(lambda request: json.dumps({"item": f"/mail/{request.messages[0].text}"}))
    guard = PII("email", strategy="reversible")
    result = await Agent(model, output_type=Box[Path], middleware=[guard]).run("ann@example.com")
    assert result.output == Box(Path("/mail/ann@example.com"))


def test_a_field_as_the_default_of_a_struct_and_a_defaultdict_that_fills_itself():
    def take(
        groups: collections.defaultdict[str, list[int]],
        plain: Plain | None = Field(None, description="Which."),  # noqa: B008
    ): ...

    made = tool(take)
    assert made.parameters["properties"]["plain"]["description"] == "Which."
    assert made.validate({"groups": {}})["groups"]["new"] == []
    assert made.validate({"groups": {}, "plain": {"n": 1}})["plain"] == Plain(1)
