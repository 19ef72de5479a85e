"""An agent as a tool: what reaches the child, and what comes back."""

import operator
import pickle
from dataclasses import dataclass
from typing import Annotated, TypedDict

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Run,
    TextDelta,
    Usage,
    before_model,
    middleware_scope,
    tool,
)
from enfold.testing import FunctionModel
from enfold_middleware import Budget, ModelCallLimit
from support.agents import call, echo, results, scripted, task_ids, texts

pytestmark = pytest.mark.anyio

threads = pytest.mark.parametrize("thread_id", [None, "t"])


def parent_of(child, *tasks, **settings):
    calls = [call(child.name, str(n), task=task) for n, task in enumerate(tasks or ["go"])]
    return scripted(calls, "done", tools=[child.as_tool()], **settings)


def repeat(request):
    return f"did {request.messages[0].text}"


@threads
async def test_a_child_sees_only_its_task_and_the_context(thread_id):
    child = scripted("found it", name="finder", system_prompt="Find things.")
    result = await parent_of(child, "find x").run("private", thread_id=thread_id, context="ctx")
    (request,) = child.model.requests
    assert (texts(request.messages), request.system_prompt) == (["find x"], "Find things.")
    assert (request.run.context, request.run.depth, request.run.thread_id) == ("ctx", 1, thread_id)
    assert texts(results(result.messages)) == ["found it"]


@threads
async def test_a_second_call_starts_afresh(thread_id):
    child = Agent(FunctionModel(lambda request: str(len(request.messages))), name="child")
    again = call("child", task="same")
    parent = scripted(again, again, "done", tools=[child.as_tool()])
    result = await parent.run("go", thread_id=thread_id)
    assert texts(results(result.messages)) == ["1", "1"]


@threads
async def test_parallel_children_overlap_and_keep_their_state_private(thread_id):
    class Notes(TypedDict):
        notes: Annotated[list[str], operator.add]

    arrived, everyone = [], anyio.Event()

    @before_model
    async def meet(state, run):
        arrived.append(state.get("secret"))
        if len(arrived) == 3:
            everyone.set()
        await everyone.wait()
        return {"notes": ["mine"]}

    child = Agent(FunctionModel(repeat), middleware=[meet], state_schema=Notes, name="child")
    parent = parent_of(child, "a", "b", "c")
    result = await parent.run("go", state={"secret": 1}, thread_id=thread_id)
    assert texts(results(result.messages)) == ["did a", "did b", "did c"]
    assert arrived == [None] * 3
    assert "notes" not in result.state


async def test_a_typed_answer_comes_back_as_json_and_no_answer_is_said_so():
    @dataclass
    class City:
        name: str

    typed = scripted('{"name": "Oslo"}', output_type=City, name="child")
    assert results((await parent_of(typed).run("go")).messages)[0].text == '{"name":"Oslo"}'
    silent = await parent_of(scripted("", name="child")).run("go")
    assert "without an answer" in results(silent.messages)[0].text


@threads
async def test_usage_adds_up_through_grandchildren(thread_id):
    def spending(name, tokens, *tools):
        calls = [call(one.name, task="go") for one in tools]
        script = [AssistantMessage("", calls, Usage(tokens, 1))] if calls else []
        script.append(AssistantMessage("ok", usage=Usage(tokens, 1)))
        return scripted(*script, tools=tools, name=name)

    top = spending("top", 1, spending("middle", 10, spending("leaf", 100).as_tool()).as_tool())
    assert (await top.run("go", thread_id=thread_id)).usage == Usage(122, 5)


@threads
@pytest.mark.parametrize(
    "limit", [lambda: Budget(tokens=5000), lambda: ModelCallLimit(run_limit=5)]
)
async def test_the_parents_limits_stop_a_child(limit, thread_id):
    endless = AssistantMessage("", [call("echo", text="x")], Usage(1000, 0))
    child = Agent(FunctionModel(lambda request: endless), tools=[echo], name="child")
    result = await parent_of(child, middleware=[limit()]).run("go", thread_id=thread_id)
    assert result.usage.input_tokens == 4000 + 1000 * ("budget" in result.output)
    assert "I stopped" in result.output


async def test_scoped_middleware_reach_a_child_and_the_agents_own_do_not():
    def spy(seen):
        return before_model(lambda state, run: seen.append(run.agent.name))

    scoped, own = [], []
    with middleware_scope(spy(scoped)):
        await parent_of(scripted("ok", name="child"), middleware=[spy(own)]).run("go")
    assert (scoped, own) == (["agent", "child", "agent"], ["agent", "agent"])


@threads
async def test_cancelling_the_parent_ends_every_child(thread_id):
    ended = []

    @tool
    async def wait(run: Run) -> None:
        """Wait for ever."""
        ended.append("started")
        if len(ended) == 2:
            scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            ended.append("ended")

    child = Agent(FunctionModel(lambda request: call("wait")), tools=[wait], name="child")
    before = task_ids()
    with anyio.CancelScope() as scope:
        await parent_of(child, "a", "b").run("go", thread_id=thread_id)
    assert scope.cancelled_caught
    assert ended == ["started", "started", "ended", "ended"]
    assert task_ids() == before


@pytest.mark.parametrize(("outer", "inner", "deepest"), [(3, 3, 3), (1, 3, 1), (5, 2, 2)])
async def test_depth_is_capped_by_the_tightest_limit(outer, inner, deepest):
    depths = []

    def delegate(request):
        depths.append(request.run.depth)
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("agent", task="again")

    agent = Agent(FunctionModel(delegate))
    for cap in [inner] * 6 + [outer]:
        agent = Agent(FunctionModel(delegate), tools=[agent.as_tool(max_depth=cap)])
    assert "Do it yourself" in (await agent.run("go")).output
    assert max(depths) == deepest


async def test_a_childs_error_is_the_tools_error():
    with pytest.raises(KeyError):
        await parent_of(scripted(KeyError("broken"), name="child")).run("go", thread_id="t")


async def test_a_childs_words_stay_out_of_the_parents_stream():
    async with parent_of(scripted("inner words", name="child")).stream("go") as events:
        assert [e.text async for e in events if isinstance(e, TextDelta)] == ["done"]


async def test_the_tool_is_named_described_and_picklable():
    made = Agent(FunctionModel(repeat)).as_tool(name="helper", description="Helps.")
    copy = pickle.loads(pickle.dumps(made))
    assert (copy.name, copy.description, [*copy.parameters["properties"]]) == (
        "helper",
        "Helps.",
        ["task"],
    )
    result = await scripted(call("helper", task="x"), "done", tools=[copy]).run("go")
    assert texts(results(result.messages)) == ["did x"]
    with pytest.raises(ValueError, match="max_depth starts at 1"):
        scripted().as_tool(max_depth=0)
