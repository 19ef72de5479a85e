"""A tool's result reaches the model whole, or is an error."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import math
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import anyio
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest

from enfold import Image, ToolMessage, tool, with_middleware, wrap_tool_call
from enfold._values import tool_result
from enfold_middleware import Cache
from support.agents import call, scripted

pytestmark = pytest.mark.anyio


class Order:
    total = 42


class Level(enum.Enum):
    HIGH = 3


@dataclasses.dataclass
class Box:
    held: Any


class Loose(pydantic.BaseModel):
    held: Any = None
    score: float = 0


class Lazy(pydantic.BaseModel):
    items: Iterable[int]


@pytest.fixture(params=["async", "sync"])
def returning(request):
    async def result_of(value):
        async def give():
            return value

        made = tool(give if request.param == "async" else lambda: value, name="give")
        result = await scripted(call("give"), "ok", tools=[made]).run("go", thread_id="t")
        return result.messages[2]

    return result_of


DAY = "2026-01-02T00:00:00"
CITIES = pd.DataFrame({"city": ["Oslo", "Rome"], "year": [1, 2], "n": [1.5, None]})
ROWS = [{"city": "Oslo", "year": 1, "n": 1.5}, {"city": "Rome", "year": 2, "n": None}]
WHOLE = {
    "array": (lambda: np.arange(2000).reshape(2, -1), [[*range(1000)], [*range(1000, 2000)]]),
    "scalars": (
        lambda: [np.int64(3), np.bool_(0), np.float64(1), np.str_("a")],
        [3, False, 1, "a"],
    ),
    "masked": (lambda: np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "times": (lambda: np.array([DAY], "datetime64[ns]"), [f"{DAY}.000000000"]),
    "fields": (lambda: np.array([(1, 2)], [("a", "i4"), ("b", "f4")]), [{"a": 1, "b": 2}]),
    "frame": (lambda: CITIES, ROWS),
    "long frame": (lambda: pd.DataFrame({"n": range(999)}), [{"n": n} for n in range(999)]),
    "named index": (lambda: CITIES.set_index(["city", "year"]), ROWS),
    "labels": (lambda: pd.DataFrame({"n": [1]}, index=[2026]), [{"index": 2026, "n": 1}]),
    "twin columns": (
        lambda: CITIES[["year", "year"]],
        {"columns": ["year"] * 2, "rows": [[1, 1], [2, 2]]},
    ),
    "no rows": (lambda: CITIES[:0], {"columns": ["city", "year", "n"], "rows": []}),
    "series": (lambda: CITIES["n"], [1.5, None]),
    "labelled series": (lambda: CITIES.groupby("city")["year"].sum(), {"Oslo": 1, "Rome": 2}),
    "twin labels": (lambda: pd.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
    "pandas scalars": (lambda: [pd.Timestamp(DAY), pd.NaT, pd.NA], [DAY, None, None]),
    "polars": (lambda: [pl.DataFrame(ROWS), pl.Series([1, None])], [ROWS, [1, None]]),
    "iterators": (
        lambda: {"a": map(int, "12"), "b": (range(n) for n in (1, 2))},
        {"a": [1, 2], "b": [[0], [0, 1]]},
    ),
    "collections": (
        lambda: [{1}, collections.deque([2]), {"a": 3}.values(), array.array("i", [4])],
        [[1], [2], [3], [4]],
    ),
    "textual": (
        lambda: [
            PurePosixPath("/a"),
            decimal.Decimal("0.10"),
            fractions.Fraction(1, 3),
            ipaddress.ip_address("::1"),
        ],
        ["/a", "0.10", "1/3", "::1"],
    ),
    "bytes": (lambda: [b"caf\xc3\xa9", b"\xff"], ["café", {"base64": "/w=="}]),
    "not finite": (lambda: [math.nan, np.array([-math.inf]), None], ["NaN", ["-Infinity"], None]),
    "keys": (
        lambda: {np.int64(1): 1, None: 2, Level.HIGH: 3, datetime.date(2026, 1, 2): 4},
        {"1": 1, "null": 2, "3": 3, DAY[:10]: 4},
    ),
    "twin keys": (lambda: {1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    "surrogate": (lambda: {"caf\udce9": ["\udce9"]}, {"caf?": ["?"]}),
    "dataclass": (
        lambda: Box({(1, 2): iter([np.int8(1), math.inf])}),
        {"held": {"(1, 2)": [1, "Infinity"]}},
    ),
    "pydantic": (
        lambda: Loose(held=np.arange(2), score=math.inf),
        {"held": [0, 1], "score": "Infinity"},
    ),
}


@pytest.mark.parametrize("name", WHOLE)
async def test_a_result_arrives_whole(returning, name):
    make, expected = WHOLE[name]
    result = await returning(make())
    assert not result.is_error, result.text
    assert json.loads(result.text) == expected


async def test_text_and_images_stay_as_they_are(returning):
    image = Image("data:x")
    assert (await returning(b"out")).text == "out"
    assert (await returning(iter(["a", image, {"n": 1}]))).content == ("a", image, '{"n":1}')
    broken = ToolMessage(["caf\udce9", image], is_error=True)
    assert await returning(broken) == ToolMessage(["caf?", image], "1", True, "give")


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (Order, "Order"),
        (lambda: {"rows": [Box(Order())]}, "Order"),
        (lambda: pd.DataFrame({"a": [Order()]}), "Order"),
        (lambda: pl.LazyFrame(ROWS), "LazyFrame"),
        (circular, "contains itself"),
        (lambda: map(int, ["1", "secret"]), "ValueError"),
        (itertools.count, "had not ended"),
        (lambda: range(10**18), "had not ended"),
        (lambda: Lazy(items=itertools.count()), "had not ended"),
        (lambda: itertools.repeat("x" * 10**6), "after 32 items"),
    ],
)
async def test_anything_else_is_an_error_that_says_the_tool_ran(
    returning, monkeypatch, make, named
):
    monkeypatch.setattr(tool_result, "MAX_ITEMS", 1000)
    result = await returning(make())
    assert result.is_error
    assert "give did run" in result.text
    assert named in result.text
    assert "secret" not in result.text


async def test_a_slow_endless_generator_lets_the_loop_turn_and_is_closed(returning, monkeypatch):
    monkeypatch.setattr(tool_result, "MAX_SECONDS", 0.2)
    ticks, seen, closed = [], set(), threading.Event()

    def endless():
        try:
            while True:
                time.sleep(0.001)
                yield seen.add(len(ticks))
        finally:
            closed.set()

    async def tick():
        while True:
            ticks.append(await anyio.sleep(0.001))

    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        result = await returning(endless())
        group.cancel_scope.cancel()
    assert (result.is_error, closed.is_set()) == (True, True)
    assert len(seen) > 1


async def test_an_async_tool_may_return_what_belongs_to_the_loop():
    async def numbers():
        yield await anyio.sleep(0.001) or 1

    async def query():
        return [db.execute("SELECT 7 AS n"), numbers()]

    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    result = await scripted(call("query"), "ok", tools=[query]).run("go")
    db.close()
    assert result.messages[2].text == '[[{"n":7}],[1]]'


@pytest.mark.parametrize(
    "make",
    [
        Order,
        circular,
        lambda: np.arange(3),
        lambda: CITIES.copy(),
        lambda: iter([1]),
        lambda: [math.nan],
        lambda: {1: "a"},
        lambda: {"pair": (1, 2)},
        lambda: [Order(), Image("data:x")],
        lambda: Box(1),
        lambda: "".join(["caf", "\udce9"]),
    ],
)
async def test_a_function_returns_its_own_value_and_no_lossy_copy_is_cached(make):
    made = []

    @with_middleware(Cache())
    async def get():
        made.append(make())
        return made[-1]

    assert await get() is made[0]
    assert await get() is made[1]


async def test_a_value_that_reads_back_as_declared_is_cached():
    calls = []

    @with_middleware(Cache())
    async def get() -> tuple[Loose, bytes, set[int]]:
        calls.append(1)
        return Loose(held=1), b"\xff", {2}

    assert await get() == await get() == (Loose(held=1), b"\xff", {2})
    assert calls == [1]


async def test_hooks_see_what_they_can_of_a_functions_value_and_consume_nothing():
    seen = []

    @wrap_tool_call
    async def watch(request):
        result = yield request
        seen.append((result.is_error, json.loads(result.text)))

    @with_middleware(watch)
    async def get():
        return Lazy(items=iter([3])), (n for n in (1, 2)), np.arange(2), Order()

    lazy, numbers, *_ = await get()
    assert ([*lazy.items], [*numbers]) == ([3], [1, 2])
    [(is_error, shown)] = seen
    assert (is_error, shown[1:]) == (False, ["<generator>", [0, 1], "<Order>"])


def test_no_heavy_library_is_imported():
    program = """
import sys, anyio
from enfold import Agent, ToolCall, with_middleware
from enfold.testing import ScriptedModel

@with_middleware()
async def give(n: int):
    return [object(), range(n)]

model = ScriptedModel([ToolCall("1", "give", {"n": 1}), "[1]"], native_output=True)
anyio.run(Agent(model, tools=[give], output_type=list[int]).run, "go")
print(*sys.modules.keys() & {"numpy", "pandas", "polars", "pydantic", "jsonschema"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
