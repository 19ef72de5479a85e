"""A server's elicitation is a pause."""

import anyio
import pytest

from enfold import Agent, AssistantMessage, ResumeError, ToolCall, task_group
from enfold.mcp import MCPTools, _calls
from enfold.testing import FunctionModel, ScriptedModel
from support.mcp import agent_with, call, calling, slow_on_trio, stdio, text, until

pytestmark = pytest.mark.anyio

slow = pytest.mark.slow


def seats(count):
    return {"action": "accept", "content": {"count": count}}


@pytest.fixture(params=["url", "url_with_sessions"])
def over_http(request):
    return MCPTools(request.getfixturevalue(request.param))


async def ask(agent, log):
    result = await agent.run("go", thread_id=log.name, context=calling("book", log=str(log)))
    (question,) = result.interrupts
    assert question.payload["message"] == f"How many seats for {log.name}?"
    return question


async def answer(agent, log, question, given):
    return (await agent.resume(log.name, {question.id: given})).messages[-2]


async def test_each_thread_gets_its_own_question(over_http, tmp_path):
    async def book(count):
        log = tmp_path / str(count)
        question = await ask(agent, log)
        with pytest.raises(ResumeError, match="does not fit"):
            await answer(agent, log, question, seats("many"))
        assert (await answer(agent, log, question, seats(count))).text == f"{count} booked"
        assert log.read_text().count("booked") == 1

    async with agent_with(over_http) as agent, task_group() as group:
        for count in range(3):
            group.start_soon(book, count)


@slow_on_trio
async def test_a_declined_question_and_one_without_a_thread_book_nothing(over_http, tmp_path):
    log = tmp_path / "log"
    async with agent_with(over_http) as agent:
        assert (await answer(agent, log, await ask(agent, log), {"action": "decline"})).is_error
        assert (await call(agent, "book", log=str(log))).is_error
    assert "booked" not in log.read_text()


async def test_questions_of_one_round_are_answered_one_at_a_time(url_with_sessions, tmp_path):
    calls = [ToolCall(name, "book", {"log": str(tmp_path / name)}) for name in "ab"]
    async with agent_with(MCPTools(url_with_sessions)) as agent:
        result = await agent.run("go", thread_id="t", context=AssistantMessage("", calls))
        for count, question in enumerate(result.interrupts):
            result = await agent.resume("t", {question.id: seats(count)})
    assert [message.text for message in result.messages[2:4]] == ["0 booked", "1 booked"]
    assert (tmp_path / "b").read_text().split() == ["asked", "booked"]


async def test_a_stateless_call_resumes_on_another_connection(url, tmp_path):
    agent, log = agent_with(MCPTools(url)), tmp_path / "log"
    assert (await answer(agent, log, await ask(agent, log), seats(2))).text == "2 booked"


@slow
async def test_a_stateless_call_resumes_after_its_server_has_restarted(tmp_path):
    async with agent_with(stdio()) as agent:
        question = await ask(agent, log := tmp_path / "log")
        with pytest.raises(Exception, match="has stopped"):
            await call(agent, "die")
        assert (await answer(agent, log, question, seats(2))).text == "2 booked"


@pytest.mark.parametrize("how", ["closed", "expired"])
@slow_on_trio
async def test_a_lost_call_is_made_again_only_by_the_model(
    url_with_sessions, tmp_path, monkeypatch, how
):
    log = tmp_path / "log"
    first, again = (ToolCall(id, "book", {"log": str(log)}) for id in "12")
    agent = Agent(ScriptedModel([first, again, "done"]), tools=[MCPTools(url_with_sessions)])
    if how == "closed":
        result = await agent.resume(log.name, {(await ask(agent, log)).id: seats(2)})
    else:
        monkeypatch.setattr(_calls, "KEPT_WAITING", 0)
        async with agent:
            question = await ask(agent, log)
            await anyio.sleep(0.3)
            result = await agent.resume(log.name, {question.id: seats(2)})
    assert "part of its work" in result.messages[2].text
    assert result.messages[4].text == "2 booked"
    assert log.read_text().split() == ["asked", "asked", "booked"]


@pytest.mark.parametrize(
    "anyio_backend", ["trio", pytest.param("asyncio", marks=slow)], indirect=True
)
async def test_on_stdio_a_question_never_goes_to_another_call(tmp_path):
    """Before the stateless protocol, nothing on stdio says which call a question is from."""
    booked = {}

    async def book(name):
        log = tmp_path / name
        result = await agent.run("go", thread_id=name, context=calling("book", log=str(log)))
        for question in result.interrupts:
            assert question.payload["message"] == f"How many seats for {name}?"
            booked[name] = (await answer(agent, log, question, seats(1))).text

    async with agent_with(stdio("sessions")) as agent:
        async with task_group() as group:
            group.start_soon(lambda: call(agent, "nap", mark=str(tmp_path / "mark")))
            await until((tmp_path / "mark").exists)
            await book("beside")
        assert booked.pop("beside") == "1 booked"
        assert (tmp_path / "beside").read_text().split() == ["asked", "booked"]
        async with task_group() as group:
            for name in "abc":
                group.start_soon(book, name)
    assert set(booked.values()) == {"1 booked"}


@pytest.mark.parametrize(("page", "pauses"), [("https://example.com/in", 1), ("javascript:f()", 0)])
@slow_on_trio
async def test_a_call_that_needs_a_visit_to_a_page(server, page, pauses):
    visit = {"mode": "url", "message": "Sign in.", "url": page, "elicitationId": "1"}
    error = {"code": -32042, "message": "Sign in first.", "data": {"elicitations": [visit]}}
    server.results = [{"error": error}, text("paid")]
    model = FunctionModel(lambda r: calling("pay") if len(r.messages) == 1 else "done")
    async with Agent(model, tools=[MCPTools(server.url)]) as agent:
        result = await agent.run("go", thread_id="t")
        assert [question.payload["url"] for question in result.interrupts] == [page] * pauses
        if pauses:
            result = await agent.resume("t", {result.interrupts[0].id: {"action": "accept"}})
    assert (result.messages[2].text == "paid") is bool(pauses)


@pytest.mark.parametrize(("name", "tries"), [("quote", 1), ("reserve", 2)])
@pytest.mark.parametrize("transport", ["http", pytest.param("stdio", marks=slow)])
async def test_a_question_in_mid_call_from_a_server_of_both_protocols(url, transport, name, tries):
    async with agent_with(MCPTools(url) if transport == "http" else stdio()) as agent:
        if tries == 2:  # It may have done something, so repeating it is up to the model.
            assert "make the same call again" in (await call(agent, name)).text
        [question] = (await agent.run("go", thread_id="t", context=calling(name))).interrupts
        assert (await agent.resume("t", {question.id: seats(3)})).messages[-2].text == "3 reserved"
