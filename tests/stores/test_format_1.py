"""A database that format 1 wrote must open, whole, in every later release."""

import runpy
import shutil
from pathlib import Path

import pytest

from enfold import AssistantMessage, Image, ToolCall, ToolMessage, Usage, UserMessage
from enfold.messages import ProviderData

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parent / "fixtures"
make_agent = runpy.run_path(str(FIXTURES / "make_format_1.py"))["make_agent"]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(tmp_path, ran):
    return make_agent(shutil.copy(FIXTURES / "format_1.db", tmp_path), ["Next."], ran)


def texts(messages):
    return [message.text for message in messages]


async def test_the_list(agent):
    assert [(t.id, t.status, t.entries, t.leased) for t in await agent.threads.list()] == [
        ("done", "done", 12, False),
        ("paused", "paused", 11, False),
        ("replaced", "done", 7, False),
        ("unfinished", "unfinished", 4, False),
    ]


async def test_the_finished_thread(agent):
    thread = await agent.threads.get("done")
    assert thread.messages == [
        UserMessage(["Weather here?", Image("data:image/png;base64,AAAA")]),
        AssistantMessage(
            tool_calls=[ToolCall("c0", "weather", {"city": "Oslo"})],
            reasoning="Look it up.",
            private=ProviderData("acme", {"signature": "abc"}),
        ),
        ToolMessage("4 °C in Oslo", tool_call_id="c0", name="weather"),
        AssistantMessage("Cold."),
        UserMessage("And Bergen?"),
        AssistantMessage(tool_calls=[ToolCall("c0", "weather", {"city": "Bergen"})]),
        ToolMessage("4 °C in Bergen", tool_call_id="c0", name="weather"),
        AssistantMessage("The same.", usage=Usage(30, 5, 10), finish_reason="stop", model="m"),
    ]
    assert thread.state == {
        "cities": ["Oslo", "Bergen"],
        "seen": {"Oslo": 4, "Bergen": 4},
        "unit": "°C",
    }
    assert (thread.turns, thread.usage) == (2, Usage(30, 5, 10))

    result = await agent.run("More.", thread_id="done")
    assert result.messages[:-2] == thread.messages
    await agent.threads.fork("done", "fork", turn=1)
    assert await agent.history("fork") == thread.messages[:4]


async def test_the_paused_thread(agent, ran):
    [question] = (await agent.threads.get("paused")).interrupts
    assert (question.id, question.payload) == ("9eb23adb576f3e39", {"refund": 70})
    assert question.schema == {"type": "boolean"}
    result = await agent.resume("paused", {question.id: True})
    assert texts(result.messages[2:]) == ["4 °C in Oslo", "Refunded 5.", "Refunded 70.", "Next."]
    assert (ran, result.state["cities"]) == (["refund"], ["Oslo"])


async def test_the_unfinished_thread(agent, ran):
    result = await agent.resume("unfinished")
    weather, ship, track, reply = texts(result.messages[2:])
    assert (weather, track, reply) == ("4 °C in Oslo", "In Oslo.", "Next.")
    assert "outcome unknown" in ship
    assert (ran, result.state["cities"]) == (["track"], ["Oslo"])


async def test_the_thread_whose_history_was_replaced(agent):
    later = ["Sum up.", "Greetings, so far.", "Goodbye.", "Bye."]
    live = ["They said hello.", "Hi.", *later]
    assert texts(await agent.history("replaced")) == live
    originals = await agent.threads.originals("replaced")
    assert texts(originals) == ["Hello. " * 2500, "Hi.", "They said hello.", *later]
    await agent.threads.prune("replaced")
    assert texts(await agent.threads.originals("replaced")) == live
