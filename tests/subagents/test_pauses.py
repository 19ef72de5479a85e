"""A child's pause surfaces in its parent, and waits inside the parent's thread."""

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    ResumeError,
    Run,
    ServerError,
    ThreadError,
    Usage,
    tool,
    wrap_tool_call,
)
from enfold.stores import MemoryStore, SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, Approve, HumanInTheLoop
from support.agents import call, results, texts

pytestmark = pytest.mark.anyio


def stepping(*steps):
    """Makes the calls of each step in turn, then repeats their results. It keeps no state."""

    def reply(request):
        step = sum(message.role == "assistant" for message in request.messages)
        if step < len(steps):
            return AssistantMessage("", steps[step](request.messages[0].text), Usage(1, 0))
        return AssistantMessage("+".join(texts(results(request.messages))), usage=Usage(1, 0))

    return FunctionModel(reply)


def above(child, *tasks, **settings):
    calls = [call(child.name, task, task=task) for task in tasks]
    return Agent(stepping(lambda _: calls), tools=[child.as_tool()], **settings)


def not_blank(answer):
    if not answer:
        raise ValueError("say something")


@tool
async def ask(about: str, run: Run) -> str:
    """Ask a person."""
    return run.interrupt(about, answer_type=str, validate=not_blank)


def asker(*more):
    steps = [lambda task, end=end: [call("ask", about=task + end)] for end in ("", *more)]
    return Agent(stepping(*steps), tools=[ask], name="asker")


def by_payload(result):
    return {interrupt.payload: interrupt.id for interrupt in result.interrupts}


async def test_a_pause_outlives_the_agents_and_repeats_no_work(tmp_path):
    done = []

    @tool
    async def work() -> str:
        """Do something once."""
        done.append(1)
        return "worked"

    def build():
        model = stepping(lambda _: [call("work")], lambda _: [call("ask", about="colour?")])
        child = Agent(model, tools=[work, ask], name="child")
        return above(child, "go", store=SQLiteStore(tmp_path / "threads.db"))

    paused = await build().run("hi", thread_id="t")
    assert paused.status == "paused"
    assert [info.id for info in await build().threads.list()] == ["t"]
    result = await build().resume("t", {by_payload(paused)["colour?"]: "blue"})
    assert (result.output, done, result.usage) == ("worked+blue", [1], Usage(5, 0))


async def test_parallel_children_get_their_own_answers_in_any_order():
    parent = above(asker(), "a", "b")
    ids = by_payload(await parent.run("hi", thread_id="t"))
    half = await parent.resume("t", {ids["b"]: "B"})
    assert by_payload(half) == {"a": ids["a"]}
    assert (await parent.resume("t", {ids["a"]: "A"})).output == "A+B"


async def test_one_childs_parallel_questions_are_answered_one_by_one():
    both = [call("ask", "1", about="x"), call("ask", "2", about="y")]
    parent = above(Agent(stepping(lambda _: both), tools=[ask], name="child"), "go")
    ids = by_payload(await parent.run("hi", thread_id="t"))
    assert by_payload(await parent.resume("t", {ids["y"]: "Y"})) == {"x": ids["x"]}
    assert (await parent.resume("t", {ids["x"]: "X"})).output == "X+Y"


async def test_a_grandchild_pauses_twice():
    top = above(above(asker("?"), "q", name="middle"), "go")
    first = await top.run("hi", thread_id="t")
    second = await top.resume("t", {by_payload(first)["q"]: "one"})
    assert (await top.resume("t", {by_payload(second)["q?"]: "two"})).output == "one+two"


async def test_a_bad_answer_is_refused_or_asked_for_again():
    parent = above(asker(), "q")
    (question,) = (await parent.run("hi", thread_id="t")).interrupts
    with pytest.raises(ResumeError, match="does not fit"):
        await parent.resume("t", {question.id: 5})
    (again,) = (await parent.resume("t", {question.id: ""})).interrupts
    assert (again.id, again.error) == (question.id, "say something")
    assert (await parent.resume("t", {again.id: "fine"})).output == "fine"


async def test_the_handing_on_and_the_child_can_both_need_an_answer():
    parent = above(asker(), "q", middleware=[HumanInTheLoop({"asker": True})])
    (approval,) = (await parent.run("hi", thread_id="t")).interrupts
    (question,) = (await parent.resume("t", {approval.id: Approve()})).interrupts
    assert (await parent.resume("t", {question.id: "yes"})).output == "yes"


async def test_a_retry_does_not_repeat_an_approved_call():
    paid, failures = [], [ServerError("busy")]

    @tool
    async def pay() -> str:
        """Pay."""
        paid.append(1)
        return "paid"

    def reply(request):
        if len(request.messages) == 1:
            return call("pay")
        if failures:
            raise failures.pop()
        return "all paid"

    @wrap_tool_call
    async def retry(request):
        try:
            yield request
        except ServerError:
            yield request

    approval = HumanInTheLoop({"pay": True})
    child = Agent(FunctionModel(reply), tools=[pay], middleware=[approval], name="payer")
    parent = above(child, "go", middleware=[retry])
    (question,) = (await parent.run("hi", thread_id="t")).interrupts
    result = await parent.resume("t", {question.id: Approve()})
    assert (result.output, paid, failures) == ("all paid", [1], [])


async def test_deleting_the_parents_thread_leaves_nothing_of_a_paused_child():
    child = asker()
    parent = above(child, "q")
    await parent.run("hi", thread_id="t")
    await parent.threads.delete("t")
    assert await parent.threads.list() == await child.threads.list() == []


async def test_a_childs_answer_is_not_stored_before_the_parents_guard_has_seen_it():
    store = MemoryStore()
    child = Agent(FunctionModel(lambda request: "ada@example.com"), name="child", store=store)
    guard = PII("email", apply_to_tool_results=True)
    result = await above(child, "go", store=store, middleware=[guard]).run("hi", thread_id="t")
    assert result.output == "[REDACTED_EMAIL]"
    (info,) = await store.threads()
    assert b"ada@" not in b"".join((await store.read(info.id, everything=True))[1])


async def test_a_child_cannot_pause_a_parent_with_no_thread():
    with pytest.raises(ThreadError, match="thread_id"):
        await above(asker(), "q").run("hi")
