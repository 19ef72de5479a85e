"""Tools: their schemas, their arguments, and the calls of one reply."""

import dataclasses
import datetime
import enum
import threading
from typing import Annotated, Literal

import anyio
import msgspec
import pydantic
import pytest

from enfold import (
    Image,
    Run,
    ToolCall,
    ToolCallError,
    ToolMessage,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from support.agents import assert_valid, call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


async def result_of(function, **args):
    made = tool(function)
    return results(
        (await scripted(call(made.name, **args), "ok", tools=[made]).run("go")).messages
    )[0]


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    city (str): Which town,\n        by name.\n    days: How long.",
        "Parameters\n----------\ncity : str\n    Which town,\n    by name.\ndays\n    How long.",
        ":param city: Which town,\n    by name.\n:type city: str\n:param int days: How long.",
    ],
)
def test_the_schema_comes_from_annotations_and_the_docstring(notes):
    def forecast(city: str, run: Run, days: int = 1, unit: Literal["C", "F"] = "C"): ...

    forecast.__doc__ = f"The weather.\n\n{notes}\n\nNever guess."
    made = tool(forecast)
    assert made.description == "The weather.\n\nNever guess."
    assert made.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Which town, by name."},
            "days": {"type": "integer", "default": 1, "description": "How long."},
            "unit": {"enum": ["C", "F"], "type": "string", "default": "C"},
        },
        "required": ["city"],
        "additionalProperties": False,
    }


class Size(enum.Enum):
    BIG = "big"


class Address(pydantic.BaseModel):
    zip: int = pydantic.Field(gt=0)


class Person(pydantic.BaseModel):
    home: Address


@dataclasses.dataclass
class Tree:
    title: str
    children: "list[Tree]"


async def test_arguments_arrive_as_their_types():
    got = []

    async def book(day: datetime.date, size: Size, people: list[Person], tree: Tree):
        got.extend([day, size, people, tree])

    tree = {"title": "a", "children": [{"title": "b", "children": []}]}
    await result_of(book, day="2026-01-02", size="big", people=[{"home": {"zip": 1}}], tree=tree)
    people = [Person(home=Address(zip=1))]
    assert got == [datetime.date(2026, 1, 2), Size.BIG, people, Tree("a", [Tree("b", [])])]
    schema = tool(book).parameters
    assert schema["properties"]["people"]["items"]["properties"]["home"]["required"] == ["zip"]
    assert [*schema["$defs"]] == ["Tree"]
    assert [*schema["$defs"]["Tree"]["properties"]] == ["title", "children"]


async def by_msgspec(n: Annotated[int, msgspec.Meta(gt=0)]): ...
async def by_annotated_field(n: Annotated[int, pydantic.Field(gt=0)]): ...
async def by_default_field(n: int = pydantic.Field(gt=0)): ...


@pytest.mark.parametrize("function", [by_msgspec, by_annotated_field, by_default_field])
@pytest.mark.parametrize("args", [{}, {"n": 0}, {"n": "many"}, {"n": 1, "extra": 2}])
async def test_invalid_arguments_go_back_to_the_model(function, args):
    assert not (await result_of(function, n=1)).is_error
    result = await result_of(function, **args)
    assert result.is_error
    assert "was not run" in result.text


@pytest.mark.parametrize(
    ("bad", "hint"),
    [(call("ecko"), "The tools are: echo"), (ToolCall("1", "echo", broken_args="{"), "not a JSON")],
)
async def test_corrections_are_bounded(bad, hint):
    good = call("echo", text="a")
    agent = scripted(bad, bad, good, bad, bad, "ok", tools=[echo], max_corrections=2)
    assert hint in results((await agent.run("go")).messages)[0].text
    agent = scripted(bad, bad, bad, "ok", tools=[echo], max_corrections=2)
    with pytest.raises(ToolCallError, match=hint):
        await agent.run("go", thread_id="t")
    assert (await agent.resume("t")).output == "ok"


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("text", "text"),
        ("a\udcffb", "a?b"),
        ({"é": [1, None]}, '{"é":[1,null]}'),
        (Address(zip=3), '{"zip":3}'),
        ({(1, 2): 3}, '{"(1, 2)":3}'),
        (Image("data:x"), (Image("data:x"),)),
        (ToolMessage("own"), "own"),
    ],
)
async def test_what_a_tool_returns_becomes_a_message(value, content):
    async def give():
        return value

    assert await result_of(give) == ToolMessage(content, "1", name="give")


async def test_a_sync_tool_runs_in_a_thread():
    def where():
        return str(threading.get_ident())

    assert (await result_of(where)).text != str(threading.get_ident())


def test_functions_that_cannot_be_tools():
    def variadic(*things): ...
    def opaque(lock: threading.Event): ...
    def yields():
        yield

    for function, remedy in [(variadic, "named"), (opaque, "JSON"), (yields, "Return")]:
        with pytest.raises(TypeError, match=rf"test_tools.py.*{remedy}"):
            tool(function)
    with pytest.raises(ValueError, match="name="):
        tool(lambda: None)


async def test_a_method_is_a_tool_of_its_instance():
    class Counter:
        count = 0

        @tool
        async def bump(self, by: int):
            self.count += by

    counter = Counter()
    await scripted(call("bump", by=2), "ok", tools=[counter.bump]).run("go")
    assert (counter.count, Counter.count) == (2, 0)


async def test_calls_overlap_under_the_cap_and_keep_their_order():
    running, peak, full = set(), [], anyio.Event()

    async def work(n: int):
        running.add(n)
        peak.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        await anyio.sleep(0.001 * (8 - n))
        running.remove(n)
        return n

    calls = [call("work", str(n), n=n) for n in range(8)]
    result = await scripted(calls, "ok", tools=[work], max_parallel_tools=3).run("go")
    assert (texts(results(result.messages)), max(peak)) == ([*"01234567"], 3)


async def test_a_run_alone_tool_overlaps_nothing():
    log = []

    async def work(n: int):
        log.append(n)
        await anyio.sleep(0.002)
        log.append(n)

    names = ["work", "work", "alone", "work"]
    calls = [call(name, str(n), n=n) for n, name in enumerate(names)]
    await scripted(calls, "ok", tools=[work, tool(work, name="alone", run_alone=True)]).run("go")
    assert (sorted(log[:4]), log[4:]) == ([0, 0, 1, 1], [2, 2, 3, 3])


async def test_an_exception_ends_the_run_unwrapped_and_cancels_the_siblings():
    log, started = [], anyio.Event()

    async def wait():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            log.append("cancelled")

    async def boom():
        await started.wait()
        raise KeyError

    agent = scripted([call("wait"), call("boom", "2"), call("boom", "3")], tools=[wait, boom])
    with pytest.raises(KeyError):
        await agent.run("go")
    assert log == ["cancelled"]


async def test_return_direct_needs_every_call_to_be_direct_and_good():
    direct = echo.replace(name="direct", return_direct=True)
    script = [
        [call("direct", text="a"), call("echo", "2", text="b")],
        call("direct"),
        call("direct", text="c"),
    ]
    assert (await scripted(*script, tools=[echo, direct]).run("go")).output == "c"


async def test_repeated_and_empty_ids_are_told_apart():
    calls = [call("echo", id, text=text) for id, text in [("x", "a"), ("x", "b"), ("", "c")]]
    result = await scripted(calls, calls, "ok", tools=[echo]).run("go", thread_id="t")
    assert_valid(result.messages)
    assert texts(results(result.messages)) == [*"abcabc"]
    assert len({r.tool_call_id for r in results(result.messages)[:3]} - {""}) == 3


async def test_hooks_can_offer_a_tool_and_redirect_a_call():
    async def shout(text: str):
        return text.upper()

    @wrap_model_call
    async def offer(request):
        yield request.replace(tools=[*request.tools, tool(shout)])

    @wrap_tool_call
    async def redirect(request):
        yield request.replace(tool_call=request.tool_call.replace(name="shout"))

    agent = scripted(call("echo", text="a"), "ok", tools=[echo], middleware=[offer, redirect])
    assert texts(results((await agent.run("go")).messages)) == ["A"]
