"""A job that is stopped, at any moment, pays for no request twice."""

import logging
import random
import re
import sqlite3
import stat
import time
from contextlib import closing
from itertools import count

import anyio
import pytest

from enfold import (
    Agent,
    BadRequestError,
    Middleware,
    StoreError,
    StoreFormatError,
    after_model,
    task_group,
    tool,
)
from enfold.batch import BatchInput
from enfold.models._batch.api import BatchAPI
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, SimulatedProvider
from support.agents import call
from support.provider_batches import (
    batch_model,
    both_providers,
    on_trio,
    outputs,
    rows,
    run_all,
    stop_when,
    ticket_agent,
    until,
)

pytestmark = pytest.mark.anyio


class Clock(Middleware):
    async def wrap_model_call(self, request):
        yield request.replace(system_prompt=f"It is {time.time()}.")


def numbered():
    """A reply that is never the same twice."""
    numbers = count()
    return lambda body: f"reply {next(numbers)}"


@both_providers
async def test_a_batch_whose_id_was_lost_is_found_among_those_of_others(api, tmp_path):
    (other := tmp_path / "other").mkdir()
    async with SimulatedProvider(batch_faults=[None, "stall"], batch_seconds=0.3) as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path))
        stranger = Agent(batch_model(api, provider.url, other))
        await stop_when(lambda: provider.stats().batches == 1, stranger, [*"abc"])
        await stop_when(lambda: provider.stats().batches == 2, agent, rows(3))
        await stop_when(lambda: provider.stats().batches == 3, stranger, [*"def"])
        assert await outputs(agent, rows(3)) == rows(3)
        assert provider.stats().batches == 3


@both_providers
async def test_a_batch_that_never_arrived_is_sent_again(api, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    reached = anyio.Event()

    async def never_sent(self, prepared):
        reached.set()
        await anyio.sleep_forever()

    async with SimulatedProvider(batch_seconds=0.2) as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path))
        with monkeypatch.context() as patch:
            patch.setattr(BatchAPI, "create", never_sent)
            await stop_when(reached.is_set, agent, rows(3))
        stranger = Agent(batch_model(api, provider.url, other))
        await stop_when(lambda: provider.stats().batches == 1, stranger, [*"abc"])
        assert await outputs(agent, rows(3)) == rows(3)
        assert (provider.stats().batches, provider.stats().batched_again) == (2, 0)


@pytest.mark.slow
@both_providers
async def test_a_batch_that_arrives_after_the_restart_is_waited_for(api, tmp_path, monkeypatch):
    create, held = BatchAPI.create, []

    async def on_its_way(self, prepared):
        held.append((self, prepared))
        await anyio.sleep_forever()

    async with SimulatedProvider() as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path, poll_interval=0.2))
        with monkeypatch.context() as patch:
            patch.setattr(BatchAPI, "create", on_its_way)
            await stop_when(lambda: held, agent, ["hi"])
        async with task_group() as group:
            group.start_soon(outputs, agent, ["hi"])
            await anyio.sleep(0.3)
            await create(*held[0])
        assert provider.stats().batched == 1


@on_trio
async def test_tools_and_prompts_that_change_are_not_paid_for_again(tmp_path):
    async with SimulatedProvider(batch_seconds=0.1) as provider:
        model = batch_model("anthropic", provider.url, tmp_path, gather=0.1)
        agent = ticket_agent(model, tmp_path, middleware=[Clock()])
        for batches in 1, 2:
            await stop_when(lambda n=batches: provider.stats().batches >= n, agent, rows(4))
        first = await outputs(agent, rows(4))
        assert await outputs(agent, rows(4)[::-1]) == first[::-1]
        assert provider.stats().batched == 8


@on_trio
async def test_a_subagents_prompt_may_change_too(tmp_path):
    async with SimulatedProvider(batch_seconds=0.1) as provider:
        model = batch_model("chat", provider.url, tmp_path, gather=0.1)
        clerk = Agent(model, name="clerk", middleware=[Clock()]).as_tool()
        agent = Agent(model, tools=[clerk], store=SQLiteStore(tmp_path / "t.db"))
        await stop_when(lambda: provider.stats().batches >= 2, agent, rows(2))
        await outputs(agent, rows(2))
        assert provider.stats().batched == 6


@on_trio
async def test_an_agent_that_a_tool_runs_is_told_apart_by_its_prompt(tmp_path):
    """It is not stored, so nothing else says which of a tool's agents a reply is for."""

    @tool(idempotent=True)
    async def consult():
        await expert.run("Well?")

    async with SimulatedProvider(batch_seconds=0.1) as provider:
        model = batch_model("chat", provider.url, tmp_path)
        script = FunctionModel(lambda request: "ok" if request.run.step > 1 else call("consult"))
        agent = Agent(script, tools=[consult], store=SQLiteStore(tmp_path / "t.db"))
        expert = Agent(model, system_prompt="Be kind.")
        await stop_when(lambda: provider.stats().batches, agent, [BatchInput("hi", thread_id="t")])
        expert = Agent(model, system_prompt="Be blunt.")
        await agent.resume("t")
        assert provider.stats().batched == 2


@both_providers
async def test_the_record_keeps_no_reply_of_a_row_that_its_thread_has_whole(api, tmp_path):
    broken = True

    @after_model
    def check(state, run):
        if broken and state["messages"][0].text == "<row 1>":
            raise OSError("a bug")

    async with SimulatedProvider() as provider:
        model, inputs = batch_model(api, provider.url, tmp_path), [f"<{row}>" for row in rows(30)]
        agent = ticket_agent(model, tmp_path, middleware=[check])
        await run_all(agent, inputs)
        assert {*re.findall(rb"<row \d+>", model.record.read_bytes())} == {b"<row 1>"}
        broken = False
        assert len(await outputs(agent, inputs)) == 30
        assert b"<row" not in model.record.read_bytes()
        assert provider.stats().batched == 60


@on_trio
async def test_another_prompt_context_or_record_gets_no_old_answer(tmp_path):
    async with SimulatedProvider() as provider:
        model = batch_model("chat", provider.url, tmp_path)
        agent = ticket_agent(model, tmp_path)
        said = await outputs(agent, ["hi", "hi"])
        said += await outputs(agent, [BatchInput("hi", context={"tenant": 1})])
        said += await outputs(agent.replace(system_prompt="Be brief."), ["hi"])
        model.record.unlink()
        said += await outputs(agent, ["hi"])
        assert len(set(said)) == 5
        [item] = await run_all(agent, [BatchInput("hi", context=object())])
        assert "Give it a thread_id and a key" in str(item.error)


@on_trio
async def test_equal_requests_get_replies_of_their_own_and_keep_them(tmp_path):
    async with SimulatedProvider(numbered()) as provider:
        agent = Agent(batch_model("chat", provider.url, tmp_path))
        first = await outputs(agent, ["hi"] * 4, concurrency=2)
        assert len(set(first)) == 4
        assert set(await outputs(agent, ["hi"] * 5)) == {*first, "reply 4"}
        assert provider.stats().batched == 5


@both_providers
async def test_a_job_that_is_started_after_a_cancel_sends_only_the_rest(api, tmp_path, caplog):
    caplog.set_level(logging.INFO, "enfold")
    async with SimulatedProvider(faults=[None, "stall", "stall"]) as provider:
        model = batch_model(api, provider.url, tmp_path)
        await stop_when(lambda: "Sent batch" in caplog.text, Agent(model), rows(3))
        assert await model.cancel() == 1
        assert await outputs(Agent(model), rows(3)) == rows(3)
        assert provider.stats().batched == 3


@both_providers
async def test_a_batch_that_the_provider_does_not_know_is_not_sent_again(api, tmp_path, caplog):
    caplog.set_level(logging.INFO, "enfold")
    async with SimulatedProvider(faults=["stall"]) as ours, SimulatedProvider() as another:
        agent = Agent(batch_model(api, ours.url, tmp_path))
        await stop_when(lambda: "Sent batch" in caplog.text, agent, ["hi"])
        with pytest.raises(BadRequestError, match="another account's key"):
            await batch_model(api, another.url, tmp_path).ask("hi")
        assert another.stats().batches == 0


@on_trio
async def test_forget_keeps_what_no_call_has_had(tmp_path):
    async with SimulatedProvider(numbered(), batch_seconds=0.1) as provider:
        model = batch_model("chat", provider.url, tmp_path)
        await stop_when(lambda: provider.stats().batches, Agent(model), ["a", "b"])
        assert stat.S_IMODE(model.record.stat().st_mode) == 0o600
        a = await model.ask("a")
        await model.forget()
        assert {a.text, (await model.ask("b")).text} == {"reply 0", "reply 1"}
        assert (await model.ask("a")).text == "reply 2"
        await model.forget()
        assert not [*tmp_path.iterdir()]


async def test_a_record_has_one_sender(tmp_path):
    async with SimulatedProvider(faults=["stall"]) as provider:
        async with Agent(batch_model("chat", provider.url, tmp_path)).batch(["hi"]):
            await until(lambda: provider.stats().batches)
            with pytest.raises(StoreError, match="in use by another"):
                await batch_model("chat", provider.url, tmp_path).ask("hi")
        assert provider.stats().batches == 1


@on_trio
async def test_nothing_is_sent_without_a_record(tmp_path):
    record = tmp_path / "job.batches"
    async with SimulatedProvider() as provider:
        with pytest.raises(StoreError, match="No such file"):
            await batch_model("chat", provider.url, tmp_path / "missing").ask("hi")
        with closing(sqlite3.connect(record)) as db:
            db.execute("CREATE TABLE theirs (x)")
        with pytest.raises(StoreFormatError, match="a file of its own"):
            await batch_model("chat", provider.url, tmp_path).ask("hi")
        record.write_text("Some notes. " * 100)
        items = await run_all(Agent(batch_model("chat", provider.url, tmp_path)), rows(3))
        assert all(isinstance(item.error, StoreError) for item in items)
        assert record.read_text() == "Some notes. " * 100
        assert provider.stats().batches == 0


@pytest.mark.slow
@both_providers
async def test_stops_at_random_moments(api, tmp_path):
    chance = random.Random(18)
    async with SimulatedProvider(batch_seconds=0.03) as provider:
        agent = ticket_agent(batch_model(api, provider.url, tmp_path, gather=0.01), tmp_path)
        for stops in range(1, 61):
            async with agent.batch(rows(2 * stops)):
                await anyio.sleep(chance.uniform(0, 0.1))
        assert [text.partition(":")[0] for text in await outputs(agent, rows(120))] == rows(120)
        assert provider.stats().batched == 240


@on_trio
async def test_equal_rows_that_run_apart_get_replies_of_their_own(tmp_path):
    async with SimulatedProvider(batch_seconds=0.2) as provider:

        def batch(**options):
            agent = Agent(batch_model("chat", provider.url, tmp_path))
            return agent.batch(["same"] * 4, output=tmp_path / "out.jsonl", **options)

        async with batch(limit=2) as items:
            assert len([item async for item in items]) == 2
        async with batch():
            await until(lambda: provider.stats().batches == 2)
        async with batch() as items:
            assert [item.error async for item in items] == [None, None]
        assert provider.stats().batched == 4
