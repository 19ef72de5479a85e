import pickle

import pytest

from enfold import Agent, AssistantMessage, Usage, before_model
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import (
    Budget,
    Cache,
    HumanInTheLoop,
    Logging,
    ModelCallLimit,
    Profiler,
    Sampled,
    ToolCallLimit,
    ToolPermission,
    Tracing,
    UsageTracker,
)
from enfold_middleware.observe import _usage

pytestmark = pytest.mark.anyio


def answer(request):
    return AssistantMessage("ok", usage=Usage(1000, 100))


async def test_children_count_once_under_the_top_runs_tags(family):
    prices = {"test:scripted": {"input": 1e5, "output": 0}}
    tracker = UsageTracker(tag=lambda run: run.context, prices=prices)
    for context in ("red", ["red", "blue"], None):
        await family(tracker, of_child=[tracker]).run("go", context=context)
    assert (tracker.total.calls, tracker.total.usage) == (12, Usage(120, 12))
    assert {tag: total.cost for tag, total in tracker.by_tag.items()} == {"red": 8, "blue": 4}


async def test_each_model_has_its_own_price_and_hits_are_free():
    model = FunctionModel(answer, name="gpt-4o")
    model.provider = "openai"

    @before_model
    async def consult(state, run):
        await ScriptedModel([answer(None)]).ask("?")

    agent = Agent(model, middleware=[tracker := UsageTracker(), Cache(), consult])
    for _ in range(2):
        await agent.run("go")
    assert tracker.by_model["openai:gpt-4o"].cost == pytest.approx(0.0035)
    assert (tracker.total.calls, tracker.total.unpriced) == (2, 1)
    tracker.reset()
    assert (tracker.total.calls, tracker.by_model) == (0, {})


async def test_tags_are_bounded_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(_usage, "MAX_KEYS", 2)

    async def tag_of(run):
        return run.context

    tracker = UsageTracker(tag=tag_of)
    for tag in "abcda":
        await Agent(FunctionModel(answer), middleware=[tracker]).run("go", context=tag)
    assert {tag: t.calls for tag, t in tracker.by_tag.items()} == {"a": 2, "b": 1, "(other)": 2}


async def test_an_agent_with_all_of_these_pickles_after_use(tmp_path):
    middleware = [
        *(Logging(), Tracing(), Profiler(), Sampled(0.5, UsageTracker()), Cache(tmp_path / "c")),
        *(Budget(tokens=10**6), ModelCallLimit(run_limit=2), ToolCallLimit(run_limit=2)),
        *(HumanInTheLoop("*"), ToolPermission(deny="*")),
    ]
    agent = Agent(FunctionModel(answer), middleware=middleware)
    await agent.run("go")
    assert (await pickle.loads(pickle.dumps(agent)).run("again")).output == "ok"
