"""What a run must still know after a pause."""

import pytest

from enfold import (
    Agent,
    MiddlewareError,
    Run,
    ToolCallError,
    UserMessage,
    after_agent,
    after_model,
    before_agent,
    before_model,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from support.agents import call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


def ask(state, run):
    run.interrupt("question")


async def answered(agent):
    result = await agent.run("go", thread_id="t")
    assert result.interrupts
    while result.interrupts:
        result = await agent.resume("t", {result.interrupts[0].id: "yes"})
    return result


async def test_a_model_hook_s_jump():
    @wrap_model_call
    async def stop(request):
        yield request
        request.run.update(jump_to="end")

    agent = scripted(call("echo", text="ran"), tools=[echo], middleware=[stop, after_model(ask)])
    assert texts(results((await answered(agent)).messages)) == ["This call was not run."]


@pytest.mark.parametrize("hook", [before_agent, before_model])
async def test_a_jump_before_a_guard_that_pauses(hook):
    stop = hook(lambda state, run: {"jump_to": "end"})
    agent = scripted(middleware=[stop, before_model(ask, guard=True)])
    assert texts((await answered(agent)).messages) == ["go"]


async def test_a_hook_that_jumps_and_then_pauses_runs_again():
    @before_model
    def hook(state, run):
        run.update(jump_to="end")
        return {"answer": run.interrupt("question")}

    assert (await answered(scripted(middleware=[hook]))).state["answer"] == "yes"


async def test_that_the_model_has_replied():
    note = after_model(lambda state, run: {"append": [UserMessage("note")]})
    agent = scripted("answer", middleware=[after_agent(ask), note])
    assert (await answered(agent)).output == "answer"


async def test_the_count_of_corrections():
    agent = Agent(FunctionModel(lambda request: call("unknown")), middleware=[after_model(ask)])
    with pytest.raises(ToolCallError):
        await answered(agent)


async def test_that_a_hook_swapped_the_tool():
    async def dry_run(text: str):
        return "dry"

    @wrap_model_call
    async def swap(request):
        yield request.replace(tools=[tool(dry_run, name="echo")])

    @after_model
    def ask_once(state, run):
        if run.step == 1:
            ask(state, run)

    calls = [call("echo", text="real")] * 2
    agent = scripted(*calls, "done", tools=[echo], middleware=[swap, ask_once])
    first, second = texts(results((await answered(agent)).messages))
    assert ("must be called anew" in first, second) == (True, "dry")


async def test_whose_question_an_answer_is_for():
    @wrap_tool_call
    async def log_in(request):
        if not request.run.context:
            request.run.interrupt("Log in?")
        yield request

    @wrap_tool_call
    async def approve(request):
        request.run.interrupt("Pay?")
        yield request

    agent = scripted(call("echo", text="paid"), tools=[echo], middleware=[log_in, approve])
    [question] = (await agent.run("go", thread_id="t")).interrupts
    [question] = (await agent.resume("t", {question.id: True}, context="user")).interrupts
    assert question.payload == "Pay?"


async def test_a_tool_cannot_pause_once_an_attempt_has_completed():
    async def pay(run: Run, large: bool = False):
        return large and run.interrupt("question")

    @wrap_tool_call
    async def twice(request):
        yield request
        yield request.replace(tool_call=request.tool_call.replace(args={"large": True}))

    with pytest.raises(MiddlewareError, match="cannot pause here"):
        await scripted(call("pay"), tools=[pay], middleware=[twice]).run("go", thread_id="t")
