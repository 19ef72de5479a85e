"""`agent.batch` over tables, with an output to resume from, and under a cap."""

import asyncio
import json
from dataclasses import dataclass

import anyio
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from enfold import Agent, AssistantMessage, Usage
from enfold.batch import BatchError, BatchInput, CapReachedError, RowError
from enfold.testing import FunctionModel

pytestmark = pytest.mark.anyio

KINDS = pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])


@pytest.fixture
def calls():
    return []


@pytest.fixture
def agent(calls):
    async def answer(request):
        calls.append(text := request.messages[-1].text)
        if text == "hang":
            await anyio.sleep_forever()
        return AssistantMessage(text.upper(), usage=Usage(6, 4))

    return Agent(FunctionModel(answer))


def column(table, name):
    return pa.table(table)[name].to_pylist()


async def collect(batch):
    async with batch as items:
        return [item async for item in items]


@KINDS
async def test_a_table_comes_back_as_the_same_kind(agent, kind):
    given = kind({"text": ["a", None, "c"], "n": [1, 2, 3]})
    table = await agent.batch(given, prompt="{text}").table()
    assert type(table) is type(given)
    assert pa.table(table).column_names[:5] == ["text", "n", "output", "status", "error"]
    assert column(table, "output") == ["A", None, "C"]
    assert column(table, "error")[1] == "RowError: the table, row 1: text is empty."
    assert pa.table(given).column_names == ["text", "n"]


@KINDS
async def test_a_table_without_rows_has_the_columns(agent, kind):
    table = await agent.batch(kind({"input": []})).table()
    assert column(table, "output") == []


@KINDS
async def test_the_fields_of_a_structured_answer_are_columns(kind):
    @dataclass
    class Answer:
        label: str
        score: float | int
        any: int | str

    answers = {"a": ["x", 1, 1], "b": ["y", 0.5, "two"]}

    def answer(request):
        values = answers[request.messages[0].text]
        return json.dumps(dict(zip(["label", "score", "any"], values, strict=True)))

    agent = Agent(FunctionModel(answer), output_type=Answer)
    table = await agent.batch(kind({"input": ["a", "b"], "label": ["p", "q"]})).table()
    found = [[*table[name]] for name in ("label", "result_label", "score", "any")]
    found = [[str(value) for value in values] for values in found]
    assert found == [["p", "q"], ["x", "y"], ["1.0", "0.5"], ["1", "two"]]


async def test_a_frame_keeps_its_index_and_items_have_positions_and_ids(agent):
    given = pd.DataFrame({"input": ["a", "", "c"], "sku": ["x", "y", "z"]}, index=[9, 9, 2])
    async with agent.batch(given, id_column="sku", ordered=True) as items:
        found = [(item.index, item.tag, type(item.error)) async for item in items]
    assert found == [(0, "x", type(None)), (1, "y", RowError), (2, "z", type(None))]
    table = await items.table()
    assert [*table["status"].items()] == [(9, "done"), (9, "failed"), (2, "done")]


async def test_a_wrong_column_or_a_lazy_frame_is_refused(agent, calls):
    with pytest.raises(BatchError, match=r"no field 'input'.*'text'"):
        await agent.batch(pd.DataFrame({"text": ["a"]})).table()
    with pytest.raises(TypeError, match="Collect"):
        agent.batch(pl.LazyFrame({"input": ["a"]}))
    with pytest.raises(TypeError, match="pandas, Polars or Arrow"):
        await agent.batch(["a"]).table()
    assert not calls


async def test_rows_that_cannot_run_do_not_stop_the_batch(agent):
    given = pl.DataFrame({"input": [None] * 50 + ["a"]})
    table = await agent.batch(given, max_failure_rate=0.5).table()
    assert table["output"][-1] == "A"


async def test_with_an_output_only_new_rows_run(agent, calls, tmp_path):
    output = tmp_path / "out.parquet"
    await agent.batch(pl.DataFrame({"input": ["a", "b"]}), output=output).table()
    table = await agent.batch(pl.DataFrame({"input": ["c", "b", "a"]}), output=output).table()
    assert table["output"].to_list() == ["C", "B", "A"]
    assert table.equals(pl.read_parquet(output))
    assert sorted(calls) == ["a", "b", "c"]
    with pytest.raises(BatchError, match="system prompt was not given, and now it is 'Be brief'"):
        await agent.replace(system_prompt="Be brief").batch(table, output=output).table()


async def test_results_of_another_model_are_kept_with_a_warning(agent, tmp_path):
    given, output = pl.DataFrame({"input": ["a", "b"]}), tmp_path / "out.jsonl"
    await agent.batch(given, output=output, limit=1).table()
    other = FunctionModel(lambda request: "other")
    other.name = "other"
    with pytest.warns(UserWarning, match="1 result.* of another model"):
        table = await agent.replace(model=other).batch(given, output=output).table()
    assert table["model"].to_list() == [agent.model.id, other.id]


async def test_any_inputs_can_be_resumed(agent, calls, tmp_path):
    output = tmp_path / "out.jsonl"
    inputs = ["a", {"role": "user", "content": "b"}, BatchInput("c", context={"n": 1}, tag="mine")]
    items = await collect(agent.batch(iter(inputs), output=output, ordered=True))
    assert [item.tag for item in items] == [0, 1, "mine"]
    [item] = await collect(agent.batch([*inputs, "d"], output=output))
    assert (item.index, item.result.output) == (3, "D")
    assert len(calls) == 4


async def test_an_interrupted_cell_keeps_its_results_and_frees_the_output(agent, calls, tmp_path):
    output, rows = tmp_path / "out.csv", [{"text": text} for text in ("hang", "a", "b")]
    with anyio.CancelScope() as scope:
        async with agent.batch(rows, prompt="{text}", output=output) as items:
            await anext(items)
            await anext(items)
            scope.cancel()
            await anext(items)
    assert [*pd.read_csv(output)["status"]] == ["pending", "done", "done"]
    assert await collect(agent.batch(rows[1:], prompt="{text}", output=output)) == []


def test_a_notebooks_interrupt_keeps_what_had_finished(agent, calls, tmp_path):
    """Jupyter cancels the cell's task natively, which no shield of anyio's stops."""
    given, output = pd.DataFrame({"input": ["a", "hang"]}), tmp_path / "out.csv"

    async def cell():
        task = asyncio.create_task(agent.batch(given, output=output).table())
        while len(calls) < 2:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return await agent.batch(given[:1], output=output).table()

    assert [*asyncio.run(cell())["output"]] == ["A"]
    assert calls == ["a", "hang"]


async def test_a_cap_stops_any_batch_after_the_items_that_ran(agent, calls):
    seen = []
    with pytest.raises(CapReachedError, match="raise max_cost"):
        async with agent.batch(["a"] * 100, max_cost=5, price=lambda model, usage: 0.5) as items:
            async for item in items:
                seen.append(item)
    assert len(seen) == len(calls) == 10
    with pytest.raises(ValueError, match="which is unknown"):
        agent.batch(["a"], max_cost=5)
    with pytest.raises(CapReachedError, match="price is unknown"):
        await collect(agent.batch(["a"] * 9, max_cost=5, price=lambda model, usage: None))


async def test_a_cap_counts_earlier_runs_and_still_gives_the_table(agent, calls, tmp_path):
    given = pd.DataFrame({"input": [*"abcde"]})
    for budget, done in [(20, 2), (20, 2), (40, 4)]:
        with pytest.warns(UserWarning, match="raise token_budget"):
            batch = agent.batch(given, output=tmp_path / "out.jsonl", token_budget=budget)
            table = await batch.table()
        assert [*table["status"]] == ["done"] * done + ["pending"] * (5 - done)
        assert len(calls) == done


async def test_costs_and_caps_use_the_price_list(tmp_path):
    reply = AssistantMessage("ok", usage=Usage(100_000, 0))  # It costs $0.25.
    model = FunctionModel(lambda request: reply, name="gpt-4o")
    model.provider = "openai"
    agent, rows = Agent(model), pd.DataFrame({"input": [*"abcdefgh"]})
    table = await agent.batch(rows, output=tmp_path / "o.csv", limit=2).table()
    assert [*table["cost"][:2]] == [0.25, 0.25]
    with pytest.warns(UserWarning, match="cap of"):
        table = await agent.batch(rows, output=tmp_path / "o.csv", max_cost=1).table()
    assert [*table["status"]] == ["done"] * 4 + ["pending"] * 4
    with pytest.raises(CapReachedError, match="cap of"):
        await collect(agent.batch(["a"] * 8, max_cost=1))
