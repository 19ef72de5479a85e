"""Batches on a real Dask cluster on loopback."""

import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
import types

import anyio
import httpx2
import pytest
from fastapi import FastAPI

from enfold import Agent, AuthError, middleware_scope
from enfold.batch import BatchError, BatchInput, IncompleteError, WorkerLostError
from enfold.models import OpenAIChat
from enfold.serve import add_routes
from enfold.stores import open_store
from enfold.testing import FunctionModel, SimulatedProvider
from enfold_middleware import RateLimit
from support import batch_agents
from support.agents import on_asyncio
from support.batch_agents import Quota, agent
from support.http_server import Answer, Server
from support.postgres import running_postgres
from support.wire import reply

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
pytestmark = [pytest.mark.anyio, pytest.mark.xdist_group("dask")]


def local_cluster(workers, processes=True, **scheduler):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", **scheduler},
        silence_logs=logging.CRITICAL,
    )


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def collect(client):
    async def run(inputs, agent=agent, **options):
        async with agent.batch(inputs, scheduler=client, workers=2, **options) as items:
            return [item async for item in items]

    return run


def shares(client):
    def count():
        return sum(thread.name == "enfold batch" for thread in threading.enumerate())

    return sum(client.run(count).values())


async def until(condition):
    with anyio.fail_after(40):
        while not condition():
            await anyio.sleep(0.05)


async def test_items_errors_and_tags_come_back(collect):
    lock = threading.Lock()
    inputs = [BatchInput("a", tag=lock), "fail", "odd", BatchInput("b", context=lock), "hang"]
    good, failed, odd, stuck, slow = await collect(inputs, ordered=True, timeout=1)
    assert (good.result.output, good.usage.total_tokens, good.tag) == ("A", 10, lock)
    assert isinstance(failed.error, AuthError)
    assert "batch_agents.py" in failed.error.__notes__[0]
    assert str(odd.error) == "OddError: 1 and 2"
    assert "cannot be pickled" in str(stuck.error)
    assert isinstance(slow.error, TimeoutError)


async def test_leaving_ends_the_workers_runs(client):
    async with agent.batch(["hang"] * 5 + ["a"], scheduler=client.scheduler.address) as items:
        assert (await anext(items)).index == 5
        assert shares(client)
    await until(lambda: not shares(client))


@on_asyncio
async def test_limits_are_divided_wherever_they_stand(collect):
    bound = agent.replace(model=agent.model.with_middleware(Quota(10)))
    for limited in (agent.with_middleware(Quota(10)), bound):
        assert (await collect(["a"], limited))[0].result.output == "5"
    with middleware_scope(Quota(10)):
        assert (await collect(["a"]))[0].result.output == "5"


@on_asyncio
async def test_a_used_rate_limit_travels_and_is_divided(collect):
    async with SimulatedProvider(latency=0.05) as provider:
        limited = Agent(provider.model(), middleware=[RateLimit(max_concurrent=2)])
        await limited.run("first")
        items = await collect(["a"] * 16, limited)
        assert [item.result.output for item in items] == ["a"] * 16
        assert provider.stats().peak_in_flight <= 2


@on_asyncio
async def test_workers_get_only_a_key_that_was_given_in_code(collect, client, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "the-senders")
    with Server() as server:
        server.answer(lambda seen: Answer(reply("openai-chat", seen.headers["authorization"])))

        async def sent(**options):
            model = OpenAIChat("m", provider="groq", base_url=server.url, **options)
            return (await collect(["a"], Agent(model)))[0].result.output

        with pytest.raises(BatchError, match="Set GROQ_API_KEY there, or pass api_key="):
            await sent()
        assert not server.requests
        assert await sent(api_key="given") == "Bearer given"
        client.run(lambda: os.environ.update(GROQ_API_KEY="own"))
        try:
            assert await sent() == "Bearer own"
        finally:
            client.run(lambda: os.environ.pop("GROQ_API_KEY"))


@on_asyncio
async def test_an_agent_that_cannot_be_pickled_is_built_on_the_worker(collect):
    with pytest.raises(BatchError, match="build="):
        await collect(["a"], batch_agents.locked())
    assert (await collect(["a"], build=batch_agents.locked))[0].result.output == "False"
    with pytest.raises(BatchError, match="LookupError: no such setting"):
        await collect(["a"], build=batch_agents.broken)


@on_asyncio
async def test_a_worker_gives_up_its_share_when_the_client_goes_silent(client):
    def set_lease(seconds):
        from enfold.batch import _share

        _share.LEASE = seconds

    async with agent.batch(["a", "hang"], scheduler=client, workers=2) as items:
        await anext(items)
        client.run(set_lease, 0.1)
        try:
            deadline = time.monotonic() + 30
            while shares(client):  # blocking the loop is what silences the client
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            client.run(set_lease, 30)


@on_asyncio
async def test_a_killed_worker_loses_and_duplicates_no_row(client):
    indexes, pids = [], set()
    async with agent.batch(["pid"] * 400, scheduler=client, workers=2, concurrency=20) as items:
        async for item in items:
            indexes.append(item.index)
            pids.add(int(item.result.output))
            if len(indexes) == 100:
                os.kill(int(item.result.output), signal.SIGKILL)
    assert sorted(indexes) == [*range(400)]
    assert len(pids) >= 2
    assert os.getpid() not in pids


@pytest.mark.slow
@on_asyncio
async def test_a_shared_store_keeps_a_side_effect_from_repeating(collect, tmp_path):
    sent = tmp_path / "sent"
    with running_postgres() as postgres:
        stored = agent.replace(store=open_store(postgres.dsn))
        [item] = await collect([BatchInput(f"send {sent}", thread_id="t")], stored)
    assert item.result.output.startswith("CRASH-ONCE")
    assert (tmp_path / "sent.crashed").exists()
    assert sent.read_text() == "sent\n"


@pytest.mark.slow
@on_asyncio
async def test_an_input_that_kills_every_worker_fails_alone():
    async with agent.batch(["a", "crash", "b"], workers=1, ordered=True) as items:
        before, crashed, after = [item async for item in items]
    assert isinstance(crashed.error, WorkerLostError)
    assert (before.result.output, after.result.output) == ("A", "B")


@pytest.mark.slow
@on_asyncio
async def test_losing_the_whole_cluster_is_an_error(monkeypatch):
    monkeypatch.setattr("enfold.batch._cluster.PATIENCE", 5)
    with local_cluster(1) as cluster, pytest.raises(BatchError, match="Dask"):
        async with agent.batch(["a", "hang"], scheduler=cluster.scheduler_address) as items:
            async for _ in items:
                await anyio.to_thread.run_sync(cluster.close)


async def test_an_incomplete_item_comes_back_as_a_failure(collect):
    [item] = await collect(["cut length"])
    assert isinstance(item.error, IncompleteError)
    assert (item.result.output, item.result.stop_reason) == ("CU", "length")


async def test_workers_know_who_called_the_route(collect):
    async def user() -> str:
        return "ada"

    async def fan_out(text: str) -> list[str]:
        return [item.result.output for item in await collect([text] * 2)]

    add_routes(app := FastAPI(), fan_out, identity=user)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
        response = await http.post("http://localhost/invoke", json={"input": "caller"})
    assert response.json()["output"] == ["ada", "ada"]


@on_asyncio
async def test_a_worker_that_joins_gets_work_within_the_same_limits():
    """The first worker has all of the concurrency and of the quota, and must give up half."""
    joined = anyio.Event()

    async def inputs():
        for _ in range(3000):
            if joined.is_set():
                return
            yield "span"

    spans = []
    limited = Agent(FunctionModel(batch_agents.span), middleware=[batch_agents.Share(10)])
    with local_cluster(1, processes=False) as cluster:
        batch = limited.batch(
            inputs(), scheduler=cluster.scheduler_address, concurrency=8, window=40
        )
        async with batch as items:
            async for item in items:
                spans.append(json.loads(item.result.output))
                if len(spans) == 20:
                    await anyio.to_thread.run_sync(cluster.scale, 2)
                if len({span["thread"] for span in spans}) == 2:
                    joined.set()
    assert joined.is_set()
    assert {span["share"] for span in spans} == {10, 5}
    for span in spans:
        beside = [one for one in spans if one["start"] <= span["start"] < one["end"]]
        assert len(beside) <= 8
        assert sum({one["thread"]: one["share"] for one in beside}.values()) <= 10


@pytest.mark.slow
@on_asyncio
async def test_an_adaptive_cluster_grows_from_nothing():
    pids = set()
    with local_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=2)
        async with agent.batch(["pid"] * 5000, scheduler=cluster.scheduler_address) as items:
            async for item in items:
                pids.add(item.result.output)
                if len(pids) == 2:
                    break
    assert len(pids) == 2


@pytest.mark.slow
@on_asyncio
async def test_an_idle_timeout_outlasts_neither_a_long_run_nor_a_wait_for_inputs():
    async def inputs():
        yield "hang"
        await first_is_over.wait()
        await anyio.sleep(22)
        yield "a"

    first_is_over = anyio.Event()
    # Closing a cluster whose scheduler has gone waits for this timeout.
    quick = dask.config.set({"distributed.comm.timeouts.connect": "5s"})
    with quick, local_cluster(1, processes=False, idle_timeout="15s") as cluster:
        async with agent.batch(inputs(), scheduler=cluster.scheduler_address, timeout=22) as items:
            assert isinstance((await anext(items)).error, TimeoutError)
            first_is_over.set()
            assert (await anext(items)).result.output == "A"
        # With the batch gone, the timeout does apply.
        await until(lambda: cluster.scheduler.status.name != "running")


@on_asyncio
async def test_rows_are_tasks_that_are_released_and_take_bounded_input(client):
    def tasks(dask_scheduler):
        return dask_scheduler.n_tasks, len(dask_scheduler.tasks)

    def endless():
        for taken[0] in itertools.count():
            yield "a"

    taken, (before, _) = [0], client.run_on_scheduler(tasks)
    async with agent.batch(endless(), scheduler=client) as items:
        async for item in items:
            if item.index > 200:
                break
        await anyio.sleep(0.5)
    assert taken[0] < 11_000
    assert 2 <= client.run_on_scheduler(tasks)[0] - before < taken[0] / 2
    await until(lambda: client.run_on_scheduler(tasks)[1] == 0)


@on_asyncio
async def test_one_agent_is_opened_on_each_of_the_workers_asked_for(client, tmp_path):
    opened = agent.with_middleware(batch_agents.Opened(tmp_path / "opened"))
    async with opened.batch(["pid"] * 60, scheduler=client, workers=1) as items:
        pids = {item.result.output async for item in items}
    assert (tmp_path / "opened").read_text().split() == [*pids]
    assert len(pids) == 1


NOTEBOOK = """
from __future__ import annotations
import dataclasses, enum, typing, msgspec, pydantic
from enfold import Agent, ToolCall
from enfold.testing import FunctionModel

class Mood(enum.Enum):
    GLAD = "glad"

@dataclasses.dataclass
class Plain:
    mood: Mood

class Model(pydantic.BaseModel):
    mood: Mood

class Typed(typing.TypedDict):
    mood: Mood

class Base(msgspec.Struct, rename="upper", frozen=True):
    size: int = 1

class Tree(Base, kw_only=True):
    mood: Mood = msgspec.field(name="mood")
    children: list[Tree] = []

    def __post_init__(self):
        if self.size > LIMIT:
            raise ValueError("too large")

@dataclasses.dataclass
class Outer:
    mood: Mood
    tree: Tree | None = None

LIMIT = 5

async def check(tree: Tree) -> str:
    return f"{tree.children[0].mood.name} {tree.size}"

def reply(request):
    if request.messages[-1].role != "user":
        return request.run.context
    tree = {"mood": "glad", "SIZE": int(request.messages[-1].text), "CHILDREN": [{"mood": "glad"}]}
    return ToolCall("1", "check", {"tree": tree})

def agent_for(kind):
    return Agent(FunctionModel(reply), tools=[check], output_type=kind)
"""


@on_asyncio
@pytest.mark.parametrize("name", ["Plain", "Model", "Typed", "Tree", "Outer"])
async def test_types_from_a_notebook_go_to_the_workers_and_come_back(collect, monkeypatch, name):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(NOTEBOOK, vars(notebook))
    typed, answer = notebook.agent_for(getattr(notebook, name)), '{"mood": "glad"}'
    local = await typed.run("2", context=answer)
    inputs = [BatchInput(size, context=answer) for size in "29"]
    fits, too_large = await collect(inputs, typed, ordered=True)
    assert fits.result.output == local.output
    assert type(fits.result.output) is type(local.output)
    assert fits.result.messages[2].text == "GLAD 2"
    assert "too large" in too_large.result.messages[2].text


@pytest.mark.slow
@on_asyncio
async def test_rows_that_were_answered_are_not_run_again_with_their_chunk(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCH_CALLS", str(calls := tmp_path / "calls"))
    async with agent.batch(["pid", "hang"] * 2, workers=1, timeout=6) as items:
        pid = int((await anext(items)).result.output)
        await anext(items)
        await anyio.sleep(1)
        os.kill(pid, signal.SIGKILL)
        assert [type(item.error) async for item in items] == [TimeoutError] * 2
    assert sorted(calls.read_text().split()) == ["hang"] * 4 + ["pid"] * 2
