"""A child's steps are stored inside its parent's thread."""

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    MiddlewareError,
    Run,
    ToolCall,
    tool,
    wrap_agent,
    wrap_tool_call,
)
from enfold.actors import Actors
from enfold.errors import StaleWriterError
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, Approve, HumanInTheLoop, SubAgents
from support.actors import until
from support.agents import call, scripted
from support.stores import run_sql

pytestmark = pytest.mark.anyio
SECRET = "ada@example.com"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "threads.db")


class Family:
    """The child calls `work` once for each of `steps`, then answers with its last result."""

    def __init__(self, store, steps, *middleware, own=(), inherit=True, says=""):
        self.store, self.worked, self.asked = store, [], []
        self.fail_at, self.finds, self.during_work = None, "found", anyio.lowlevel.checkpoint

        async def work(step: str) -> str:
            await self.during_work()
            self.worked.append(step)
            return self.finds

        def child_reply(request):
            done = len(request.messages) // 2
            if done == self.fail_at:
                self.fail_at = None
                raise OSError("down")
            self.asked.append(request.messages)
            if done == len(steps):
                return f"{says}{request.messages[-1].text}"
            return AssistantMessage(says, [ToolCall("1", "work", {"step": steps[done]})])

        def reply(request):
            last, args = request.messages[-1], {"description": "go", "subagent_type": "child"}
            return last.text if last.role == "tool" else ToolCall("1", "task", args)

        self.child = Agent(FunctionModel(child_reply), tools=[work], middleware=own)
        spec = {"name": "child", "description": "Works.", "agent": self.child, "inherit": inherit}
        self.agent = Agent(
            FunctionModel(reply), middleware=[*middleware, SubAgents([spec])], store=store
        )

    async def cut_off(self, at):
        self.fail_at = at
        with pytest.raises(OSError, match="down"):
            await self.agent.run("hi", thread_id="t")

    async def stored(self, thread_id="t"):
        async with self.store:
            return b"".join((await self.store.read(thread_id, everything=True))[1]).decode()


async def test_a_resume_goes_on_with_the_child_even_after_pruning(store):
    family = Family(store, "abc")
    await family.cut_off(2)
    await family.agent.threads.prune("t")
    assert (await family.agent.resume("t")).output == "found"
    assert (family.worked, len(family.asked)) == (["a", "b", "c"], 4)
    assert [info.id for info in await family.agent.threads.list()] == ["t"]

    assert '"work"' in await family.stored()
    await family.agent.threads.prune("t")
    assert '"work"' not in await family.stored()


async def test_a_fork_does_not_run_the_child_a_second_time(store):
    family = Family(store, "abc")
    await family.cut_off(1)
    await family.agent.threads.fork("t", "copy", turn=1)
    assert "unknown" in (await family.agent.resume("copy")).output
    assert family.worked == ["a"]
    assert '"work"' not in await family.stored("copy")


async def test_a_cancelled_child_keeps_a_call_that_had_finished(store):
    @wrap_tool_call
    async def cancel_after(request):
        yield request
        scope.cancel()
        await anyio.lowlevel.checkpoint()

    family = Family(store, "a", own=[cancel_after])
    with anyio.CancelScope() as scope:
        await family.agent.run("hi", thread_id="t")
    assert ((await family.agent.resume("t")).output, family.worked) == ("found", ["a"])


async def test_a_child_calls_no_tool_once_its_parent_has_lost_the_lease(store, tmp_path):
    async def lose_the_lease():
        run_sql(str(tmp_path / "threads.db"), "UPDATE enfold_threads SET token = 'other'")

    family = Family(store, "abc")
    family.during_work = lose_the_lease
    with pytest.raises(StaleWriterError):
        await family.agent.run("hi", thread_id="t")
    assert family.worked == ["a"]


async def test_a_closing_replica_hands_over_between_a_childs_steps(tmp_path):
    old, new = (Family(SQLiteStore(tmp_path / "threads.db"), "abcdefgh") for _ in range(2))
    old.during_work = lambda: anyio.sleep(0.1)
    async with anyio.create_task_group() as group:

        async def successor(task_status):
            async with Actors(new.agent) as actors:
                task_status.started()
                assert (await actors.result(receipt.id)).output == "found"

        async with Actors(old.agent) as first:
            receipt = await first.tell("t", "hi")
            await until(lambda: old.worked)
            await group.start(successor)
    assert new.worked
    assert "".join(old.worked + new.worked) == "abcdefgh"


async def test_ten_times_the_steps_cost_ten_times_the_bytes(tmp_path):
    sizes = []
    for steps in 4, 40:
        family = Family(SQLiteStore(tmp_path / f"{steps}.db"), "x" * steps)
        family.finds = "text " * 200
        await family.agent.run("hi", thread_id="t")
        sizes.append(len(await family.stored()))
    assert 5 < sizes[1] / sizes[0] < 11


async def test_two_children_with_one_task_in_one_call_keep_apart(store):
    family = Family(None, "ab")
    ask = family.child.as_tool()

    @tool(delegates=True)
    async def twice(run: Run) -> str:
        first = await ask("go", run)
        family.fail_at = failures.pop()
        return f"{first}, {await ask('go', run)}"

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", "twice")

    agent, failures = Agent(FunctionModel(reply), tools=[twice], store=store), [None, 1]
    with pytest.raises(OSError, match="down"):
        await agent.run("hi", thread_id="t")
    assert ((await agent.resume("t")).output, family.worked) == ("found, found", [*"abab"])


@pytest.mark.parametrize("strategy", ["redact", "reversible"])
@pytest.mark.parametrize("inherit", [True, False])
async def test_a_child_goes_on_without_what_the_parents_guard_removes(store, inherit, strategy):
    key = "k" * 32 if strategy == "reversible" else None
    guard = PII("email", strategy=strategy, key=key, apply_to_input=False)
    family = Family(store, "abc", guard, inherit=inherit, says=f"Try {SECRET}. ")
    family.finds = f"It is {SECRET}."
    await family.cut_off(2)
    assert (SECRET in family.asked[-1][-1].text) is not inherit

    assert (await family.agent.resume("t")).status == "done"
    assert (family.worked, family.asked[-1][0].text) == (["a", "b", "c"], "go")
    assert SECRET not in await family.stored()


async def test_a_blocked_result_is_left_out_and_fails_nothing_by_itself(store):
    async def forget():
        family.finds = "nothing" if family.worked else SECRET

    family = Family(store, "ab", PII("email", strategy="block"), inherit=False)
    family.during_work = forget
    assert (await family.agent.run("hi", thread_id="t")).output == "nothing"
    assert SECRET not in await family.stored()


@pytest.mark.parametrize("inherit", [True, False])
async def test_arguments_are_not_stored_changed_and_their_call_is_not_repeated(store, inherit):
    family = Family(store, ["a", SECRET, "c"], PII("email"), inherit=inherit)
    await family.cut_off(2)
    assert "unknown" in (await family.agent.resume("t")).output
    assert family.worked == ["a", SECRET]
    assert SECRET not in await family.stored()


async def test_an_uncovered_child_pauses_without_what_the_guard_removes(store):
    review = HumanInTheLoop({"work": lambda request: request.tool_call.args["step"] != "a"})
    family = Family(store, "ab", PII("email"), own=[review], inherit=False)
    family.finds = SECRET
    [asked] = (await family.agent.run("hi", thread_id="t")).interrupts
    assert (await family.agent.resume("t", {asked.id: Approve()})).output == "[REDACTED_EMAIL]"
    assert SECRET not in await family.stored()

    family = Family(store, ["a", SECRET], PII("email"), own=[review], inherit=False)
    with pytest.raises(MiddlewareError, match="Let it inherit"):
        await family.agent.run("hi", thread_id="u")
    assert SECRET not in await family.stored("u")


async def test_a_covered_child_pauses_on_arguments_of_its_own(store):
    family = Family(store, [SECRET, "b"], PII("email"), own=[HumanInTheLoop(["work"])])
    result = await family.agent.run("hi", thread_id="t")
    while result.interrupts:
        result = await family.agent.resume("t", {result.interrupts[0].id: Approve()})
    assert family.worked == [SECRET, "b"]


async def test_the_top_guard_screens_an_uncovered_grandchild(store):
    middle = Family(None, "ab", inherit=False)
    middle.finds = SECRET

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", "agent", {"task": "hi"})

    for thread_id, inherit in ("t", True), ("u", False):
        tools = [middle.agent.as_tool(inherit=inherit)]
        top = Agent(FunctionModel(reply), tools=tools, middleware=[PII("email")], store=store)
        middle.store, middle.worked, middle.fail_at = store, [], 1
        with pytest.raises(OSError, match="down"):
            await top.run("hi", thread_id=thread_id)
        assert (await top.resume(thread_id)).output == "[REDACTED_EMAIL]"
        assert middle.worked == ["a", "b"]
        assert SECRET not in await middle.stored(thread_id)


async def test_what_a_child_keeps_after_its_pause_is_not_dropped_in_silence():
    async def ask(run: Run) -> str:
        return run.interrupt("May I?")

    @wrap_agent
    async def keeps(request):
        yield request
        request.run.keep(contact=SECRET)

    child = scripted(call("ask"), tools=[ask], middleware=[keeps], name="child")
    tools = [child.as_tool(inherit=False)]
    agent = scripted(call("child", task="go"), tools=tools, middleware=[PII("email")])
    with pytest.raises(MiddlewareError, match="cannot pause"):
        await agent.run("go", thread_id="t")
