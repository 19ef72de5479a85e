import pytest

from enfold import (
    Agent,
    AssistantMessage,
    MiddlewareError,
    OutputError,
    Usage,
    after_agent,
    before_model,
)
from enfold.testing import ScriptedModel
from enfold_middleware import ModelCallLimit, OutputValidator
from support.agents import assert_valid, call, echo, scripted, streamed, texts

pytestmark = pytest.mark.anyio


def by_reason(answer):
    return None if answer == "good" else "say good"


async def by_error(answer):
    if answer != "good":
        raise ValueError("say good")


@pytest.mark.parametrize("validate", [by_reason, by_error])
async def test_the_model_is_told_why_and_the_draft_goes_nowhere(validate):
    draft, answer = (AssistantMessage(text, usage=Usage(1, 1)) for text in ("draft", "good"))
    agent = scripted(draft, answer, middleware=[OutputValidator(validate)])
    events, result = await streamed(agent.stream("hi", thread_id="t"))
    assert "say good" in agent.model.requests[1].messages[-1].text
    assert texts(await agent.history("t")) == ["hi", "good"]
    assert "draft" not in repr(events)
    assert result.usage == Usage(2, 2)


async def test_the_retries_are_bounded():
    agent = scripted("a", "b", middleware=[OutputValidator(by_reason, max_retries=1)])
    with pytest.raises(OutputError, match="refused 2") as caught:
        await agent.run("hi")
    assert caught.value.reason == "say good"


async def test_tool_calls_are_not_answers():
    validator = OutputValidator(lambda answer: answer == "good", max_retries=0)
    agent = scripted(call("echo", text="x"), "good", tools=[echo], middleware=[validator])
    assert (await agent.run("hi")).output == "good"


@pytest.mark.parametrize("native", [True, False])
async def test_a_typed_answer_is_checked_as_its_value(native):
    script = [f'{{"value": {n}}}' if native else call("final_answer", value=n) for n in ([], 3, 4)]
    model = ScriptedModel(script, native_output=native)
    validator = OutputValidator(lambda n: n % 2 == 0)
    assert (await Agent(model, output_type=int, middleware=[validator]).run("hi")).output == 4
    assert_valid(model.requests[-1].messages)


async def test_a_verdict_of_another_type_is_an_error():
    with pytest.raises(MiddlewareError, match="returned int"):
        await scripted("a", middleware=[OutputValidator(len)]).run("hi")


direct = echo.replace(return_direct=True)


async def test_a_direct_result_is_checked_once_and_a_refused_one_goes_nowhere():
    checked = []
    validator = OutputValidator(lambda text: checked.append(text) or by_reason(text))
    script = call("echo", text="draft"), call("echo", text="good")
    agent = scripted(*script, tools=[direct], middleware=[validator])
    events, result = await streamed(agent.stream("hi", thread_id="t"))
    assert (result.output, checked) == ("good", ["draft", "good"])
    assert "say good" in agent.model.requests[1].messages[-1].text
    assert not {"draft", "say good"} & {*texts(await agent.history("t"))}
    assert "content='draft'" not in repr(events)


async def test_refused_direct_results_count_as_retries():
    validator = OutputValidator(by_reason, max_retries=1)
    agent = scripted(call("echo", text="a"), "b", tools=[direct], middleware=[validator])
    with pytest.raises(OutputError, match="refused 2"):
        await agent.run("hi")


async def test_a_typed_direct_result_is_checked_as_its_value():
    script = call("echo", text="3"), call("echo", text="4")
    validator = OutputValidator(lambda n: n % 2 == 0)
    agent = scripted(*script, tools=[direct], middleware=[validator], output_type=int)
    assert (await agent.run("hi")).output == 4


@pytest.mark.parametrize("hook", [before_model, after_agent])
async def test_an_answer_that_a_hook_gives_is_checked(hook):
    canned = hook(lambda state, run: {"append": [AssistantMessage("bad")], "jump_to": "end"})
    with pytest.raises(OutputError, match="a hook gave"):
        await scripted("good", middleware=[OutputValidator(by_reason), canned]).run("hi")


async def test_neither_a_childs_answer_nor_a_limits_notice_is_checked():
    child = scripted("notes", name="child").as_tool()
    agent = scripted(call("child", task="go"), "good", tools=[child])
    assert (await agent.run("hi", middleware=[OutputValidator(by_reason)])).output == "good"
    middleware = [OutputValidator(by_reason), ModelCallLimit(run_limit=1)]
    agent = scripted(call("echo", text="x"), tools=[echo], middleware=middleware)
    assert (await agent.run("hi")).stop_reason == "limit"
