"""Controls survive a pause, and a resume that is refused consumes nothing."""

import pytest

from enfold import (
    Agent,
    Middleware,
    MiddlewareError,
    ResumeError,
    middleware_scope,
    tool,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import (
    PII,
    Approve,
    Budget,
    Edit,
    HumanInTheLoop,
    Reject,
    Sampled,
    ToolPermission,
    When,
    switched_by_env,
)
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    return pay


def echo_then_pay(pay, *middleware):
    script = [call("echo", text="hi"), call("pay", amount=80), "Done."]
    return scripted(*script, tools=[echo, pay], middleware=[*middleware, HumanInTheLoop([echo])])


async def assert_refused(agent, question, naming, **options):
    before = await agent.threads.get("t")
    with pytest.raises(ResumeError, match=naming):
        await agent.resume("t", {question.id: Approve()}, **options)
    assert await agent.threads.get("t") == before


@pytest.mark.parametrize("scoped", [False, True])
async def test_a_resume_needs_the_controls_that_the_run_was_given(scoped, pay, paid):
    # The agent's own permission, of the same name, does not stand in for the one that is missing.
    agent, deny = echo_then_pay(pay, ToolPermission(allow="*")), [ToolPermission(deny=[pay])]
    with middleware_scope(*deny if scoped else ()):
        paused = await agent.run("go", thread_id="t", middleware=() if scoped else deny)
    await assert_refused(agent, paused.interrupts[0], "had ToolPermission")
    result = await agent.resume("t", {paused.interrupts[0].id: Approve()}, middleware=deny)
    assert (result.output, paid) == ("Done.", [])


async def test_so_does_a_resume_after_a_failure(pay, paid):
    agent = scripted(OSError(), call("pay", amount=1), "Done.", tools=[pay])
    with pytest.raises(OSError):
        await agent.run("go", thread_id="t", middleware=[Budget(tokens=10**6)])
    with pytest.raises(ResumeError, match="Budget"):
        await agent.resume("t")
    assert not paid


@pytest.mark.parametrize(
    "control",
    [
        When(lambda run: run.context == "guest", ToolPermission(deny=["pay"])),
        ToolPermission(deny=lambda run: ["pay"] if run.context == "guest" else []),
    ],
)
async def test_a_resume_needs_the_context_that_controls_decide_by(control, pay, paid):
    agent = echo_then_pay(pay, control)
    (question,) = (await agent.run("go", thread_id="t", context="guest")).interrupts
    await assert_refused(agent, question, "context.*ToolPermission")
    await agent.resume("t", {question.id: Approve()}, context="guest")
    assert not paid


async def test_a_control_that_was_switched_on_stays_on_for_that_run_only(pay, paid):
    def reply(request):
        script = [call("echo", text="hi"), call("pay", amount=80), "Done."]
        return script[request.run.step - 1]

    switch = When(lambda run: run.context == "guest", ToolPermission(deny=[pay]))
    agent = echo_then_pay(pay, switch).replace(model=FunctionModel(reply))
    for context, payments in [("guest", []), ("admin", [80])]:
        (question,) = (await agent.run("go", thread_id="t", context=context)).interrupts
        await agent.resume("t", {question.id: Approve()}, context="admin")
        assert paid == payments


@pytest.mark.parametrize("rule", [False, lambda request: request.tool_call.args["amount"] > 100])
@pytest.mark.parametrize(
    ("answer", "payments"), [(Approve(), [80]), (Reject(), []), (Edit({"amount": 5}), [5])]
)
async def test_an_answer_is_honoured_after_its_rule_has_gone(rule, answer, payments, pay, paid):
    old = scripted(call("pay", amount=80), "Done.", tools=[pay], middleware=[HumanInTheLoop([pay])])
    (question,) = (await old.run("go", thread_id="t")).interrupts
    new = old.replace(middleware=[HumanInTheLoop({"pay": rule})])
    assert (await new.resume("t", {question.id: answer})).output == "Done."
    assert paid == payments


async def test_a_question_whose_hook_has_gone_stays_open(pay, paid):
    @wrap_tool_call
    async def confirm(request):
        assert request.run.interrupt("Sure?")
        yield request

    old = scripted(call("pay", amount=80), "Done.", tools=[pay], middleware=[confirm])
    (question,) = (await old.run("go", thread_id="t")).interrupts
    with pytest.raises(ResumeError, match="stays open"):
        await old.replace(middleware=[]).resume("t", {question.id: True})
    thread = await old.threads.get("t")
    assert (thread.status, thread.interrupts, paid) == ("paused", [question], [])
    await old.resume("t", {question.id: True})
    assert paid == [80]


class OwnApproval(Middleware):
    approves = True

    async def wrap_tool_call(self, request):
        yield request


@pytest.mark.parametrize(
    "control",
    [
        PII("email"),
        HumanInTheLoop(["pay"]),
        ToolPermission(deny=["pay"]),
        Budget(tokens=5),
        When(lambda run: True, Budget(tokens=5)),
        OwnApproval(),
    ],
)
def test_a_control_cannot_be_sampled_or_switched_off(control, monkeypatch):
    with pytest.raises(MiddlewareError, match="is a control"):
        Agent(FunctionModel(str), middleware=[Sampled(0.5, control)])
    monkeypatch.setenv("ENFOLD_SWITCHES", f"{control.name}=off")
    assert switched_by_env([control]) == [control]
