"""Batches on a real Dask cluster on loopback."""

import logging
import os
import signal
import threading
import time

import anyio
import httpx2
import pytest
from fastapi import FastAPI

from enfold import Agent, AuthError, middleware_scope
from enfold.batch import BatchError, BatchInput, IncompleteError, WorkerLostError
from enfold.serve import add_routes
from enfold.stores import open_store
from enfold.testing import SimulatedProvider
from enfold_middleware import RateLimit
from support import batch_agents
from support.agents import on_asyncio
from support.batch_agents import Quota, agent
from support.postgres import running_postgres

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.anyio, pytest.mark.xdist_group("dask")]


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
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


async def no_share_is_left(client):
    with anyio.fail_after(30):
        while shares(client):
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
    await no_share_is_left(client)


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
async def test_an_agent_that_cannot_be_pickled_is_built_on_the_worker(collect):
    with pytest.raises(BatchError, match="build="):
        await collect(["a"], batch_agents.locked())
    assert (await collect(["a"], build=batch_agents.locked))[0].result.output == "False"
    with pytest.raises(BatchError, match="LookupError: no such setting"):
        await collect(["a"], build=batch_agents.broken)


@on_asyncio
async def test_a_worker_gives_up_its_share_when_the_client_goes_silent(client):
    def set_lease(seconds):
        from enfold.batch import _worker

        _worker.LEASE = seconds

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
async def test_an_input_that_kills_every_worker_fails_alone(collect):
    crashed, after = await collect(["crash", "a"], window=1)
    assert isinstance(crashed.error, WorkerLostError)
    assert after.result.output == "A"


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
