"""A fork has the messages, the state and the counts of its point."""

import operator
from typing import Annotated, TypedDict

import pytest

from enfold import Agent, AssistantMessage, Run, SystemMessage, ToolCall, before_model
from enfold.errors import ThreadError
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop, ModelCallLimit

pytestmark = pytest.mark.anyio


class Notes(TypedDict):
    notes: Annotated[list[str], operator.add]


def reply(request):
    last = request.messages[-1]
    if last.text == "Fail":
        raise OSError
    if last.text.startswith("Use "):
        return AssistantMessage(tool_calls=[ToolCall(n, n, {}) for n in last.text.split()[1:]])
    return "Yes."


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(ran):
    async def note(run: Run):
        """Take a note."""
        ran.append("note")
        run.update(notes=["noted"])
        return "Noted."

    async def pay():
        """Pay."""
        ran.append("pay")

    middleware = [ModelCallLimit(thread_limit=8), HumanInTheLoop({"pay": True})]
    return Agent(FunctionModel(reply), tools=[note, pay], middleware=middleware, state_schema=Notes)


def texts(messages):
    return [message.text for message in messages]


async def calls_left(agent, thread_id):
    count = 0
    while (await agent.run("More", thread_id=thread_id)).stop_reason is None:
        count += 1
    return count


@pytest.mark.parametrize("of_a_fork", [False, True])
@pytest.mark.parametrize(
    ("index", "calls", "state", "status"),
    [
        (0, 0, {}, "done"),
        (1, 0, {}, "done"),
        (2, 0, {"plan": "a"}, "unfinished"),
        (3, 1, {"plan": "a"}, "done"),
        (4, 1, {"plan": "b"}, "unfinished"),
        (5, 2, {"plan": "b"}, "unfinished"),
        (6, 2, {"plan": "b", "notes": ["noted"]}, "unfinished"),
        (7, 3, {"plan": "b", "notes": ["noted"]}, "done"),
    ],
)
async def test_before_each_message(agent, any_store, ran, of_a_fork, index, calls, state, status):
    async with agent.replace(store=any_store) as agent:
        await agent.run([SystemMessage("Be brief."), "One"], thread_id="t", state={"plan": "a"})
        await agent.run("Use note", thread_id="t", state={"plan": "b"})
        history = (await agent.run("Three", thread_id="t", state={"plan": "c"})).messages
        if of_a_fork:
            await agent.threads.fork("t", "copy")
        await agent.threads.fork("copy" if of_a_fork else "t", "f", before=history[index].id)
        fork = await agent.threads.get("f")
        assert [m.id for m in fork.messages[:index]] == [m.id for m in history[:index]]
        assert [m.is_error for m in fork.messages[index:]] == ([True] if index == 5 else [])
        assert history[index].id not in [message.id for message in fork.messages]
        assert fork.status == status
        assert await calls_left(agent, "f") == 8 - calls
        now = await agent.state("f")
        assert {key: now[key] for key in ("plan", "notes") if key in now} == state
        assert ran == ["note"]


async def test_resuming_a_fork_answers_anew_and_repeats_no_call(agent, ran):
    history = (await agent.run("Use note", thread_id="t")).messages
    await agent.threads.fork("t", "f", before=history[-1].id)
    result = await agent.resume("f")
    assert (result.messages, ran) == (history, ["note"])
    assert result.messages[-1].id != history[-1].id


async def test_turn_0_and_a_turn_that_was_cut_off(agent):
    await agent.run("One", thread_id="t")
    with pytest.raises(OSError):
        await agent.run("Fail", thread_id="t")
    history = (await agent.run("Three", thread_id="t")).messages
    await agent.threads.fork("t", "none", turn=0)
    await agent.threads.fork("t", "cut", turn=2)
    await agent.threads.fork("t", "edit", before=history[3].id)
    assert (await agent.history("none"), await calls_left(agent, "none")) == ([], 8)
    for thread_id in "cut", "edit":
        assert texts(await agent.history(thread_id)) == ["One", "Yes.", "Fail"]
        assert await calls_left(agent, thread_id) == 6


async def test_a_fork_of_a_paused_turn_keeps_what_ran_and_has_no_question(agent, ran):
    paused = await agent.run("Use note pay", thread_id="t")
    await agent.threads.fork("t", "f", turn=1)
    assert (await agent.threads.get("f")).interrupts == []
    result = await agent.resume("f")
    assert texts(result.messages[2:]) == ["Noted.", "This call was not run.", "Yes."]
    assert (result.state["notes"], ran) == (["noted"], ["note"])
    assert (await agent.threads.get("t")).interrupts == paused.interrupts


async def test_before_a_result_of_a_turn_that_failed_among_its_calls(agent, ran):
    async def fail():
        """Fail."""
        raise OSError

    agent = agent.replace(tools=[*agent.tools, fail], max_parallel_tools=1)
    with pytest.raises(OSError):
        await agent.run("Use note fail", thread_id="t")
    *_, noted, unknown = await agent.history("t")
    await agent.threads.fork("t", "f", before=noted.id)
    await agent.threads.fork("t", "g", before=unknown.id)
    one, other = await agent.resume("f"), await agent.resume("g")
    assert (one.messages[2].is_error, one.state.get("notes", [])) == (True, [])
    assert (other.messages[2].id, other.state["notes"], ran) == (noted.id, ["noted"], ["note"])


async def test_before_a_message_that_set_off_a_summary(agent):
    @before_model
    def summarize(state, run):
        return {"messages": [SystemMessage("Summary."), state["messages"][-1]]}

    first = (await agent.run("One", thread_id="t")).messages
    history = (await agent.run("Two", thread_id="t", middleware=[summarize])).messages
    await agent.threads.fork("t", "f", before=history[1].id)
    await agent.threads.fork("t", "g", before=first[1].id)
    assert texts(await agent.history("f")) == ["One", "Yes."]
    assert texts(await agent.history("g")) == ["One"]


async def test_pruning_erases_earlier_states(agent):
    plain = Agent(agent.model)
    for one in agent, plain:
        await one.run("One", thread_id="t")
        await one.run("Two", thread_id="t")
        await one.threads.prune("t")
    history = await agent.history("t")
    with pytest.raises(ThreadError, match="no longer has its state"):
        await agent.threads.fork("t", "f", before=history[2].id)
    await agent.threads.fork("t", "f", before=history[0].id)
    assert await calls_left(agent, "f") == 8
    await plain.threads.fork("t", "f", before=(await plain.history("t"))[2].id)
    assert texts(await plain.history("f")) == ["One", "Yes."]


async def test_a_point_that_is_not_one_is_refused(agent):
    message = (await agent.run("One", thread_id="t")).messages[0]
    for point, error, words in [
        ({"before": "other"}, ThreadError, "no message with the id 'other'"),
        ({"before": message}, TypeError, r"use its \.id"),
        ({"before": message.id, "turn": 1}, ValueError, "not both"),
        ({"turn": -1}, ThreadError, "0 to 1"),
    ]:
        with pytest.raises(error, match=words):
            await agent.threads.fork("t", "f", **point)
    assert await agent.threads.get("f") is None
