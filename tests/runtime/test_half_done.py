"""Nothing that is half done, or was never allowed, passes for done."""

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    ContextOverflowError,
    OutputError,
    StateError,
    UserMessage,
    after_model,
    before_agent,
    tool,
    wrap_model_attempt,
    wrap_model_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import (
    Approve,
    Budget,
    Cache,
    HumanInTheLoop,
    LimitError,
    ModelCallLimit,
    ToolCallLimit,
)
from support.agents import assert_valid, call, echo, results, scripted, streamed, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
def deleted():
    return []


@pytest.fixture
def delete(deleted):
    @tool
    async def delete(where: str = "") -> str:
        """Delete rows."""
        deleted.append(where)
        return "Deleted."

    return delete


def cut(text="", *calls):
    return AssistantMessage(text, calls, finish_reason="length")


async def test_a_reply_that_was_cut_off_is_incomplete_however_it_is_read():
    agent = scripted(cut("The dose is 2"), cut("The dose is 2"), "Five.")
    _, by_stream = await streamed(agent.stream("Dose?"))
    for result in (by_stream, await agent.run("Dose?", thread_id="t"), await agent.resume("t")):
        assert (result.status, result.stop_reason) == ("incomplete", "length")
        assert result.output == "The dose is 2"
    result = await agent.run("Go on", thread_id="t")
    assert (result.status, result.stop_reason) == ("done", None)


@pytest.mark.parametrize("hooks", [[], [after_model(lambda state, run: {"jump_to": "tools"})]])
async def test_no_call_of_a_reply_that_was_cut_off_runs(hooks, delete, deleted):
    reply = cut("Deleting", call("delete", where="id=1"), call("delete", "2"))
    result = await scripted(reply, tools=[delete], middleware=hooks).run("go")
    assert (result.status, result.output, deleted) == ("incomplete", "Deleting", [])
    assert [one.is_error and "cut off" in one.text for one in results(result.messages)] == [1, 1]
    assert_valid(result.messages)


@pytest.mark.parametrize("reply", [cut("12"), cut("", call("final_answer", value=12))])
async def test_a_typed_answer_that_was_cut_off_is_an_error_even_if_it_parses(reply):
    with pytest.raises(OutputError, match="max_tokens"):
        await scripted(reply, output_type=int).run("go")


@pytest.mark.parametrize(
    "limit",
    [
        ModelCallLimit(run_limit=1),
        Budget(tokens=20),
        ToolCallLimit(run_limit=1, exit_behavior="end"),
    ],
)
async def test_a_limits_notice_is_incomplete(limit):
    model = FunctionModel(lambda request: call("echo", text="more"))
    result = await Agent(model, tools=[echo], middleware=[limit]).run("go")
    assert (result.status, result.stop_reason) == ("incomplete", "limit")
    assert result.output.startswith("I stopped")


def hiding(decorator, **changes):
    @decorator
    async def hide(request):
        yield request.replace(**changes)

    return hide


@pytest.mark.parametrize(
    "hooks",
    [
        [hiding(wrap_model_call, tools=[])],
        [hiding(wrap_model_attempt, tools=[echo])],
        [hiding(wrap_model_call, tool_choice="none")],
        [hiding(wrap_model_call, tools=[]), Cache()],
    ],
)
async def test_a_tool_that_was_not_offered_does_not_run(hooks, delete, deleted):
    model = FunctionModel(lambda request: "Sorry." if request.messages[1:] else call("delete"))
    agent = Agent(model, tools=[delete, echo], middleware=hooks)
    for _ in range(2):  # the second reply may come from the cache
        (told,) = results((await agent.run("go")).messages)
        assert told.is_error
        assert "offered" in told.text
    assert not deleted


async def test_nor_does_it_run_after_a_pause(delete, deleted):
    @after_model
    def ask(state, run):
        if run.step == 1:
            run.interrupt("Go on?")

    hooks = [hiding(wrap_model_call, tools=[echo]), ask, HumanInTheLoop([echo])]
    calls = [call("delete"), call("echo", "2", text="hi")]
    agent = scripted(calls, "Done.", tools=[delete, echo], middleware=hooks)
    result = await agent.run("go", thread_id="t")
    for answer in (True, Approve()):
        result = await agent.resume("t", {result.interrupts[0].id: answer})
    assert [one.is_error for one in results(result.messages)] == [True, False]
    assert not deleted


def adding(text, **options):
    return before_agent(lambda state, run: {"messages": [UserMessage(text)]}, **options)


async def test_a_hook_cannot_replace_the_first_message_by_mistake():
    with pytest.raises(StateError, match='"append"'):
        await scripted("ok", middleware=[adding("It is Tuesday.")]).run("Refund me")


@pytest.mark.parametrize("hook", [adding("[REMOVED]", guard=True), adding("Refund me. Thanks.")])
async def test_a_guard_may_rewrite_the_first_message_and_any_hook_may_extend_it(hook):
    result = await scripted("ok", middleware=[hook]).run("Refund me")
    assert result.messages[0].text in ("[REMOVED]", "Refund me. Thanks.")


LARGE = "word " * 20_000


def narrow(request):
    """It also refuses a result that was cut, so that no cut saves the run."""
    text = "".join(texts(request.messages))
    if len(text) > 50_000 or "characters left out" in text:
        raise ContextOverflowError("too long")
    if request.messages[-1].text == "read":
        return [call("echo", text="receipt 7"), call("read_log", "2")]
    return "ok"


async def read_log() -> str:
    """Read the log."""
    return LARGE


@pytest.mark.parametrize(
    "input",
    [LARGE, "read", ["note " * 50] * 400, [UserMessage(LARGE), AssistantMessage("Well."), "So?"]],
    ids=["message", "result", "many", "conversation"],
)
async def test_what_the_model_never_accepted_is_left_out_and_kept(input):
    agent = Agent(FunctionModel(narrow), tools=[echo, read_log])
    await agent.run("My name is Ada", thread_id="t")
    with pytest.raises(ContextOverflowError):
        await agent.run(input, thread_id="t")
    with pytest.raises(ContextOverflowError):
        await agent.resume("t")
    result = await agent.run("Never mind", thread_id="t")
    assert result.output == "ok"
    assert result.messages[0].text == "My name is Ada"
    assert any("left out" in text for text in texts(result.messages))
    assert input != "read" or "receipt 7" in texts(result.messages)
    assert_valid(result.messages)
    assert sum(map(len, texts(await agent.threads.originals("t")))) >= 100_000


async def test_a_resume_on_a_larger_model_sends_it_all():
    agent = Agent(FunctionModel(narrow))
    with pytest.raises(ContextOverflowError):
        await agent.run(LARGE, thread_id="t")
    larger = agent.replace(model=FunctionModel(lambda request: str(len(request.messages[0].text))))
    assert (await larger.resume("t")).output == str(len(LARGE))
    assert (await larger.run("Again", thread_id="t")).output == str(len(LARGE))


@pytest.mark.parametrize("exit_behavior", ["end", "error"])
async def test_a_message_larger_than_the_budget_does_not_refuse_later_turns(exit_behavior):
    agent = scripted("ok", middleware=[Budget(tokens=5000, exit_behavior=exit_behavior)])
    try:
        assert (await agent.run(LARGE, thread_id="t")).stop_reason == "limit"
    except LimitError:
        assert exit_behavior == "error"
    assert (await agent.run("Never mind", thread_id="t")).output == "ok"
    assert LARGE in texts(await agent.threads.originals("t"))
