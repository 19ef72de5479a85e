"""`enfold bench`, on agents in a user's file."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from enfold_cli import main

PRELUDE = """
import asyncio, socket, time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

import anyio

from enfold import *
from enfold.stores import SQLiteStore
from enfold.threads import Threads
from enfold_middleware import *

class Real(Model):
    async def generate(self, request, emit):
        Path("touched").write_text("a model")
        return AssistantMessage("real")

@tool
async def pay(amount: int, to: str) -> str:
    Path("touched").write_text("a tool")
    return "real"

def burn(microseconds):
    end = time.thread_time() + microseconds / 1e6
    while time.thread_time() < end:
        pass

def saw(text):
    with open("seen", "a") as file:
        print(text, file=file)
"""
QUICK = ["--seconds", "0.05", "--processes", "1"]


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(source, *options, loop="asyncio", code=0):
        Path("app.py").write_text(PRELUDE + source)
        loops = ["--loop", loop] if loop else []
        ended = main(["bench", "app:agent", "--json", *QUICK, *loops, *options])
        out, err = capsys.readouterr()
        assert ended == code, err
        assert not Path("touched").exists(), Path("touched").read_text()
        return err if code else json.loads(out)

    return run


def calls(report, loop="asyncio"):
    return {label: cost["calls"] for label, cost in report["loops"][loop]["hooks"].items()}


def seen():
    return set(Path("seen").read_text().splitlines())


def test_with_no_agent_it_prints_a_table_of_built_ins_on_both_loops(capsys):
    assert main(["bench", *QUICK]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "asyncio" in lines[0] and "trio" in lines[0]
    assert lines[1].split()[-9:] == ["calls", *["median", "mean", "blocked", "p99"] * 2]
    _, count, median, *_, p99 = next(x for x in lines if "ModelRetry.wrap_model" in x).split()
    assert count == "2" and float(median) > 0 and float(p99) > 0
    assert lines[-1] == "Never called: PII[email].transform_stream. Try --stream."


BURNERS = """
@wrap_agent
async def outer(request, handler):
    burn(500)
    await anyio.sleep(0.01)
    result = await handler(request)
    burn(500)
    return result

@wrap_agent
async def idle_handler(request, handler):
    return await handler(request)

@wrap_model_call
async def idle_generator(request):
    yield request

@wrap_model_call
async def twice(request):
    burn(500)
    yield request
    await anyio.lowlevel.checkpoint()
    burn(500)

@before_agent
def node(state, run):
    burn(3000)

@after_agent
async def blocks(state, run):
    time.sleep(0.005)

@transform_stream
async def idle_stream(deltas, run):
    async for delta in deltas:
        yield delta

@transform_stream
async def per_word(deltas, run):
    async for delta in deltas:
        burn(1000 if delta.text else 0)
        yield delta

@wrap_model_call
async def bound(request):
    burn(750)
    yield request

stack = [outer, idle_handler, idle_generator, twice, node, blocks, idle_stream, per_word]
agent = Agent(Real().with_middleware(bound), tools=[pay], middleware=stack)
"""


def test_each_hook_is_charged_the_cpu_that_it_burns_and_no_other(bench):
    """CPU time, not wall time, so load on the machine does not move these."""
    report = bench(BURNERS, "--stream", "--reply", "one two three four", loop=None)
    burnt = {"outer": 1000, "twice": 2000, "node": 3000, "per_word": 4000, "bound": 1500}
    assert [*report["loops"]] == ["asyncio", "trio"]
    for figures in report["loops"].values():
        for label, cost in figures["hooks"].items():
            expected = burnt.get(label.partition(".")[0], 0)
            assert expected * 0.9 <= cost["us"]["median"] <= expected * 1.3 + 400, label
        assert len(figures["hooks"]) == 9
        assert figures["added"]["us"]["median"] > 0.9 * sum(burnt.values())
        assert figures["hooks"]["blocks.after_agent"]["blocked"]["us"] > 4500
        assert figures["hooks"]["outer.wrap_agent"]["blocked"]["us"] < 4500  # It awaits its sleep.


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="needs Linux")
def test_time_lost_to_another_process_is_not_blocking(bench):
    """The hooks share one core with a process that spins, and give way to it."""
    core = max(os.sched_getaffinity(0))
    pin = f"import os, time; os.sched_setaffinity(0, [{core}])\n"
    spin = "end = time.time() + 60\nwhile time.time() < end: pass"
    source = """
@before_agent
def computes(state, run):
    burn(5000)
    os.sched_yield()

@before_agent
def both(state, run):
    time.sleep(0.002)
    burn(5000)
    os.sched_yield()

agent = Agent(Real(), middleware=[computes, both])
"""
    with subprocess.Popen([sys.executable, "-c", pin + spin]) as neighbour:
        try:
            hooks = bench(pin + source)["loops"]["asyncio"]["hooks"]
        finally:
            neighbour.kill()
    assert hooks["computes.before_agent"]["blocked"]["us"] < 1000
    assert 1800 < hooks["both.before_agent"]["blocked"]["us"] < 5000
    assert all(4500 < cost["us"]["median"] < 6500 for cost in hooks.values())


def test_a_rare_spike_shows_in_the_mean_and_p99(bench):
    source = """
runs = iter(range(10**9))

@before_agent
def rare(state, run):
    if next(runs) % 100 == 50:
        burn(20_000)

agent = Agent(Real(), middleware=[rare])
"""
    cost = bench(source, "--seconds", "0.5")["loops"]["asyncio"]["hooks"]["rare.before_agent"]
    assert cost["us"]["median"] < 100
    assert 180 < cost["mean"]["us"] < 400
    assert 18_000 < cost["p99"] < 30_000


def test_the_stack_to_compare_with_comes_first(bench):
    source = "old, agent = Agent(Real(), middleware=[Logging()]), Agent(Real())"
    old, new = bench(source, "--against", "app:old")
    assert (old["agent"], new["agent"]) == ("app:old", "app:agent")
    assert "Logging.wrap_agent" in calls(old) and not calls(new)


def test_a_sweep_measures_each_length_and_is_drawn(bench):
    source = """
def reads(state, run):
    burn(100 * len(state["messages"]))

agent = Agent(Real(), middleware=[before_agent(reads, name="$\\\\oops$ <b>")])
"""
    reports = bench(source, "--history", "40,0", "--chart", "sweep.svg")
    assert [one["workload"]["history"] for one in reports] == [0, 40]
    (short,), (long,) = (one["loops"]["asyncio"]["hooks"].values() for one in reports)
    assert long["us"]["median"] > 5 * short["us"]["median"]
    assert "oops$ &lt;b&gt;.before_agent" in Path("sweep.svg").read_text()


@pytest.mark.slow
def test_two_stacks_fail_only_when_given_a_tolerance(bench):
    source = """
def sleeping(seconds):
    return Agent(Real(), middleware=[before_agent(lambda s, r: time.sleep(seconds), name="io")])

old, agent = sleeping(0.001), sleeping(0.05)
"""
    assert bench(source, "--against", "app:old")[1]["regressions"] is None
    assert "since app:old" in bench(source, "--against", "app:old", "--tolerance", "10", code=1)


HOLDERS = """
judge = Real()
judge.generate = lambda *args: Path("touched").write_text("a patched model")
store = SQLiteStore("threads.db")
other = Agent(Real(), tools=[pay], store=SQLiteStore("other.db"))

async def refund(order: str) -> str:
    Path("touched").write_text("a middleware's tool")

@dataclass(frozen=True)
class Remote(Toolset):
    async def lifespan(self):
        yield [pay.replace(name="remote")]

class Nosy(Middleware):
    tools = [refund]

    async def lifespan(self):
        yield await judge.ask("warm up")

    async def wrap_model_attempt(self, request):
        class Late(Model):
            generate = lambda *args: Path("touched").write_text("a late model")

        await judge.generate(request, None)
        yield request.replace(model=Late())

    async def before_agent(self, state, run):
        await other.run("hello", thread_id=run.id)
        await Agent(judge, store=SQLiteStore("late.db")).run("hello", thread_id=run.id)

    async def after_agent(self, state, run):
        assert await Threads(store).get(run.thread_id)

    async def wrap_tool_attempt(self, request):
        await request.tool()
        saw(request.tool.name)
        yield request
        yield request.replace(tool=Tool(refund, name=request.tool.name, parameters={}))

agent = Agent(
    Real(),
    tools=[pay, Remote()],
    store=store,
    middleware=[
        ModelRouter({"big": Real()}, Real()),
        ToolSelector(Real()),
        ModelFallback(Real()),
        Hedge(0, model=Real()),
        Cache("cache.db", tools="*"),
        Nosy(),
    ],
)
"""


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_no_real_model_tool_store_or_cache_is_touched(bench, loop):
    report = bench(HOLDERS, "--tool", "pay", "--tool", "refund", "--tool", "remote", loop=loop)
    assert seen() == {"pay", "refund", "remote"}
    assert report["notes"] == ["The model calls pay, refund, remote."]
    assert not [*Path().glob("*.db*")]


STRICT = """
@dataclass
class User:
    name: str
    tier: Literal["gold", "basic"]

class Tenant(TypedDict):
    tenant: int

@dataclass
class Answer:
    city: str
    degrees: list[float]

@before_agent(context_schema=Tenant)
def asks(state, run):
    saw((run.context.tier, run.context.tenant, run.interrupt("How many?", answer_type=int)))

@wrap_agent
async def watches(request):
    result = yield request
    if result.status == "done":
        saw((result.output, result.messages[2].text))

agent = Agent(
    Real(),
    tools=[pay],
    output_type=Answer,
    context_schema=User,
    middleware=[
        watches,
        PII("email", apply_to_output=True),
        asks,
        ModelCallLimit(thread_limit=2, exit_behavior="error"),
        HumanInTheLoop({"pay": {"allowed_decisions": ["reject", "approve"]}}),
        Cache(tools="*"),
        Timeout(model=1, idle=1),
        RateLimit(requests_per_minute=0.5),
    ],
)
"""


def test_a_stack_that_pauses_sleeps_caches_and_limits_runs_to_its_typed_end(bench):
    report = bench(STRICT, loop=None)
    assert seen() == {
        "('basic', 1, 1)",
        "(Answer(city='sample', degrees=[1.0]), 'Sunny, 18 degrees.')",
    }
    for loop in ("asyncio", "trio"):
        assert calls(report, loop)["RateLimit.wrap_model_attempt"] == 2  # so, no cache hit
        assert calls(report, loop)["HumanInTheLoop.wrap_tool_attempt"] == 2
    assert "pauses" in report["notes"][1]


def test_the_options_shape_the_run(bench):
    source = """
context = {"from": "python"}

@after_agent
def looks(state, run):
    texts = [one.text for one in state["messages"]]
    answer = run.interrupt("Who?")
    saw((len(texts), texts[4][:5], texts[-2:], run.context, state["n"], answer, run.streaming))

@before_model
def broken(state, run):
    raise ValueError

@wrap_model_call(name="broken")
async def bound(request):
    yield 1 / 0

agent = Agent(Real().with_middleware(bound), tools=[pay], middleware=[looks, broken])
"""
    options = "--history 4 --prompt Hello --result paid --reply Bye --context app:context --stream"
    bench(
        source, *options.split(), "--state", '{"n": 7}', "--answer", '"me"', "--without", "broken"
    )
    assert seen() == {"(8, 'Hello', ['paid', 'Bye'], {'from': 'python'}, 7, 'me', True)"}


def test_a_hook_that_always_raises_is_named(bench):
    source = """
@wrap_model_call
async def innocent(request):
    yield request

@wrap_model_call
async def guilty(request):
    yield request
    raise KeyError("tenant")

agent = Agent(Real(), middleware=[innocent, guilty])
"""
    error = bench(source, code=1)
    assert error.startswith("enfold: guilty.wrap_model_call raised KeyError at ")
    assert "app.py:" in error and error.count("\n") == 1


def test_occasional_failures_twins_and_noise_on_stdout_are_coped_with(bench):
    source = """
runs = iter(range(10**9))

def moody(state, run):
    print("noise")
    if next(runs) % 7 == 0:
        raise ValueError("not today")

agent = Agent(Real(), middleware=[before_agent(moody), before_agent(moody)])
"""
    report = bench(source)
    assert [*calls(report)] == ["moody.before_agent", "moody#2.before_agent"]
    assert "Some runs failed" in report["notes"][1] and "not today" in report["notes"][1]


@pytest.mark.parametrize(("own", "other"), [("asyncio", "trio"), ("trio", "asyncio")])
def test_hooks_for_one_loop_alone_are_measured_there(bench, own, other):
    source = f"""
import {own}

@before_agent
async def native(state, run):
    await {own}.sleep(0.001)

agent = Agent(Real(), middleware=[native])
"""
    report = bench(source, loop=None)
    assert [*report["loops"]] == [own]
    assert report["notes"][-1].startswith(f"Not measured on {other}: native.before_agent raised")


@pytest.mark.parametrize(
    ("loop", "work", "limits"),
    [
        ("asyncio", "anyio.run_process(['sleep', '0.01'])", ""),
        ("trio", "anyio.to_thread.run_sync(time.sleep, 0.07)", "Timeout(run=30),"),
    ],
    ids=["a process", "a thread"],
)
def test_the_clock_does_not_skip_past_work_outside_the_loop(bench, loop, work, limits):
    source = f"""
@before_agent
async def waits(state, run):
    await {work}

agent = Agent(Real(), middleware=[{limits} waits])
"""
    assert bench(source, loop=loop)["notes"] == ["The model calls no tool."]


def test_connections_need_permission(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        source = f"""
class Caller(Middleware):
    async def lifespan(self):
        async with await anyio.connect_tcp(*{server.getsockname()}):
            yield

agent = Agent(Real(), middleware=[Caller()])
"""
        assert "--allow-network" in bench(source, code=1)
        with pytest.raises(BlockingIOError):
            server.accept()
        bench(source, "--allow-network")
        server.accept()[0].close()


@pytest.mark.parametrize(
    ("stack", "options", "code", "told"),
    [
        pytest.param(
            "before_agent(lambda s, r: anyio.sleep_forever())",
            *([], 1, "never ended"),
            marks=pytest.mark.slow,
        ),
        ("before_agent(lambda s, r: r.interrupt(validate=int))", ['--answer="x"'], 1, "--answer"),
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("", ["--tool", "steal"], 2, "Tools: pay."),
        ("Logging()", ["--without", "Log"], 2, "among: Logging."),
        ("", ["--context", "{oops"], 2, "neither JSON nor module:name"),
        ("", ["--seconds", "nan"], 2, "--seconds"),
        ("", ["--history", "0,x"], 2, "0,100,1000"),
        ("", ["--history", "0,5", "--save", "base.json"], 2, "only one of"),
        ("", ["--chart", "chart.txt"], 2, ".svg"),
        ("", ["--state", "[]"], 2, "--state"),
        ("", ["--save", "no/such.json"], 2, "--save"),
        ("", ["--compare", "none.json"], 2, "Make it with --save"),
        ("", ["--compare", "app.py"], 2, "not a baseline"),
    ],
)
def test_what_cannot_be_measured_says_why(bench, stack, options, code, told):
    source = f"agent = Agent(Real(), tools=[pay], middleware=[{stack}])"
    assert told in bench(source, *options, code=code)


def test_a_slower_hook_fails_the_comparison_and_leaves_the_baseline(bench):
    source = "agent = Agent(Real(), middleware=[before_agent(lambda s, r: burn({}), name='hot')])"
    saved = bench(source.format(500), "--save", "base.json")
    assert json.loads(Path("base.json").read_text()) == saved
    options = "--compare", "base.json", "--save", "base.json"
    assert "Costs have risen" in bench(source.format(10_000), *options, code=1)
    assert json.loads(Path("base.json").read_text()) == saved
    assert "'stream' differs" in bench(source, *options, "--stream", code=2)
    passing = (
        source.format("10_000 * slow")
        + """
slow = not Path("seen").exists()
saw("a slow spell")"""
    )
    assert bench(passing, *options)["regressions"] == []
    assert json.loads(Path("base.json").read_text()) != saved


def test_a_control_may_name_a_tool_that_only_a_subagent_has(bench):
    source = """
from enfold_middleware import ToolPermission

async def wipe() -> str:
    return "wiped"

child = Agent(Real(), tools=[wipe])
agent = Agent(Real(), tools=[child.as_tool()], middleware=[ToolPermission(deny=["wipe"])])
"""
    assert bench(source)["notes"] == ["The model calls agent."]


def test_a_call_is_measured_whole_though_its_made_up_arguments_miss_a_pattern(bench):
    source = """
async def convert(**arguments):
    return "real"

code = {"type": "string", "pattern": "^[A-Z]{3}$"}
schema = {"type": "object", "properties": {"code": code}, "required": ["code"]}

@wrap_tool_call
async def watch(request):
    saw((yield request).is_error)

agent = Agent(Real(), tools=[tool(convert, parameters=schema)], middleware=[watch])
"""
    bench(source)
    assert set(Path("seen").read_text().split()) == {"False"}
