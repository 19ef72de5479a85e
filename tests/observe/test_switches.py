import pytest

from enfold import Agent, BadRequestError, Middleware, MiddlewareError, TextDelta, after_model
from enfold.testing import FunctionModel
from enfold_middleware import (
    PII,
    HumanInTheLoop,
    Logging,
    Profiler,
    RateLimit,
    Sampled,
    ToolPermission,
    When,
    switched_by_env,
)
from support.agents import call, echo, results, scripted, streamed

pytestmark = pytest.mark.anyio


class Everything(Middleware):
    tools = (echo,)

    def __init__(self):
        self.seen = set()

    async def lifespan(self):
        yield "resource"

    def transform_input(self, messages, run):
        self.seen.add("input")

    async def before_model(self, state, run):
        self.seen.add(run.resource(self))
        return {"marked": True}

    async def wrap_agent(self, request, handler):
        self.seen.add("agent")
        return await handler(request)

    async def wrap_tool_call(self, request):
        self.seen.add("tool")
        yield request

    async def transform_stream(self, deltas, run):
        async for delta in deltas:
            yield TextDelta(delta.text.upper())


@pytest.mark.parametrize("on", [True, False])
async def test_every_kind_of_hook_and_the_tools_are_switched(on):
    asked = []

    async def wanted(run):
        asked.append(1)
        return run.context

    inner = Everything()
    agent = scripted(call("echo", text="x"), "done", middleware=[When(wanted, inner)])
    events, result = await streamed(agent.stream("go", context=on))
    assert inner.seen == ({"input", "resource", "agent", "tool"} if on else set())
    assert result.state.get("marked", False) is on
    assert TextDelta("DONE" if on else "done") in events
    assert bool(agent.model.requests[0].tools) is on
    assert results(result.messages)[0].is_error is not on
    assert len(asked) == 1


async def test_a_middleware_that_instruments_others_is_switched_too():
    profiler, other = Profiler(), after_model(lambda state, run: {"n": 1}, name="other")
    agent = scripted("a", "b", middleware=[When(lambda run: run.context, profiler), other])
    assert (await agent.run("go", context=False)).state["n"] == 1
    assert profiler.rows() == []
    await agent.run("go", context=True)
    assert "other.after_model" in profiler.table()


async def test_a_switched_guard_is_still_a_guard():
    guard = after_model(lambda state, run: None, guard=True, name="check")
    assert "check [guard]" in scripted(middleware=[When(bool, guard)]).explain()


@pytest.mark.parametrize(("rate", "low", "high"), [(0, 0, 0), (0.25, 40, 160), (1, 400, 400)])
async def test_sampling_takes_about_its_share(rate, low, high):
    mark = after_model(lambda state, run: {"sampled": True})
    agent = Agent(FunctionModel(lambda request: "ok"), middleware=[Sampled(rate, mark)])
    assert low <= sum(["sampled" in (await agent.run("go")).state for _ in range(400)]) <= high


async def test_a_switched_rate_limit_is_divided_among_workers():
    part = When(lambda run: True, RateLimit(tokens_per_minute=1000)).divided(10)
    with pytest.raises(BadRequestError, match="more than 100 "):
        await scripted("ok", middleware=[part]).run("word " * 200)


class Bundle(Middleware):
    def hooks(self):
        return PII("email").hooks()


def test_the_environment_switches_by_name(monkeypatch, caplog):
    logs, profiler, rest = Logging(), Profiler(), Everything()
    assert switched_by_env([logs, profiler]) == [logs, profiler]
    monkeypatch.setenv("ENFOLD_SWITCHES", "Logging=OFF, Profiler=0.1,Everything=on,Tracnig=off,")
    sampled, kept = switched_by_env([logs, profiler, rest])
    assert (type(sampled), sampled.middleware, kept) == (Sampled, profiler, rest)
    assert "'Tracnig'" in caplog.text


@pytest.mark.parametrize("value", ["off", "0.5"])
@pytest.mark.parametrize(
    "safety",
    [
        after_model(lambda state, run: None, guard=True, name="check"),
        HumanInTheLoop("*"),
        ToolPermission(deny="*"),
        When(bool, HumanInTheLoop("*")),
        When(bool, When(bool, ToolPermission(deny="*"))),
        Bundle(),
    ],
)
def test_the_environment_cannot_switch_guards_or_approvals(monkeypatch, caplog, safety, value):
    monkeypatch.setenv("ENFOLD_SWITCHES", f"{safety.name}={value}")
    assert switched_by_env([safety]) == [safety]
    assert "stays on" in caplog.text


@pytest.mark.parametrize("value", ["Logging", "Logging=maybe", "Logging=2", "Logging=nan"])
def test_a_malformed_variable_is_refused(monkeypatch, value):
    monkeypatch.setenv("ENFOLD_SWITCHES", value)
    with pytest.raises(ValueError, match="NAME=off"):
        switched_by_env([Logging()])


def test_mistakes_are_refused_at_once():
    class Typo(Middleware):
        def before_modle(self, state, run): ...

    with pytest.raises(MiddlewareError, match="predicate comes first"):
        When(Logging(), bool)
    with pytest.raises(MiddlewareError, match="is a class"):
        When(bool, Logging)
    with pytest.raises(MiddlewareError, match="Did you mean before_model"):
        When(bool, Typo())
