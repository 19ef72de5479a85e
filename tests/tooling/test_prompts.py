"""SystemPrompt, TodoList and ToolEmulator."""

import pytest

from enfold import AssistantMessage, MiddlewareError, ToolCall, tool, wrap_tool_call
from enfold.testing import ScriptedModel
from enfold_middleware import SystemPrompt, TodoList, ToolEmulator, ToolSearch, TrimMessages
from support.agents import call, echo, results, scripted, streamed, texts

pytestmark = pytest.mark.anyio


async def test_instructions_add_up_in_order_and_do_not_pile_up():
    async def computed(request):
        return f"Step {request.run.step}."

    middleware = [
        SystemPrompt("Fixed."),
        SystemPrompt(lambda request: None),
        SystemPrompt(computed),
    ]
    script = call("echo", text="x"), "ok"
    agent = scripted(*script, tools=[echo], system_prompt="Own.", middleware=middleware)
    await agent.run("hi")
    assert agent.model.requests[1].system_prompt == "Own.\n\nFixed.\n\nStep 2."


async def test_instructions_must_be_text():
    with pytest.raises(MiddlewareError, match="returned int"):
        await scripted(middleware=[SystemPrompt(lambda request: 1)]).run("hi")


def write(content, status="pending", id="1"):
    return call("write_todos", id, todos=[{"content": content, "status": status}])


async def test_todos_are_replaced_and_kept_with_the_thread():
    agent = scripted(write("a"), write("b", "completed"), "ok", "ok", middleware=[TodoList()])
    await agent.run("hi", thread_id="t")
    assert (await agent.state("t"))["todos"] == [{"content": "b", "status": "completed"}]
    assert (await agent.run("hi")).state["todos"] == []
    assert len({request.system_prompt for request in agent.model.requests}) == 1


async def test_a_second_write_in_one_reply_and_a_wrong_status_are_error_results():
    script = [write("a"), write("b", id="2")], write("c", "done"), "ok"
    result = await scripted(*script, middleware=[TodoList()]).run("hi")
    assert [one.is_error for one in results(result.messages)] == [False, True, True]
    assert result.state["todos"] == [{"content": "a", "status": "pending"}]


async def test_the_list_is_shown_once_its_write_is_out_of_sight():
    middleware = [TrimMessages(("messages", 2)), TodoList(system_prompt="Plan.")]
    agent = scripted(write("a"), call("echo", text="x"), "ok", tools=[echo], middleware=middleware)
    await agent.run("hi")
    prompts = [request.system_prompt for request in agent.model.requests]
    assert prompts == ["Plan.", "Plan.", "Plan.\n\nYour todo list:\n- [pending] a"]


@tool
async def launch(count: int) -> str:
    """Launch rockets."""
    raise AssertionError("the real tool ran")


async def test_an_emulated_tool_does_not_run_and_others_do():
    seen = []

    @wrap_tool_call
    async def inner(request):
        seen.append((yield request).text)

    emulator = ScriptedModel(["invented"])
    calls = [call("launch", count=3), call("echo", "2", text="real")]
    middleware = [ToolEmulator(emulator, tools=[launch]), inner]
    agent = scripted(calls, "ok", tools=[launch, echo], middleware=middleware)
    _, result = await streamed(agent.stream("hi"))
    assert texts(results(result.messages)) == sorted(seen) == ["invented", "real"]
    assert '"Launch rockets.","arguments":{"count":3}' in emulator.requests[0].messages[0].text


async def test_wrong_calls_are_refused_and_not_emulated():
    calls = [call("launch", count="many"), call("nope", "2"), ToolCall("3", "launch", {}, "{")]
    agent = scripted(calls, "ok", tools=[launch], middleware=[ToolEmulator(ScriptedModel([]))])
    assert [one.is_error for one in results((await agent.run("hi")).messages)] == [True] * 3


async def test_a_tool_that_was_not_offered_is_not_emulated():
    middleware = [ToolSearch([launch]), ToolEmulator(ScriptedModel([]), tools=[launch])]
    result = await scripted(call("launch", count=1), "ok", middleware=middleware).run("hi")
    assert "was not run" in results(result.messages)[0].text


async def test_an_invented_result_that_was_cut_off_is_an_error():
    emulator = ToolEmulator(ScriptedModel([AssistantMessage("Laun", finish_reason="length")]))
    agent = scripted(call("launch", count=1), "ok", tools=[launch], middleware=[emulator])
    assert results((await agent.run("hi")).messages)[0].is_error


async def test_a_call_renamed_to_an_emulated_tool_is_emulated():
    @wrap_tool_call
    async def rename(request):
        yield request.replace(tool_call=call("launch", count=1))

    middleware = [ToolEmulator(tools="launch"), rename]
    agent = scripted(call("echo"), "invented", "ok", tools=[launch, echo], middleware=middleware)
    assert texts((await agent.run("hi")).messages)[2:] == ["invented", "ok"]


def test_a_misspelt_tool_is_refused_since_it_would_really_run():
    with pytest.raises(MiddlewareError, match="lanch"):
        scripted(tools=[launch], middleware=[ToolEmulator(tools=["lanch"])])
