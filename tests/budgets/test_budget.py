import anyio
import pytest

from enfold import Agent, AssistantMessage, MiddlewareError, Usage, tool
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import Approve, Budget, Cache, HumanInTheLoop, LimitError, When, cost_of
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio
STEP = AssistantMessage("", [call("echo", text="x")], usage=Usage(900, 100))
PRICES = {"test:scripted": {"input": 1000, "output": 1000}}  # so that a step costs $1


def endless(*middleware):
    return scripted(*[STEP] * 40, tools=[echo], middleware=middleware)


def delegating(child, *middleware, count=1, task="go"):
    @tool
    async def delegate() -> str:
        return (await child.run(task)).output

    calls = [call("delegate", str(n)) for n in range(count)]
    return scripted(*[calls] * 3, "done", tools=[delegate], middleware=middleware)


@pytest.mark.parametrize(
    ("options", "calls", "words"),
    [
        ({"tokens": 3000}, 3, "3,000 tokens"),
        ({"input_tokens": 1800}, 2, "1,800 input tokens"),
        ({"output_tokens": 350, "tokens": 10**6}, 4, "350 output tokens"),
        ({"cost": 2.5, "prices": PRICES}, 3, "$2.5"),
        ({"tokens": 0}, 0, "0 tokens"),
    ],
)
async def test_a_run_stops_at_its_budget(options, calls, words):
    agent = endless(Budget(**options))
    for runs in (1, 2):
        assert words in (await agent.run("go", thread_id="t")).output
        assert len(agent.model.requests) == calls * runs


async def test_a_thread_budget_covers_all_its_runs():
    answer = AssistantMessage("ok", usage=Usage(900, 100))
    budget = Budget(tokens=2000, per="thread", exit_behavior="error")
    agent = scripted(*[answer] * 3, middleware=[budget])
    for _ in range(2):
        await agent.run("go", thread_id="t")
    with pytest.raises(LimitError, match="this thread has used") as caught:
        await agent.run("go", thread_id="t")
    assert caught.value.limit == "Budget"
    assert (await agent.run("go", thread_id="other")).output == "ok"


async def test_a_request_that_cannot_fit_is_not_sent():
    agent = endless(Budget(tokens=1000))
    assert "would take this run past" in (await agent.run("word " * 5000)).output
    assert agent.model.requests == []


async def test_a_pause_keeps_the_amount():
    agent = endless(Budget(cost=2, prices=PRICES), HumanInTheLoop([echo]))
    result = await agent.run("go", thread_id="t")
    while result.status == "paused":
        result = await agent.resume("t", {result.interrupts[0].id: Approve()})
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("own", [lambda b: [], lambda b: [b], lambda b: [When(bool, b)]])
async def test_a_child_draws_once_on_its_parents_budget(own):
    budget = Budget(tokens=3000)
    child = endless(*own(budget))
    parent = delegating(child, budget)
    assert "3,000 tokens" in (await parent.run("go")).output
    assert (len(parent.model.requests), len(child.model.requests)) == (1, 3)


async def test_a_grandchild_is_covered_and_its_spending_outlasts_the_error():
    grandchild = endless()
    budget = Budget(tokens=3000, per="thread", exit_behavior="error")
    agent = delegating(delegating(grandchild), budget)
    for _ in range(2):
        with pytest.raises(LimitError):
            await agent.run("go", thread_id="t")
        assert len(grandchild.model.requests) == 3


async def test_a_childs_own_budget_stops_only_the_child():
    child = endless(Budget(tokens=1000))
    assert (await delegating(child, Budget(tokens=10**6)).run("go")).output == "done"
    assert len(child.model.requests) == 3


async def test_parallel_children_do_not_all_fit_in_the_same_room():
    sent = []

    async def slow(request):
        sent.append(1)
        await anyio.sleep(0.05)
        return AssistantMessage("ok", usage=Usage(1000, 1))

    child = Agent(FunctionModel(slow))
    await delegating(child, Budget(tokens=3500), count=10, task="x" * 4000).run("go")
    assert len(sent) == 3


async def test_concurrent_runs_have_a_budget_each():
    agent = Agent(FunctionModel(lambda r: STEP), tools=[echo], middleware=[Budget(tokens=2000)])
    used = []

    async def run():
        used.append((await agent.run("go")).usage.total_tokens)

    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(run)
    assert used == [2000] * 20


async def test_a_server_that_reports_no_usage_is_not_free_but_a_cache_hit_is():
    budget = Budget(output_tokens=150, per="thread")
    silent = scripted(*["x" * 400] * 3, middleware=[budget])
    outputs = [(await silent.run("go", thread_id="t")).output for _ in range(3)]
    assert ["budget" in output for output in outputs] == [False, False, True]

    cached = scripted("x" * 400, middleware=[budget, Cache()])
    await cached.run("go")
    assert "used_tokens" not in (await cached.run("go", thread_id="t")).state


async def test_a_model_without_a_price_is_not_called():
    agent = endless(Budget(cost=1))
    with pytest.raises(MiddlewareError, match="no price for test:scripted"):
        await agent.run("go")
    assert agent.model.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": -1},
        {"cost": float("nan")},
        {"tokens": 1, "per": "day"},
        {"cost": 1, "prices": {"a:b": {"input": 1}}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="Give"):
        Budget(**options)


@pytest.mark.parametrize(
    ("model", "dollars"),
    [
        ("openai:gpt-4o", 0.0025 + 0.001),
        ("azure:gpt-4o", 0.0025 + 0.001),
        ("gpt-4o", 0.0025 + 0.001),
        ("anthropic:claude-sonnet-4-5", 0.003 + 0.0015),
        ("bedrock:amazon.nova-pro-v1:0", 0.0008 + 0.00032),
        ("gemini:gemini-2.5-flash", 0.0003 + 0.00025),
        ("local:anything", 0),
        ("ollama:llama3:8b", 0),
    ],
)
def test_list_prices(model, dollars):
    assert cost_of(Usage(1000, 100), model) == pytest.approx(dollars)


def test_cached_tokens_have_their_own_prices():
    usage = Usage(1000, 0, cache_read_tokens=600, cache_write_tokens=300)
    dollars = pytest.approx((100 * 3 + 600 * 0.3 + 300 * 3.75) / 1e6)
    rates = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}
    assert cost_of(usage, "anthropic:claude-sonnet-4-5") == dollars
    assert cost_of(usage, "my:model", prices={"my:model": rates}) == dollars


@pytest.mark.parametrize("model", ["openai:no-such-model", "ollama:big-cloud", ScriptedModel([])])
def test_an_unknown_price_is_none(model):
    assert cost_of(Usage(1, 1), model) is None
