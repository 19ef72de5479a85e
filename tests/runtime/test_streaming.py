"""Events, backpressure, withdrawal and guards."""

from typing import Literal

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Progress,
    ReasoningDelta,
    Reply,
    Run,
    TextDelta,
    ToolCallDelta,
    ToolEnd,
    ToolStart,
    Usage,
    UserMessage,
    Withdrawn,
    after_agent,
    after_model,
    before_model,
    transform_stream,
    wrap_agent,
    wrap_model_call,
)
from enfold.testing import FunctionModel, ScriptedModel
from support.agents import call, echo, scripted, streamed, task_ids

pytestmark = pytest.mark.anyio


def shown(events):
    """The replies that a consumer ends up showing."""
    replies, text = [], ""
    for event in events:
        if isinstance(event, TextDelta):
            text += event.text
        elif isinstance(event, Withdrawn | Reply):
            replies += [text] if isinstance(event, Reply) else []
            text = ""
    assert text == ""
    return replies


def raw(events):
    return "".join(event.text for event in events if isinstance(event, TextDelta))


@transform_stream
async def shout(deltas, run):
    async for delta in deltas:
        yield TextDelta(delta.text.upper())


async def test_the_events_of_a_run():
    async def work(run: Run):
        await run.emit({"half": True})

    agent = scripted(call("work"), AssistantMessage("a b", reasoning="hm"), tools=[work])
    events, result = await streamed(agent.stream("go"))
    kinds = [ToolCallDelta, Reply, ToolStart, Progress, ToolEnd]
    kinds += [ReasoningDelta, TextDelta, TextDelta, Reply]
    assert [type(event) for event in events] == kinds
    assert raw(events) == result.output == "a b"


@pytest.mark.parametrize("middleware", [[], [shout]])
async def test_a_slow_consumer_slows_the_model_and_leaving_cancels_it(middleware):
    log = []

    async def endless(request):
        try:
            while True:
                log.append("delta")
                yield "x"
        finally:
            log.append("closed")

    before = task_ids()
    async with Agent(FunctionModel(endless), middleware=middleware).stream("go") as events:
        await anext(events)
        await anyio.wait_all_tasks_blocked()
        assert len(log) < 600  # two buffers of 128, each refilled once
    assert (log[-1], task_ids()) == ("closed", before)
    with pytest.raises(RuntimeError, match="not finished"):
        _ = events.result


@pytest.mark.parametrize("middleware", [[], [shout]])
async def test_a_retry_withdraws_partial_output(middleware):
    failures = [KeyError()]

    async def flaky(request):
        yield "A"
        await anyio.wait_all_tasks_blocked()
        if failures:
            raise failures.pop()
        yield "B"

    @wrap_model_call
    async def retry(request):
        try:
            yield request
        except KeyError:
            yield request

    agent = Agent(FunctionModel(flaky), middleware=[retry, *middleware])
    events, _ = await streamed(agent.stream("go"))
    assert events[:-1] == [TextDelta("A"), Withdrawn(), TextDelta("A"), TextDelta("B")]


async def test_errors_come_unwrapped_and_after_the_events():
    async def failing(request):
        yield "a"
        raise KeyError

    agent, seen = Agent(FunctionModel(failing)), []
    with pytest.raises(KeyError):
        async with agent.stream("go") as events:
            async for event in events:
                seen.append(event)
    assert seen == [TextDelta("a")]
    with pytest.raises(ZeroDivisionError):
        async with agent.stream("go"):
            raise ZeroDivisionError


async def test_transforms_run_innermost_first_and_only_on_the_stream():
    def tagging(tag):
        async def hook(deltas, run):
            yield TextDelta("".join([delta.text async for delta in deltas]) + tag)

        return transform_stream(hook)

    events, result = await streamed(
        scripted("a b", middleware=[tagging("<1"), tagging("<2")]).stream("go")
    )
    assert (shown(events), result.output) == (["a b<2<1"], "a b")


async def test_a_transform_may_stop_early():
    @transform_stream
    async def first_only(deltas, run):
        yield await anext(deltas)

    events, result = await streamed(scripted("w " * 99, middleware=[first_only]).stream("go"))
    assert (raw(events), result.output) == ("w", "w " * 99)


def rewrite(state, run):
    return {"messages": [*state["messages"][:-1], AssistantMessage("clean")]}


async def replace_reply(request):
    yield request
    yield AssistantMessage("clean")


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize(
    ("hook", "function"),
    [(after_model, rewrite), (after_agent, rewrite), (wrap_model_call, replace_reply)],
)
async def test_a_rewritten_reply_is_withdrawn_and_under_a_guard_never_seen(hook, function, guard):
    agent = scripted("the secret", middleware=[hook(function, guard=guard)])
    events, _ = await streamed(agent.stream("go", thread_id="t"))
    assert shown(events) == ["clean"]
    assert ("secret" in repr(events)) is not guard
    if guard:
        assert b"secret" not in b"".join((await agent.store.read("t", everything=True))[1])


async def test_input_that_a_guard_removes_or_blocks_is_not_stored():
    @before_model(guard=True)
    def check(state, run):
        if "forbidden" in state["messages"][-1].text:
            raise PermissionError
        return {"messages": [m.replace(content="hidden") for m in state["messages"]]}

    agent = scripted("ok", middleware=[check])
    with pytest.raises(PermissionError):
        await agent.run("forbidden secret", thread_id="t")
    await agent.run("secret", thread_id="t")
    assert b"secret" not in b"".join((await agent.store.read("t", everything=True))[1])


async def test_answers_that_no_model_streamed_are_streamed():
    stop = before_model(lambda s, r: {"jump_to": "end", "append": AssistantMessage("Limit.")})
    events, _ = await streamed(scripted(middleware=[stop]).stream("go"))
    assert shown(events) == ["Limit."]
    direct = echo.replace(return_direct=True)
    events, _ = await streamed(scripted(call("echo", text="a"), tools=[direct]).stream("go"))
    assert shown(events) == ["", "a"]


async def test_each_reply_is_told_once_when_late_hooks_reopen_the_loop():
    @after_agent
    def again(state, run):
        return {"jump_to": "model", "append": UserMessage("more")} if run.step == 1 else None

    @wrap_agent
    async def passing(request):
        yield request

    events, _ = await streamed(scripted("a", "a", middleware=[again, passing]).stream("go"))
    assert (shown(events), raw(events)) == (["a", "a"], "aa")


async def test_side_calls_and_nested_runs_are_silent_and_counted():
    costly = AssistantMessage("inner", usage=Usage(input_tokens=5, output_tokens=1))

    @before_model
    async def consult(state, run):
        await ScriptedModel([costly]).ask("psst")
        await scripted(costly).run("psst")

    agent = scripted(costly.replace(content="outer"), middleware=[consult])
    events, result = await streamed(agent.stream("go"))
    assert (raw(events), result.usage) == ("outer", Usage(15, 3))


async def test_in_an_open_agent_a_generator_may_be_closed_by_another_task():
    async def endless(request):
        while True:
            yield "x"

    async def body():
        async with agent.stream("go") as events:
            async for event in events:
                yield event

    async with Agent(FunctionModel(endless)) as agent:
        before, generator = task_ids(), body()
        async with anyio.create_task_group() as group:
            group.start_soon(first, generator)
        await generator.aclose()
        await anyio.wait_all_tasks_blocked()
        assert task_ids() == before


async def first(generator):
    await anext(generator)


async def test_a_typed_answer_that_is_a_string_is_told_once():
    agent = scripted('{"value":"no"}', output_type=Literal["yes", "no"])
    events, result = await streamed(agent.stream("go"))
    assert result.output == "no"
    assert [type(event) for event in events] == [TextDelta, Reply]


async def test_a_reply_that_recurs_is_told_each_time():
    again = AssistantMessage("Looking.", [call("echo", text="a")])
    events, _ = await streamed(scripted(again, again, "done", tools=[echo]).stream("go"))
    assert [type(event) for event in events if type(event) in (Reply, Withdrawn)] == [Reply] * 3
