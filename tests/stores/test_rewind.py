"""A rewind takes a thread back in place, and undoes neither counts nor records."""

import shutil
from pathlib import Path

import pytest

from enfold import Agent, Run, ToolCall, UserMessage, before_model
from enfold.errors import ThreadError, ThreadNotFoundError
from enfold.stores import MemoryStore, SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import Approve, HumanInTheLoop, ModelCallLimit

pytestmark = pytest.mark.anyio


async def note(run: Run):
    """Take a note."""
    run.update(noted=True)
    return "Noted."


def reply(request):
    return ToolCall("1", "note") if request.messages[-1].text == "Note" else "Yes."


@pytest.fixture(params=["memory", "sqlite"])
def agent(request, tmp_path):
    store = MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "db")
    return Agent(FunctionModel(reply), tools=[note], store=store)


def texts(messages):
    return [one.text for one in messages]


async def test_history_and_state_go_back_and_an_id_can_be_used_again(agent):
    await agent.run("Hi", thread_id="t")
    for text in "Note", "Other", "Note":
        await agent.run(UserMessage(text, id="m"), thread_id="t")
        assert ("noted" in await agent.state("t")) == (text == "Note")
        await agent.threads.rewind("t", before="m")
        thread = await agent.threads.get("t")
        assert (texts(thread.messages), thread.state, thread.status) == (["Hi", "Yes."], {}, "done")
    assert texts(await agent.threads.originals("t")).count("Noted.") == 2
    await agent.threads.fork("t", "then", turn=2)
    assert texts(await agent.history("then"))[2:] == ["Note", "", "Noted.", "Yes."]


async def test_before_a_reply_it_is_answered_anew(agent):
    result = await agent.run("Hi", thread_id="t")
    await agent.threads.rewind("t", before=result.messages[1].id)
    assert (await agent.threads.get("t")).status == "unfinished"
    assert texts((await agent.resume("t")).messages) == ["Hi", "Yes."]


async def test_it_brings_back_what_was_trimmed(agent):
    keep_last = before_model(lambda state, run: {"messages": state["messages"][-1:]})
    await agent.run("Hi", thread_id="t")
    await agent.run(UserMessage("Two", id="m"), thread_id="t")
    await agent.run("Three", thread_id="t", middleware=[keep_last])
    before = [one.id for one in await agent.threads.originals("t")]
    await agent.threads.rewind("t", before="m")
    assert texts(await agent.history("t")) == ["Hi", "Yes."]
    assert [one.id for one in await agent.threads.originals("t")] == before


async def test_it_buys_nothing_under_a_limit(agent):
    agent, statuses = agent.with_middleware(ModelCallLimit(thread_limit=2)), []
    for _ in range(3):
        statuses.append((await agent.run(UserMessage("Hi", id="m"), thread_id="t")).status)
        await agent.threads.rewind("t", before="m")
    assert statuses == ["done", "done", "incomplete"]


async def test_it_gives_up_a_pause_and_its_timer_and_keeps_the_answers(agent):
    agent = agent.with_middleware(HumanInTheLoop(["note"], expires_in=3600))
    [question] = (await agent.run(UserMessage("Note", id="m"), thread_id="t")).interrupts
    await agent.resume("t", {question.id: Approve()}, by="boss")
    await agent.run("Note", thread_id="t")
    await agent.threads.rewind("t", before="m")
    thread = await agent.threads.get("t")
    assert (thread.messages, thread.interrupts, await agent.threads.timers()) == ([], [], [])
    assert [one.by for one in thread.answers] == ["boss"]


async def test_an_unknown_thread_or_message_changes_nothing(agent):
    with pytest.raises(ThreadNotFoundError):
        await agent.threads.rewind("t", before="m")
    await agent.run("Hi", thread_id="t")
    with pytest.raises(ThreadError, match="no message"):
        await agent.threads.rewind("t", before="m")
    assert len(await agent.history("t")) == 2


async def test_a_thread_of_the_first_format(tmp_path):
    db = shutil.copy(Path(__file__).parent / "fixtures" / "format_1.db", tmp_path)
    threads = Agent(FunctionModel(reply), store=SQLiteStore(db)).threads
    messages = (await threads.get("done")).messages
    cut = max(n for n, one in enumerate(messages) if one.role == "user")
    await threads.rewind("done", before=messages[cut].id)
    assert (await threads.get("done")).messages == messages[:cut]
    assert await threads.originals("done") == messages
