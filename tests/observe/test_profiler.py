import json

import anyio
import pytest
import trio

from enfold import (
    Agent,
    MiddlewareError,
    Progress,
    ServerError,
    TextDelta,
    before_model,
    tool,
    transform_stream,
    wrap_agent,
    wrap_model_attempt,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import Approve, HumanInTheLoop, Profiler
from enfold_middleware.observe import _profiler, _spans
from support.agents import call, echo, scripted, streamed


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    for module in (_profiler, _spans):
        monkeypatch.setattr(module, "perf_counter", trio.current_time)
    return autojump_clock


def waiting(decorator, name, before, after):
    @decorator(name=name)
    async def hook(request):
        await anyio.sleep(before)
        yield request
        await anyio.sleep(after)

    return hook


async def slow_model(request):
    await anyio.sleep(100)
    return "one two three"


def own(profiler):
    return {row.name: row.own for row in profiler.rows() if row.own}


def path_to(profile, kind):
    spans = profile["spans"]
    path = [[span for span in spans if span["kind"] == kind][-1]]
    while path[0]["parent"] is not None:
        path.insert(0, spans[path[0]["parent"]])
    return [span["name"] for span in path]


@pytest.mark.trio
@pytest.mark.parametrize("place", range(6))
async def test_each_hook_has_its_own_time_wherever_the_profiler_stands(clock, place):
    @before_model
    async def node(state, run):
        await anyio.sleep(7)

    middleware = [
        waiting(wrap_agent, "run", 1, 1),
        waiting(wrap_model_call, "outer", 1, 2),
        waiting(wrap_model_call, "inner", 2, 2),
        waiting(wrap_model_attempt, "try", 2, 3),
        node,
    ]
    middleware.insert(place, profiler := Profiler())
    await Agent(FunctionModel(slow_model), middleware=middleware).run("go")
    assert own(profiler) == {
        "test:function": 100,
        "node.before_model": 7,
        "try.wrap_model_attempt": 5,
        "inner.wrap_model_call": 4,
        "outer.wrap_model_call": 3,
        "run.wrap_agent": 2,
    }
    assert profiler.last["duration"] == 121
    assert path_to(profiler.last, "model") == [
        "run.wrap_agent",
        "agent",
        "outer.wrap_model_call",
        "inner.wrap_model_call",
        "try.wrap_model_attempt",
        "test:function",
    ]
    first = " ".join(profiler.table().splitlines()[1].split())
    assert first == "model test:function 1 0.000 100000.000 0.000 100000.000 100000.000"


@pytest.mark.anyio
@pytest.mark.parametrize("profilers", [1, 2])
async def test_among_many_runs_those_that_hold_the_loop_are_named(monkeypatch, profilers):
    now = 0.0

    def block(seconds):
        nonlocal now
        now += seconds

    for module in (_profiler, _spans):
        monkeypatch.setattr(module, "perf_counter", lambda: now)

    @wrap_model_call
    async def innocent(request):
        await anyio.sleep(0.001)
        yield request

    @wrap_model_call
    async def blocker(request):
        block(2)
        yield request
        await anyio.lowlevel.checkpoint()
        block(3)

    @transform_stream
    async def per_word(deltas, run):
        async for delta in deltas:
            block(1 if delta.text else 0)
            yield delta

    @tool
    async def work() -> str:
        block(4)
        return "done"

    def model(request):
        return call("work") if request.run.step == 1 else "one two three"

    profilers = [Profiler() for _ in range(profilers)]
    node = before_model(lambda state, run: block(1), name="node")
    stack = [*profilers, innocent, blocker, per_word, node]
    agent = Agent(FunctionModel(model), tools=[work], middleware=stack)
    async with anyio.create_task_group() as group:
        for _ in range(50):
            group.start_soon(streamed, agent.stream("go"))
    for profiler in profilers:
        rows = {row.name.partition(".")[0]: row for row in profiler.rows()}
        assert [(name, row.running / 50) for name, row in rows.items() if row.running] == [
            ("blocker", 10),
            ("work", 4),
            ("per_word", 3),
            ("node", 2),
        ]
        assert rows["innocent"].waiting == rows["innocent"].own > 0
        assert sum(span["running"] for span in profiler.last["spans"]) == 19


@pytest.mark.anyio
async def test_a_cancellation_reaches_the_hook_that_waits():
    @wrap_model_call
    async def stuck(request):
        scope.cancel()
        await anyio.sleep_forever()
        yield request

    with anyio.CancelScope() as scope:
        await scripted("a", middleware=[profiler := Profiler(), stuck]).run("go")
    assert scope.cancelled_caught
    assert [span["status"] for span in profiler.last["spans"]] == ["cancelled"] * 2


@pytest.mark.trio
async def test_overlapping_inner_calls_are_not_taken_off_twice(clock):
    @wrap_model_call
    async def race(request, handler):
        await anyio.sleep(1)
        async with anyio.create_task_group() as group:
            group.start_soon(handler, request)
            await anyio.sleep(10)
            return await handler(request)

    await Agent(FunctionModel(slow_model), middleware=[profiler := Profiler(), race]).run("go")
    assert own(profiler) == {"test:function": 200, "race.wrap_model_call": 1}


@pytest.mark.trio
async def test_a_stream_hook_is_not_charged_for_waiting_on_the_model(clock):
    @transform_stream
    async def shout(deltas, run):
        async for delta in deltas:
            await anyio.sleep(1)
            yield TextDelta(delta.text.upper())

    agent = Agent(FunctionModel(slow_model), middleware=[shout, profiler := Profiler()])
    events, _ = await streamed(agent.stream("go"))
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "ONE TWO THREE"
    assert own(profiler)["shout.transform_stream"] == 3


@pytest.mark.trio
async def test_children_nest_under_their_tool_and_report_once(clock):
    child = Agent(FunctionModel(slow_model), name="child")

    @tool
    async def delegate() -> str:
        await anyio.sleep(5)
        return (await child.run("go")).output

    middleware = [profiler := Profiler(), waiting(wrap_tool_call, "gate", 1, 0)]
    calls = [call("delegate"), call("delegate", "2")]
    agent = scripted(calls, "done", tools=[delegate], middleware=middleware)
    events, _ = await streamed(agent.stream("go"))
    (profile,) = [event.data for event in events if isinstance(event, Progress)]
    assert json.loads(json.dumps(profile)) == profiler.last
    assert own(profiler) == {"test:function": 200, "delegate": 10, "gate.wrap_tool_call": 2}
    assert path_to(profile, "run") == ["agent", "gate.wrap_tool_call", "delegate", "child"]


@pytest.mark.anyio
async def test_pauses_and_errors_are_reported_and_pass_through():
    middleware = [profiler := Profiler(), HumanInTheLoop([echo])]
    agent = scripted(call("echo", text="x"), ServerError(), tools=[echo], middleware=middleware)
    paused = await agent.run("go", thread_id="t")
    assert profiler.last["spans"][-1]["status"] == "paused"
    events = []
    with pytest.raises(ServerError):
        async with agent.stream_resume("t", {paused.interrupts[0].id: Approve()}) as stream:
            async for event in stream:
                events.append(event)
    ends = {span["kind"]: span["status"] for span in events[-1].data["spans"]}
    assert ends == {"run": "error", "hook": "ok", "tool": "ok", "model": "error"}


@pytest.mark.anyio
async def test_two_profilers_both_see_the_model_and_spans_are_bounded(monkeypatch):
    monkeypatch.setattr(_spans, "MAX_SPANS", 5)
    profilers = [Profiler(), Profiler()]
    script = [*[call("echo", text="x")] * 9, "done"]
    await scripted(*script, tools=[echo], middleware=profilers).run("go")
    for profiler in profilers:
        assert [row.calls for row in profiler.rows() if row.kind == "model"] == [10]
        assert len(profiler.last["spans"]) == 5
        assert profiler.last["dropped"] > 0
        profiler.reset()
        assert profiler.rows() == []


@pytest.mark.anyio
async def test_an_error_still_points_to_the_users_hook():
    wrong = before_model(lambda state, run: "text")
    with pytest.raises(MiddlewareError, match=r"test_profiler\.py"):
        await scripted("a", middleware=[Profiler(), wrong]).run("go")
