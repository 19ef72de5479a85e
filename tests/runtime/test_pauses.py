"""Pausing a run, and answering it."""

import operator
from contextlib import suppress
from typing import Annotated

import anyio
import msgspec
import pytest

import enfold
from enfold import (
    MiddlewareError,
    Paused,
    ResumeError,
    Run,
    ThreadError,
    ThreadPausedError,
    ToolMessage,
    after_model,
    wrap_tool_call,
)
from support.agents import assert_valid, call, echo, results, scripted, streamed, texts

pytestmark = pytest.mark.anyio


async def ask(question: str, run: Run):
    try:
        return run.interrupt(question)
    except Exception:
        return "swallowed"


def ask_in_thread(question: str, run: Run):
    return run.interrupt(question)


async def answer(agent, paused, value):
    return await agent.resume("t", {paused.interrupts[0].id: value})


async def test_parallel_pauses_come_together_and_answers_go_by_id():
    ran = []

    async def sibling():
        await anyio.wait_all_tasks_blocked()
        ran.append(1)
        return "sibling"

    calls = [
        call("ask", question="a?"),
        call("sibling", "2"),
        call("ask_in_thread", "3", question="b?"),
    ]
    agent = scripted(calls, "done", tools=[ask, sibling, ask_in_thread])
    paused = await agent.run("go", thread_id="t")
    a, b = paused.interrupts
    assert (paused.status, paused.output, a.payload, b.payload) == ("paused", None, "a?", "b?")
    assert (await agent.resume("t")).interrupts == [a, b]
    assert (await agent.resume("t", {b.id: "B"})).interrupts == [a]
    assert (await agent.threads.get("t")).interrupts == [a]
    result = await agent.replace().resume("t", {a.id: "A"})
    assert (texts(results(result.messages)), ran) == (["A", "sibling", "B"], [1])


class Counted:
    log: Annotated[list[str], operator.add] = []


@pytest.mark.parametrize(
    "kind",
    [
        *("before_agent", "before_model", "after_model", "after_agent"),
        *("wrap_agent", "wrap_model_call", "wrap_tool_call"),
    ],
)
async def test_every_hook_can_pause_and_only_it_is_entered_again(kind):
    def asking(run):
        if not run.state["log"]:
            run.update(log=["before"])
            run.update(log=[run.interrupt("first?"), run.interrupt("second?")])

    async def flow(request):
        asking(request.run)
        yield request

    hook = getattr(enfold, kind)(flow if "wrap" in kind else lambda state, run: asking(run))
    nodes = []
    others = [
        getattr(enfold, name)(lambda state, run, n=n: nodes.append((n, run.step)))
        for n, name in enumerate([kind] * 2 if "wrap" not in kind else [])
    ]
    agent = scripted(
        call("echo", text="a"),
        "done",
        tools=[echo],
        middleware=[*others[:1], hook, *others[1:]],
        state_schema=Counted,
    )
    paused = await answer(agent, await agent.run("go", thread_id="t"), "1")
    assert paused.interrupts[0].payload == "second?"
    result = await answer(agent, paused, "2")
    assert texts(result.messages) == ["go", "", "a", "done"]
    assert result.state["log"] == ["before", "1", "2"]
    assert len(nodes) == len(set(nodes))


class Limit(msgspec.Struct):
    amount: Annotated[int, msgspec.Meta(le=100)]

    def __post_init__(self):
        if self.amount == 13:
            raise ValueError("unlucky")


async def test_a_bad_answer_consumes_nothing():
    async def pay(run: Run):
        return run.interrupt("How much?", answer_type=Limit).amount

    agent = scripted([call("pay"), call("pay", "2")], "done", tools=[pay])
    a, b = (await agent.run("go", thread_id="t")).interrupts
    for wrong in ({b.id: {"amount": "lots"}}, {b.id: Limit(999)}, {b.id: object()}, {"x": 1}):
        with pytest.raises(ResumeError):
            await agent.resume("t", {a.id: Limit(1), **wrong})
    (again,) = (await agent.resume("t", {a.id: Limit(2), b.id: {"amount": 13}})).interrupts
    assert (again.id, "unlucky" in again.error) == (b.id, True)
    result = await agent.resume("t", {b.id: {"amount": 3}})
    assert texts(results(result.messages)) == ["2", "3"]


@wrap_tool_call
async def approval(request):
    yield request if request.run.interrupt("ok?") else ToolMessage("declined", is_error=True)


async def test_two_concurrent_approvals_run_the_tool_once():
    ran, outcomes = [], []

    async def refund():
        ran.append(1)

    async def approve():
        outcomes.append((await answer(agent, paused, True)).status)

    agent = scripted(call("refund"), "done", tools=[refund], middleware=[approval])
    paused = await agent.run("go", thread_id="t")
    async with anyio.create_task_group() as group:
        group.start_soon(approve)
        group.start_soon(approve)
    assert (ran, outcomes) == ([1], ["done", "done"])


@pytest.mark.parametrize("hook", [approval, after_model(lambda state, run: run.interrupt("ok?"))])
async def test_resuming_without_the_hook_that_asked_runs_nothing(hook):
    agent = scripted(call("echo", text="ran"), "done", tools=[echo])
    paused = await agent.run("go", thread_id="t", middleware=[hook])
    with pytest.raises(ResumeError, match="Resume with the middleware"):
        await answer(agent, paused, False)
    assert "ran" not in texts(await agent.history("t"))


async def test_a_retry_does_not_ask_again():
    failures = [KeyError()]

    async def flaky():
        if failures:
            raise failures.pop()

    @wrap_tool_call
    async def retry(request):
        try:
            yield request
        except KeyError:
            yield request

    agent = scripted(call("flaky"), "done", tools=[flaky], middleware=[retry, approval])
    assert (await answer(agent, await agent.run("go", thread_id="t"), True)).output == "done"


async def test_no_hook_can_swallow_a_pause():
    async def greedy(request):
        try:
            yield request
        except BaseException:
            yield ToolMessage("swallowed")

    async def greedy_handler(request, handler):
        with suppress(BaseException):
            return await handler(request)
        return ToolMessage("swallowed")

    layers = [wrap_tool_call(greedy), wrap_tool_call(greedy_handler)]
    agent = scripted(call("ask", question="a?"), tools=[ask], middleware=layers)
    events, result = await streamed(agent.stream("go", thread_id="t"))
    assert (result.status, events[-1]) == ("paused", Paused(tuple(result.interrupts)))


@pytest.mark.parametrize("kind", ["wrap_agent", "wrap_model_call", "wrap_tool_call"])
async def test_pausing_after_the_inner_call_is_refused(kind):
    async def late(request):
        yield request
        request.run.interrupt("too late?")

    agent = scripted(
        call("echo", text="a"), "ok", tools=[echo], middleware=[getattr(enfold, kind)(late)]
    )
    with pytest.raises(MiddlewareError, match="before the first `yield`"):
        await agent.run("go", thread_id="t")


async def test_pausing_ahead_of_a_guard_is_refused():
    guard = after_model(lambda state, run: None, guard=True)
    agent = scripted("secret", middleware=[guard, after_model(lambda state, run: run.interrupt())])
    with pytest.raises(MiddlewareError, match="before the guard"):
        await agent.run("go", thread_id="t")
    assert texts(await agent.history("t")) == ["go"]


async def test_a_pause_needs_a_thread():
    with pytest.raises(ThreadError, match="thread_id="):
        await scripted(call("echo", text="a"), tools=[echo], middleware=[approval]).run("go")


@pytest.mark.parametrize("keeps", [False, True])
async def test_a_question_that_nobody_was_given_holds_up_no_message(keeps):
    async def fail(run: Run):
        await anyio.wait_all_tasks_blocked()
        if keeps:
            run.keep({"tries": 1})
        raise OSError("down")

    calls = [call("ask", question="a?"), call("fail")]
    agent = scripted(calls, "fine", tools=[ask, fail])
    with pytest.raises(OSError, match="down"):
        await agent.run("go", thread_id="t")
    thread = await agent.threads.get("t")
    assert (thread.status, len(thread.interrupts)) == ("unfinished", 1)
    result = await agent.run("other", thread_id="t")
    assert_valid(result.messages)
    assert texts(result.messages)[2] == "This call was not run."
    assert result.output == "fine"


async def test_a_new_message_must_discard_the_pause():
    agent = scripted(call("ask", question="a?"), "fine", tools=[ask])
    paused = await agent.run("go", thread_id="t")
    with pytest.raises(ThreadPausedError, match="discard_pause"):
        await agent.run("other", thread_id="t")
    result = await agent.run("other", thread_id="t", discard_pause=True)
    assert_valid(result.messages)
    assert texts(result.messages)[2:] == ["This call was not run.", "other", "fine"]
    with pytest.raises(ResumeError):
        await answer(agent, paused, "late")
