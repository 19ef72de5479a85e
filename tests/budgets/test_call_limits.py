import pytest

from enfold import (
    Agent,
    MiddlewareError,
    ServerError,
    after_model,
    before_model,
    tool,
    wrap_model_call,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import Approve, HumanInTheLoop, LimitError, ModelCallLimit, ToolCallLimit
from support.agents import assert_valid, call, echo, results, scripted, streamed

pytestmark = pytest.mark.anyio


def endless(*middleware, **settings):
    return scripted(*[call("echo", text="x")] * 40, tools=[echo], middleware=middleware, **settings)


def echoes(count):
    return [call("echo", str(n), text=str(n)) for n in range(count)]


def ran(result):
    return [message.text for message in results(result.messages) if not message.is_error]


async def approving(agent):
    result = await agent.run("go", thread_id="t")
    while result.status == "paused":
        result = await agent.resume("t", {result.interrupts[0].id: Approve()})
    return result


@wrap_model_call
async def retry_forever(request):
    while True:
        try:
            yield request
            return
        except ServerError:
            continue


async def test_a_run_ends_with_a_notice_and_the_next_starts_at_zero():
    agent = endless(ModelCallLimit(run_limit=2))
    events, result = await streamed(agent.stream("go", thread_id="t"))
    assert "limit of 2 model call(s)" in result.output
    assert events[-1].message.text == result.output
    assert_valid((await agent.run("go", thread_id="t")).messages)
    assert len(agent.model.requests) == 4


@pytest.mark.parametrize("exit_behavior", ["end", "error"])
async def test_a_thread_keeps_its_count_in_the_store(tmp_path, exit_behavior):
    calls = []
    for thread_id in ("t", "t", "t", "other"):
        limit = ModelCallLimit(run_limit=2, thread_limit=3, exit_behavior=exit_behavior)
        agent = endless(limit, store=SQLiteStore(tmp_path / "t.db"))
        if exit_behavior == "error":
            with pytest.raises(LimitError, match="ModelCallLimit: this"):
                await agent.run("go", thread_id=thread_id)
        else:
            await agent.run("go", thread_id=thread_id)
        calls.append(len(agent.model.requests))
    assert calls == [2, 1, 0, 2]


async def test_a_pause_does_not_reset_the_count():
    agent = endless(ModelCallLimit(run_limit=2), HumanInTheLoop([echo]))
    assert "limit of 2" in (await approving(agent)).output
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("order", [1, -1])
async def test_retries_count_and_their_failure_is_not_passed_off_as_an_answer(order):
    middleware = [ModelCallLimit(run_limit=3), retry_forever][::order]
    agent = scripted(*[ServerError("down")] * 9, middleware=middleware)
    with pytest.raises(LimitError) as caught:
        await agent.run("go")
    assert isinstance(caught.value.__cause__, ServerError)
    assert len(agent.model.requests) == 3


async def test_side_calls_count_and_a_jump_skips_nothing():
    aside = ScriptedModel(["ok"] * 9)

    @before_model
    async def consult(state, run):
        await aside.ask("?")

    again = after_model(lambda state, run: {"jump_to": "model"})
    agent = scripted(*"abcdef", middleware=[ModelCallLimit(run_limit=4), consult, again])
    assert "limit of 4" in (await agent.run("go")).output
    assert (len(agent.model.requests), len(aside.requests)) == (2, 2)


async def test_a_tool_that_keeps_asking_a_model_is_stopped():
    aside = ScriptedModel(["ok"] * 9)

    @tool
    async def ponder() -> str:
        while True:
            await aside.ask("?")

    agent = scripted(call("ponder"), tools=[ponder], middleware=[ModelCallLimit(run_limit=3)])
    result = await agent.run("go")
    assert "The tool was stopped" in results(result.messages)[0].text
    assert len(aside.requests) == 2


async def test_a_notice_cannot_stand_in_for_a_typed_answer():
    with pytest.raises(LimitError):
        await endless(ModelCallLimit(run_limit=1), output_type=int).run("go")


async def test_tool_calls_are_admitted_in_order():
    limit = ToolCallLimit(run_limit=3)
    result = await scripted(echoes(8), "done", tools=[echo], middleware=[limit]).run("go")
    assert (ran(result), result.output) == (["0", "1", "2"], "done")
    assert_valid(result.messages)


async def test_a_limit_on_one_tool_leaves_the_others_alone():
    other = echo.replace(name="other")
    calls = [*echoes(2), call("other", "o", text="o")]
    limits = [ToolCallLimit(tool_name=echo, run_limit=1), ToolCallLimit(run_limit=9)]
    agent = scripted(calls, "done", tools=[echo, other], middleware=limits)
    assert ran(await agent.run("go")) == ["0", "o"]


async def test_ending_answers_every_call_and_counts_none_of_them():
    other = echo.replace(name="other")
    limit = ToolCallLimit(tool_name="echo", thread_limit=2, exit_behavior="end")
    script = [call("other", "o", text="o"), *echoes(3)], echoes(2), "done"
    agent = scripted(*script, tools=[echo, other], middleware=[limit])
    first = await agent.run("go", thread_id="t")
    assert "limited to 2 call(s) to echo" in first.output
    assert ran(first) == []
    second = await agent.run("less", thread_id="t")
    assert (ran(second), second.output) == (["0", "1"], "done")
    assert_valid(second.messages)


async def test_an_error_leaves_the_thread_usable():
    limit = ToolCallLimit(run_limit=1, exit_behavior="error")
    agent = scripted(echoes(2), "done", tools=[echo], middleware=[limit])
    with pytest.raises(LimitError, match="limited to 1"):
        await agent.run("go", thread_id="t")
    result = await agent.run("again", thread_id="t")
    assert [("was not run" in one.text) for one in results(result.messages)] == [True, True]


async def test_a_model_that_keeps_trying_is_stopped():
    agent = endless(ToolCallLimit(run_limit=1, max_refusals=3))
    assert "limited to 1" in (await agent.run("go")).output
    assert len(agent.model.requests) == 4


async def test_a_tool_call_that_pauses_counts_once():
    result = await approving(endless(ToolCallLimit(run_limit=2), HumanInTheLoop([echo])))
    assert ran(result) == ["x", "x"]


@pytest.mark.parametrize("direct", [False, True])
async def test_the_limits_add_no_write_and_keep_nothing_of_finished_subagents(direct):
    async def stored(*middleware):
        def reply(request):
            return "done" if results(request.messages) else call("echo", text="a")

        tools = [tool(return_direct=direct)(echo.function)]
        child = Agent(FunctionModel(reply), tools=tools, name="child")
        tasks = [call("child", task=str(number)) for number in range(5)]
        agent = scripted(*tasks, "done", tools=[child.as_tool()], middleware=middleware)
        result = await agent.run("go", thread_id="t")
        return (await agent.store.threads())[0].entries, result.state

    writes, state = await stored(ToolCallLimit(run_limit=20), ModelCallLimit(run_limit=20))
    assert writes == (await stored())[0]
    assert state["used_tool_calls"]["run"] == {"calls": 10}
    assert len(state["used_tool_calls"]["notes"]) <= 2  # the run's own, and the last child's


async def test_limits_reach_children_that_lack_the_named_tool():
    plain, child = Agent(FunctionModel(lambda request: "hi")), endless()

    @tool
    async def delegate() -> str:
        await plain.run("go")
        return str(len(ran(await child.run("go"))))

    limit = ToolCallLimit(tool_name=echo, run_limit=3)
    script = echoes(1), call("delegate"), "done"
    agent = scripted(*script, tools=[echo, delegate], middleware=[limit])
    assert ran(await agent.run("go")) == ["0", "2"]


@pytest.mark.parametrize("kind", [ModelCallLimit, ToolCallLimit])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_limit": -1},
        {"run_limit": "3"},
        {"run_limit": 3, "thread_limit": 2},
        {"run_limit": 1, "exit_behavior": "stop"},
    ],
)
def test_bad_options_are_refused(kind, options):
    with pytest.raises(ValueError, match=r"limit|exit_behavior"):
        kind(**options)


def test_a_misspelt_tool_is_refused():
    with pytest.raises(MiddlewareError, match="'ecko'"):
        endless(ToolCallLimit(tool_name="ecko", run_limit=1))
