import contextlib
import gc
import os
import subprocess
import sys

import anyio
import coredis
import pytest
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from enfold import Agent, RateLimitError
from enfold.testing import FunctionModel, SimulatedProvider
from enfold_middleware import LimiterUnavailableError, RateLimit, RateLimitWaitError, RedisBackend
from support.agents import on_asyncio
from support.redis import PASSWORD, running_redis
from support.timing import Timed, run_all, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def failed_connects(monkeypatch):
    """coredis leaves memory streams unclosed when it cannot connect. They hold no socket."""
    for kind in MemoryObjectReceiveStream, MemoryObjectSendStream:
        monkeypatch.setattr(kind, "__del__", lambda stream: None)
    yield
    gc.collect()


WORKER = """
import sys, anyio
from enfold import Agent
from enfold.models import OpenAIChat
from enfold_middleware import RateLimit, RedisBackend

loop, redis, name, url = sys.argv[1:]

async def main():
    backend = RedisBackend(redis, name=name, on_outage="error", timeout=30)
    limit = RateLimit(requests_per_minute=1800, burst=1, max_concurrent=3, backend=backend)
    async with Agent(OpenAIChat("m", base_url=url), middleware=[limit]) as agent:
        await agent.run("Warm up")
        print("ready", flush=True)
        input()
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(agent.run, loop)

anyio.run(main, backend=loop)
"""


@pytest.fixture
def name():
    return os.urandom(4).hex()


@pytest.fixture
def sharing(redis, name):
    """Makes agents that have nothing in common but the server, as in separate processes."""

    def make(model, *, url=redis.url, lease=30, on_outage="error", timeout=30, **limits):
        backend = RedisBackend(url, name=name, on_outage=on_outage, timeout=timeout, lease=lease)
        return Agent(model, middleware=[RateLimit(backend=backend, **limits)])

    return make


def test_two_processes_stay_within_one_limit(redis, name):
    callers = []

    def reply(body):
        callers.append(body["messages"][0]["content"])
        return "ok"

    provider = SimulatedProvider(
        reply, latency=(0.01, 0.15), requests_per_minute=1800, burst=15, max_concurrent=3
    )
    with provider, contextlib.ExitStack() as stack:
        workers = []
        for loop in "asyncio", "trio":
            command = [sys.executable, "-W", "error", "-c", WORKER, loop, redis.url, name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            workers.append(stack.enter_context(subprocess.Popen([*command, provider.url], **pipes)))
            stack.callback(workers[-1].kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 2
        for worker in workers:
            worker.stdin.write(b"\n")
        assert [worker.wait(60) for worker in workers] == [0, 0]
        stats = provider.stats()
    assert (stats.answered, stats.throttled) == (42, 0)
    assert {"asyncio", "trio"} <= set(callers[:20])


async def test_requests_tokens_and_holds_are_shared(sharing):
    async def refused(agent):
        with pytest.raises(RateLimitWaitError) as caught:
            await agent.run("x" * 2000)
        return caught.value

    for limits in {"requests_per_minute": 0.1}, {"tokens_per_minute": 1, "token_burst": 1000}:
        await sharing(Timed(), **limits).run("x" * 2000)
        await refused(sharing(Timed(), max_wait=0.1, **limits))
    await run_all(sharing(Timed(RateLimitError(retry_after=200))), 1)
    assert 100 < (await refused(sharing(Timed(), max_wait=50))).retry_after <= 200
    await sharing(Timed(name="another")).run("Hi")


async def test_a_busy_process_does_not_starve_another(sharing):
    model = Timed((0.02, "ok"))
    busy, other = sharing(model, max_concurrent=1), sharing(model, max_concurrent=1)
    async with busy, other, anyio.create_task_group() as group:
        group.start_soon(run_all, busy, 200)
        await until(lambda: model.starts)
        await other.run("Hi")
        group.cancel_scope.cancel()
    assert len(model.starts) < 100 and model.peak == 1


async def test_a_nested_call_passes_those_that_wait_for_another_process(sharing):
    async def outer(request):
        await anyio.sleep(0.05)
        return (await Timed().ask("Hm")).text

    limits = {"max_concurrent": 2, "requests_per_minute": 6000, "burst": 1}
    agents = [sharing(FunctionModel(outer), **limits) for _ in range(2)]
    with anyio.fail_after(30):
        async with agents[0], agents[1], anyio.create_task_group() as group:
            for agent in agents * 3:
                group.start_soon(agent.run, "Hi")


@on_asyncio
async def test_a_lease_lasts_while_its_process_does(sharing, monkeypatch):
    model = Timed((999, "late"), "ok")
    holder = sharing(model, max_concurrent=1, lease=1)
    async with holder, anyio.create_task_group() as group:
        group.start_soon(holder.run, "Hi")
        await until(lambda: model.starts)
        with pytest.raises(RateLimitWaitError):
            await sharing(model, max_concurrent=1, max_wait=1.5).run("Hi")
        monkeypatch.setattr("enfold_middleware.rate_limits._scripts.RENEW", "")  # as if it died
        assert (await sharing(model, max_concurrent=1, max_wait=30).run("Hi")).output == "ok"
        group.cancel_scope.cancel()


async def test_every_key_expires_and_none_names_a_tenant(sharing, redis, name):
    async def look(request):
        async with coredis.Redis.from_url(redis.url, decode_responses=True) as client:
            found.update({key: await client.pttl(key) for key in await client.keys(f"*{name}*")})
        return "ok"

    found = {}
    limits = {"requests_per_minute": 1, "max_concurrent": 1, "key": lambda request: "ann@acme"}
    await sharing(FunctionModel(look), **limits).run("Hi")
    assert len(found) == 3 and min(found.values()) > 0 and "acme" not in str(found)


@pytest.mark.usefixtures("failed_connects")
async def test_in_an_outage_limits_are_local_until_the_server_is_back(sharing, caplog):
    with running_redis() as server:
        model = Timed()
        limits = {"url": server.url, "requests_per_minute": 0.1, "burst": 2, "max_wait": 20}
        async with sharing(model, on_outage="local", **limits) as agent:
            await agent.run("Hi")
            server.crash()
            assert await run_all(agent, 2) == ["ok"] * 2
            with anyio.move_on_after(0.1):
                await agent.run("Hi")
            assert len(model.starts) == 3
            with pytest.raises(LimiterUnavailableError, match=f"{server.port} is down"):
                await sharing(model, **limits).run("Hi")
            server.start()
            await anyio.sleep(1.05)
            await agent.run("Hi")
    assert caplog.text.count("on_outage='local'") == caplog.text.count("is back") == 1
    assert PASSWORD not in caplog.text


@pytest.mark.usefixtures("failed_connects")
async def test_a_server_that_hangs_is_an_outage_and_costs_no_reply(sharing, redis):
    def answer(request):
        stack.enter_context(redis.frozen())
        return "ok"

    with contextlib.ExitStack() as stack:
        async with sharing(FunctionModel(answer), max_concurrent=1, timeout=1) as agent:
            assert (await agent.run("Hi")).output == "ok"
            with pytest.raises(LimiterUnavailableError):
                await agent.run("Hi")
        with pytest.raises(LimiterUnavailableError, match="is down"):
            await sharing(Timed(), timeout=0.1).run("Hi")


@pytest.mark.usefixtures("failed_connects")
@pytest.mark.parametrize("is_open", [True, False])
async def test_a_call_that_ends_in_an_outage_frees_its_slot_afterwards(sharing, redis, is_open):
    async def answer(request):
        if request.messages[0].text == "freeze":
            frozen.enter_context(redis.frozen())
            await run_all(agent, 1)  # which finds the outage
        return "ok"

    limits = {"max_concurrent": 2, "lease": 600, "timeout": 0.3}
    agent, model = sharing(FunctionModel(answer), **limits), Timed((0.2, "ok"))
    async with agent if is_open else contextlib.nullcontext():
        with contextlib.ExitStack() as frozen:
            await agent.run("freeze")
        if not is_open:
            await anyio.sleep(1.05)
            await agent.run("Hi")
        other = sharing(model, max_concurrent=2)
        with anyio.fail_after(20):
            while model.peak < 2:
                await run_all(other, 2)


@pytest.mark.usefixtures("failed_connects")
async def test_a_request_that_a_thawed_server_runs_late_takes_nothing(sharing, redis):
    limits = {"max_concurrent": 1, "requests_per_minute": 0.1, "burst": 2, "lease": 600}
    with contextlib.ExitStack() as frozen:
        async with sharing(Timed(), timeout=0.3, **limits) as agent:
            await agent.run("Hi")
            frozen.enter_context(redis.frozen())
            with pytest.raises(LimiterUnavailableError):
                await agent.run("Hi")
        await anyio.sleep(0.05)
    assert (await sharing(Timed(), max_wait=5, **limits).run("Hi")).output == "ok"


@pytest.mark.usefixtures("failed_connects")
@pytest.mark.parametrize(
    ("limits", "admitted"),
    [
        ({"max_concurrent": 7}, 6),
        ({"requests_per_minute": 0.1, "burst": 6}, 6),
        ({"tokens_per_minute": 1, "token_burst": 9500}, 6),  # Three calls came before the outage.
    ],
)
async def test_in_an_outage_each_process_keeps_to_its_share(sharing, redis, limits, admitted):
    model = Timed("ok", "ok", "ok", (999, "late"))
    model.settings = {"max_tokens": 1000}
    agents = [sharing(model, on_outage="local", timeout=0.3, **limits) for _ in range(3)]
    async with agents[0], agents[1], agents[2], anyio.create_task_group() as group:
        await until(lambda: all(agent.middleware[0]._member.members for agent in agents))
        for agent in agents:
            await agent.run("Hi")
        with redis.frozen():
            for agent in agents:
                group.start_soon(run_all, agent, 10)
            await until(lambda: model.in_flight >= admitted)
            await anyio.sleep(0.1)
            assert model.in_flight == admitted
            group.cancel_scope.cancel()


@pytest.mark.usefixtures("failed_connects")
async def test_a_call_that_began_in_an_outage_counts_once_it_is_over(sharing, redis, caplog):
    model = Timed((999, "late"))
    agent = sharing(model, on_outage="local", timeout=0.3, max_concurrent=1)
    async with agent, anyio.create_task_group() as group:
        with redis.frozen():
            group.start_soon(agent.run, "Hi")
            await until(lambda: model.starts)
        await until(lambda: "is back" in caplog.text)
        await anyio.sleep(0.05)
        with pytest.raises(RateLimitWaitError):
            await sharing(Timed(), max_concurrent=1, max_wait=0.2).run("Hi")
        group.cancel_scope.cancel()


@pytest.mark.parametrize("password", [":wrong-pw@", ""])
async def test_a_wrong_password_is_not_an_outage(sharing, redis, password):
    agent = sharing(Timed(), url=f"redis://{password}127.0.0.1:{redis.port}", on_outage="local")
    with pytest.raises(LimiterUnavailableError, match="credentials") as caught:
        await agent.run("Hi")
    assert "wrong-pw" not in str(caught.value)


async def test_bad_options(sharing):
    with pytest.raises(ValueError, match="scheme"):
        sharing(Timed(), url="localhost:6379")
    with pytest.raises(ValueError, match="on_outage"):
        sharing(Timed(), on_outage="open")
    with pytest.raises(TypeError, match="same in every process"):
        await sharing(Timed(), key=lambda request: object()).run("Hi")
