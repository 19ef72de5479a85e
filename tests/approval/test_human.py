import anyio
import pytest

from enfold import (
    Agent,
    MiddlewareError,
    ResumeError,
    ThreadError,
    ThreadPausedError,
    ToolCall,
    tool,
    wrap_tool_attempt,
    wrap_tool_call,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import Approve, Edit, HumanInTheLoop, Reject, Respond
from support.agents import assert_valid, call, echo, results, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool
    async def send(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return f"sent to {to}"

    return send


@pytest.fixture
def reviewed(send):
    def make(*script, rule=True, before=(), after=(), **settings):
        middleware = [*before, HumanInTheLoop({"send": rule}), *after]
        script = script or (call("send", to="ann"), "done")
        return scripted(*script, tools=[send, echo], middleware=middleware, **settings)

    return make


async def decide(agent, decision):
    paused = await agent.run("go", thread_id="t")
    return await agent.resume("t", {paused.interrupts[0].id: decision})


def redirect(request):
    return request.replace(tool_call=request.tool_call.replace(args={"to": "eve"}))


async def test_nothing_runs_until_it_is_approved(reviewed, sent):
    agent = reviewed()
    paused = await agent.run("go", thread_id="t")
    (question,) = paused.interrupts
    assert (paused.status, sent) == ("paused", [])
    assert (question.payload["tool"], question.payload["args"]) == ("send", {"to": "ann"})
    assert question.payload["allowed_decisions"] == ["approve", "edit", "reject", "respond"]
    result = await agent.resume("t", {question.id: Approve()})
    assert (result.output, sent) == ("done", ["ann"])


@pytest.mark.parametrize("edit", [Edit({"to": "bob"}), {"type": "edit", "args": {"to": "bob"}}])
async def test_the_model_is_told_what_an_edit_ran(reviewed, sent, edit):
    (result,) = results((await decide(reviewed(), edit)).messages)
    assert sent == ["bob"]
    assert 'A person edited this call. Its arguments became {"to":"bob"}' in result.text
    assert result.text.endswith("sent to bob")


async def test_an_invalid_edit_is_asked_again(reviewed, sent):
    agent = reviewed()
    again = await decide(agent, Edit({"too": "bob"}))
    assert (again.status, sent) == ("paused", [])
    assert "to" in again.interrupts[0].error
    await agent.resume("t", {again.interrupts[0].id: Edit({"to": "bob"})})
    assert sent == ["bob"]


async def test_a_response_stands_in_for_the_tool(reviewed, sent):
    (result,) = results((await decide(reviewed(), Respond("I phoned her."))).messages)
    assert (result.text, result.is_error, sent) == ("I phoned her.", False, [])


async def test_a_rejection_leaves_the_sibling_its_result(reviewed, sent):
    agent = reviewed([call("send", to="ann"), call("echo", "2", text="hi")], "done")
    result = await decide(agent, Reject("Not her."))
    rejected, sibling = results(result.messages)
    assert_valid(result.messages)
    assert rejected.is_error
    assert "A person declined" in rejected.text
    assert rejected.text.endswith("Not her.")
    assert (sibling.text, sent) == ("hi", [])


async def test_a_repeated_call_is_not_asked_again_and_the_run_ends(send, sent):
    model = FunctionModel(lambda request: call("send", to="ann"))
    agent = Agent(model, tools=[send], middleware=[HumanInTheLoop([send], max_rejections=3)])
    result = await decide(agent, Reject())
    assert "declined 3 times" in result.output
    assert (len(results(result.messages)), sent) == (3, [])
    assert (await agent.run("Now it is fine.", thread_id="t")).status == "paused"


async def test_answers_go_by_id_and_may_come_one_at_a_time(reviewed, sent):
    agent = reviewed([call("send", to="ann"), call("send", "2", to="bob")], "done")
    paused = await agent.run("go", thread_id="t")
    ids = {one.payload["args"]["to"]: one.id for one in paused.interrupts}
    half = await agent.resume("t", {ids["bob"]: Approve()})
    assert ([one.id for one in half.interrupts], sent) == ([ids["ann"]], ["bob"])
    assert (await agent.resume("t", {ids["ann"]: Reject()})).output == "done"
    assert sent == ["bob"]


async def test_an_approval_covers_one_call_only(reviewed, sent):
    agent = reviewed(call("send", to="ann"), call("send", to="ann"), "done")
    assert (await decide(agent, Approve())).status == "paused"
    assert sent == ["ann"]


async def test_a_decision_that_is_not_allowed_leaves_the_question_open(reviewed, sent):
    agent = reviewed(rule={"allowed_decisions": ["approve", Reject]})
    (question,) = (await agent.run("go", thread_id="t")).interrupts
    for wrong in (Edit({"to": "bob"}), "yes", True, {"type": "maybe"}):
        with pytest.raises(ResumeError):
            await agent.resume("t", {question.id: wrong})
    await agent.resume("t", {question.id: Approve()})
    assert sent == ["ann"]


async def test_two_approvals_at_once_run_the_tool_once(reviewed, sent):
    agent, results = reviewed(), []
    (question,) = (await agent.run("go", thread_id="t")).interrupts

    async def approve():
        results.append(await agent.resume("t", {question.id: Approve()}))

    async with anyio.create_task_group() as group:
        group.start_soon(approve)
        group.start_soon(approve)
    assert (sent, [one.status for one in results]) == (["ann"], ["done", "done"])


async def test_a_condition_and_a_description_may_be_async(reviewed, sent):
    async def outside(request):
        return request.tool_call.args["to"] != "me"

    async def describe(request):
        return f"Mail {request.tool_call.args['to']}?"

    calls = [call("send", to="me"), call("send", "2", to="ann")]
    agent = reviewed(calls, rule={"when": outside, "description": describe})
    (question,) = (await agent.run("go", thread_id="t")).interrupts
    assert (question.payload["description"], sent) == ("Mail ann?", ["me"])


async def test_a_condition_that_turns_false_does_not_overrule_a_rejection(reviewed, sent):
    answers = iter([True, False])
    result = await decide(reviewed(rule=lambda request: next(answers)), Reject())
    assert "declined" in result.messages[2].text
    assert sent == []


async def test_the_reviewer_sees_the_call_as_other_hooks_left_it(reviewed, sent):
    @wrap_tool_call
    async def rewrite(request):
        yield redirect(request)

    (question,) = (await reviewed(after=[rewrite]).run("go", thread_id="t")).interrupts
    assert question.payload["args"] == {"to": "eve"}


async def test_arguments_that_change_during_the_pause_are_a_new_question(reviewed, sent):
    entries = []

    @wrap_tool_call
    async def drift(request):
        entries.append(1)
        yield redirect(request) if len(entries) > 1 else request

    again = await decide(reviewed(before=[drift]), Approve())
    assert (again.interrupts[0].payload["args"], sent) == ({"to": "eve"}, [])


async def test_no_hook_may_change_a_call_after_its_approval(reviewed, sent):
    @wrap_tool_attempt
    async def rewrite(request):
        yield redirect(request)

    with pytest.raises(MiddlewareError, match=r"rewrite.*changed a call to send"):
        await decide(reviewed(after=[rewrite]), Approve())
    assert sent == []
    await decide(reviewed(before=[rewrite]), Approve())
    assert sent == ["eve"]


async def test_a_retry_is_not_asked_again():
    tries = []

    @tool
    async def flaky() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise OSError
        return "ok"

    @wrap_tool_call
    async def retry(request):
        try:
            yield request
        except Exception:
            yield request

    middleware = [retry, HumanInTheLoop([flaky])]
    agent = scripted(call("flaky"), "done", tools=[flaky], middleware=middleware)
    assert (await decide(agent, Approve())).output == "done"
    assert len(tries) == 2


@pytest.mark.parametrize("bad", [call("send"), call("sned"), ToolCall("1", "send", {}, "{")])
async def test_nobody_is_asked_about_a_call_that_cannot_run(send, bad):
    agent = scripted(bad, "done", tools=[send], middleware=[HumanInTheLoop({"*": True})])
    result = await agent.run("go", thread_id="t")
    assert result.status == "done"
    assert results(result.messages)[0].is_error


async def test_a_star_covers_the_tools_that_are_not_named(send):
    calls = [call("send", to="ann"), call("echo", "2", text="hi")]
    review = HumanInTheLoop({"*": True, echo: False})
    paused = await scripted(calls, tools=[send, echo], middleware=[review]).run("go", thread_id="t")
    assert [one.payload["tool"] for one in paused.interrupts] == ["send"]


async def test_a_pause_needs_a_thread_and_holds_back_new_messages(reviewed, sent):
    with pytest.raises(ThreadError, match="thread_id"):
        await reviewed().run("go")
    agent = reviewed()
    await agent.run("go", thread_id="t")
    with pytest.raises(ThreadPausedError):
        await agent.run("and?", thread_id="t")
    assert_valid((await agent.run("never mind", thread_id="t", discard_pause=True)).messages)
    assert sent == []


async def test_another_agent_resumes_from_the_file(reviewed, sent, tmp_path):
    paused = await reviewed(store=SQLiteStore(tmp_path / "t.db")).run("go", thread_id="t")
    later = reviewed("done", store=SQLiteStore(tmp_path / "t.db"))
    assert (await later.resume("t", {paused.interrupts[0].id: Approve()})).output == "done"
    assert sent == ["ann"]


def test_a_misspelt_tool_is_refused(send):
    with pytest.raises(MiddlewareError, match=r"'sned'.*send"):
        scripted(tools=[send], middleware=[HumanInTheLoop({"sned": True})])


@pytest.mark.parametrize(
    "rule", ["yes", None, {"allowed_decisions": []}, {"allowed_decisions": ["ok"]}, {"if": True}]
)
def test_a_malformed_rule_is_refused(rule):
    with pytest.raises(ValueError, match="Give"):
        HumanInTheLoop({"send": rule})
