"""A cancel, a repeated key or a shutdown that comes at the worst moment."""

import anyio
import pytest

from enfold import Agent, AssistantMessage, Middleware, StoreError, ToolCall, before_model
from enfold.actors import (
    Actors,
    ActorsClosedError,
    KeyReusedError,
    MessageStuckError,
    TurnCancelledError,
)
from enfold.actors._supervisor import Supervisor
from enfold.stores import SQLiteStore, _mail_tables, _tables
from enfold.stores._mailboxes import mailboxes_of
from enfold.stores._sql_mail import SQLMailboxes
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import Approve, HumanInTheLoop, ToolPermission
from support.actors import Desk, outcome, said, until
from support.agents import on_asyncio

pytestmark = pytest.mark.anyio


class Gate:
    """Holds up whoever passes it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = anyio.Event(), anyio.Event()

    async def wait(self):
        self.reached.set()
        await self.opened.wait()


async def leave_in_store(agent, input, **options):
    """Send a message to thread "t" from a process that ends before the turn begins."""
    with anyio.CancelScope() as scope:
        async with Actors(agent, max_running=1) as actors:
            await actors.tell("busy", "hold")
            receipt = await actors.tell("t", input, **options)
            scope.cancel()
    await agent.threads.delete("busy")
    return receipt


async def test_cancelling_a_message_as_it_is_steered_in_spares_the_turn(connect):
    tool, hook = Gate(), Gate()

    async def work():
        await tool.wait()

    @before_model
    async def screen(state, run):
        if state["messages"][-1].text == "also":
            await hook.wait()

    model = ScriptedModel([ToolCall("1", "work"), "Done."])
    agent = Agent(model, tools=[work], middleware=[screen], store=connect())
    failures = []
    async with Actors(agent, on_error=failures.append) as actors:
        first = await actors.tell("t", "go")
        await tool.reached.wait()
        steered = await actors.tell("t", "also", on_busy="steer")
        tool.opened.set()
        await hook.reached.wait()
        assert await actors.cancel("t", turn=steered.id)
        hook.opened.set()
        assert (await actors.result(first.id)).output == "Done."
    assert (await said(agent, "t"), [one.id for one in failures]) == (["go"], [steered.id])


async def test_a_resumed_turn_is_cancelled_from_elsewhere_like_any_other(connect):
    gate, ran = Gate(), []

    async def answer(request):
        if not ran:
            ran.append("failed")
            raise OSError("down")
        try:
            await gate.wait()
        finally:
            ran.append("stopped")

    def agent():
        return Agent(FunctionModel(answer), store=connect(), name="a")

    async with Actors(agent()) as first, anyio.create_task_group() as group:
        with pytest.raises(OSError, match="down"):
            await first.ask("t", "go")
        resumed = outcome(group, first.resume("t"))
        await gate.reached.wait()
        async with Actors(agent()) as second:
            await second.cancel("t")
            seen = [*ran], (await second.agent.threads.get("t")).status
        gate.opened.set()
    assert seen == (["failed", "stopped"], "cancelled")
    assert isinstance(resumed.error, TurnCancelledError)


async def test_a_refused_message_never_runs_in_place_of_the_one_with_its_key(tmp_path, monkeypatch):
    desk = Desk(store=SQLiteStore(tmp_path / "t.db"), name="desk")
    receipt = await leave_in_store(desk.agent, "first", key="k", delay=0.3)
    mailboxes = type(mailboxes_of(desk.agent.store))
    post = mailboxes.post

    async def slow_post(*args):
        await until(lambda: any(thread == "t" for thread, _ in desk.served))
        return await post(*args)

    monkeypatch.setattr(mailboxes, "post", slow_post)
    async with Actors(desk.agent) as actors:
        with pytest.raises(KeyReusedError):
            await actors.tell("t", "other", key="k")
        assert (await actors.result(receipt.id)).output == "re: first"


@pytest.mark.parametrize("need", ["context", "middleware"])
async def test_a_repeated_key_does_not_shed_what_the_message_was_sent_with(tmp_path, need):
    desk, failures = Desk(store=SQLiteStore(tmp_path / "t.db"), name="desk"), []
    given = {need: [ToolPermission(allow=[])]}
    receipt = await leave_in_store(desk.agent, "hi", key="k", **given)
    async with Actors(desk.agent, on_error=failures.append) as actors:
        await actors.tell("t", "hi", key="k")
        await actors.drain()
        assert await said(desk.agent, "t") == []
        await actors.tell("t", "hi", key="k", **given)
        assert (await actors.result(receipt.id)).output == "re: hi"


@pytest.mark.parametrize("need", ["context", "middleware"])
async def test_a_retry_does_not_shed_what_the_message_was_sent_with(tmp_path, need):
    desk = Desk(store=SQLiteStore(tmp_path / "t.db"), name="desk")
    given = {need: [ToolPermission(allow=[])]}
    receipt = await leave_in_store(desk.agent, "hi", **given)
    async with Actors(desk.agent, on_error=lambda failure: None) as actors:
        with pytest.raises(MessageStuckError, match=f"{need}="):
            await actors.retry(receipt.id)
        await actors.retry(receipt.id, **given)
        assert (await actors.result(receipt.id)).output == "re: hi"


async def test_the_agents_middleware_does_not_stand_in_for_a_messages_of_the_same_name(tmp_path):
    class Tagged(Middleware):
        def before_model(self, state, run):
            pass

    desk, failures = Desk(store=SQLiteStore(tmp_path / "t.db"), middleware=[Tagged()]), []
    await leave_in_store(desk.agent, "hi", middleware=[Tagged()])
    async with Actors(desk.agent, on_error=failures.append) as actors:
        await actors.drain()
    assert [type(one.error) for one in failures] == [MessageStuckError]


async def test_a_reader_that_comes_after_the_shutdown_does_not_wait():
    async with Actors(Desk().agent) as actors:
        timer = await actors.tell("t", "later", delay=60)
        events = actors.attach("t", turn=timer.id)
    with anyio.fail_after(5), pytest.raises(ActorsClosedError):
        async with events:
            await anext(events)


async def test_drain_waits_for_mail_whose_pause_another_replica_has_ended(connect):
    gate = Gate()

    async def pay():
        await gate.wait()

    def agent():
        model = FunctionModel(lambda r: ToolCall("1", "pay") if len(r.messages) == 1 else "Done.")
        return Agent(model, tools=[pay], middleware=[HumanInTheLoop([pay])], store=connect())

    with anyio.fail_after(10):
        async with Actors(agent()) as first, Actors(agent()) as second:
            [question] = (await first.ask("t", "pay")).interrupts
            await first.tell("t", "next")
            await first.drain()
            await second.drain()
            async with anyio.create_task_group() as group:
                outcome(group, second.resume("t", {question.id: Approve()}))
                await gate.reached.wait()
                drained = outcome(group, first.drain())
                await anyio.sleep(0.1)
                was_early = drained.over
                gate.opened.set()
    assert not was_early


async def test_a_turn_that_cancels_its_own_thread_drops_the_mail_of_other_replicas(connect):
    gate = Gate()

    async def give_up():
        await gate.wait()
        await first.cancel("t")

    def agent():
        model = FunctionModel(lambda r: ToolCall("1", "give_up") if len(r.messages) == 1 else "Hm.")
        return Agent(model, tools=[give_up], store=connect(), name="a")

    async with Actors(agent(), on_error=lambda failure: None) as first:
        await first.tell("t", "go")
        await gate.reached.wait()
        async with Actors(agent(), on_error=lambda failure: None) as second:
            queued = await second.tell("t", "next")
            gate.opened.set()
            with pytest.raises(TurnCancelledError):
                await second.result(queued.id)


@pytest.mark.parametrize("then", ["resume", "interrupt"])
@pytest.mark.parametrize("asker", ["tool", "subagent"])
async def test_a_stopped_turn_takes_back_the_questions_that_nobody_was_given(connect, asker, then):
    gate, asked, paid = Gate(), [], []

    async def pay():
        paid.append(1)

    async def work():
        await gate.wait()

    child = Agent(ScriptedModel([ToolCall("1", "pay"), "Paid."]), tools=[pay], name="child")
    call = ToolCall("1", "pay") if asker == "tool" else ToolCall("1", "child", {"task": "Pay."})
    agent = Agent(
        ScriptedModel([AssistantMessage(tool_calls=[call, ToolCall("2", "work")]), "Done."]),
        tools=[pay, work, child.as_tool()],
        middleware=[HumanInTheLoop({"pay": lambda request: not asked.append(1)}, expires_in=60)],
        store=connect(),
    )
    with anyio.fail_after(10):
        async with Actors(agent, on_error=lambda failure: None) as actors:
            await actors.tell("t", "go")
            await gate.reached.wait()
            await until(lambda: asked)
            await anyio.sleep(0.05)
            if then == "interrupt":
                result = await actors.ask("t", "never mind", on_busy="interrupt")
            else:
                await actors.cancel("t")
                assert (await agent.threads.get("t")).status == "cancelled"
                gate.opened.set()
                [question] = (await actors.resume("t")).interrupts
                result = await actors.resume("t", {question.id: Approve()})
    assert (result.output, len(paid)) == ("Done.", then == "resume")


async def test_a_cancel_leaves_the_expiry_of_a_question_that_is_overdue(connect):
    async def pay():
        raise AssertionError

    review = HumanInTheLoop([pay], expires_in=0.01)
    model = ScriptedModel([ToolCall("1", "pay"), "Declined."])
    agent = Agent(model, tools=[pay], middleware=[review], store=connect())
    await agent.run("Pay.", thread_id="t")
    await anyio.sleep(0.05)
    assert not await agent.threads.cancel("t")
    async with Actors(agent) as actors:
        await actors.drain()
    assert (await agent.threads.get("t")).status == "done"


@pytest.mark.parametrize("by", ["actors", "agent"])
async def test_a_turn_that_fails_beside_a_question_holds_up_no_later_message(connect, by):
    async def pay():
        raise AssertionError

    async def work():
        await anyio.sleep(0.01)
        raise OSError("down")

    calls = AssistantMessage(tool_calls=[ToolCall("1", "pay"), ToolCall("2", "work")])
    model, review = ScriptedModel([calls, "Done."]), HumanInTheLoop([pay])
    agent = Agent(model, tools=[pay, work], middleware=[review], store=connect())
    with anyio.fail_after(10):
        async with Actors(agent) as actors:
            with pytest.raises(OSError, match="down"):
                await (actors.ask("t", "go") if by == "actors" else agent.run("go", thread_id="t"))
            assert (await actors.result((await actors.tell("t", "next")).id)).output == "Done."


async def test_a_cancel_frees_a_thread_whose_context_factory_hangs():
    gate = Gate()

    async def factory(mail):
        if mail.id:  # It has none yet when it is sent.
            await gate.wait()

    with anyio.fail_after(10):
        async with Actors(Desk().agent, context_factory=factory) as actors:
            await actors.tell("t", "later", delay=0.01)
            await gate.reached.wait()
            await actors.cancel("t")
            assert (await actors.ask("t", "hi")).output == "re: hi"


async def test_a_receipt_in_place_of_its_id_is_named():
    async with Actors(Desk().agent) as actors:
        receipt = await actors.tell("t", "later", delay=60)
        for call in actors.result, actors.retry, lambda one: actors.cancel("t", turn=one):
            with pytest.raises(TypeError, match=r"receipt\.id"):
                await call(receipt)


async def test_a_cancel_outlasts_a_process_that_ends_before_the_turn_has(tmp_path):
    gate = Gate()

    async def work():
        with anyio.CancelScope(shield=True):  # like a sync tool
            await gate.wait()

    model = ScriptedModel([ToolCall("1", "work"), "Done."])
    agent = Agent(model, tools=[work], store=SQLiteStore(tmp_path / "t.db"))
    async with Actors(agent, on_error=lambda failure: None) as actors:
        receipt = await actors.tell("t", "go")
        await gate.reached.wait()
        with anyio.move_on_after(0.1):
            await actors.cancel("t")
        [row] = await mailboxes_of(agent.store).get([receipt.id])
        gate.opened.set()
    assert (row.state, row.stop) == ("running", "it was cancelled")


async def test_in_an_outage_an_ask_gives_up_and_a_wait_for_told_mail_does_not(tmp_path):
    class Failing(SQLiteStore):
        is_down = True

        async def acquire(self, lease):
            if self.is_down:
                raise StoreError("down")
            return await super().acquire(lease)

    agent = Desk(store=Failing(tmp_path / "t.db")).agent
    async with Actors(agent) as actors, anyio.create_task_group() as group:
        told = outcome(group, actors.result((await actors.tell("t", "told")).id))
        with pytest.raises(StoreError, match="down"):
            await actors.ask("t", "asked")
        agent.store.is_down = False
    assert (told.result.output, await said(agent, "t")) == ("re: told", ["told"])


@on_asyncio
async def test_a_message_and_the_claim_of_its_thread_share_a_commit(tmp_path, monkeypatch):
    def begin(db, write, *more):
        writes.append(write)
        return original(db, write, *more)

    store, writes = SQLiteStore(tmp_path / "db", lease_ttl=600), []
    original = type(store._database()).begin
    async with Actors(Desk(store=store).agent) as actors:
        monkeypatch.setattr(type(store._database()), "begin", begin)
        await actors.ask("t", "hi")
        await actors.drain()
        assert sum(writes) == 3  # The others record the message, and the reply with the outcome.


async def test_a_send_that_the_store_fails_leaves_nothing_to_retry(tmp_path, monkeypatch, caplog):
    def fail(db, *arguments):
        raise StoreError("The disk is full.")

    desk = Desk(store=SQLiteStore(tmp_path / "db"))
    async with Actors(desk.agent) as actors:
        with monkeypatch.context() as patch:
            patch.setattr(_mail_tables, "post", fail)
            patch.setattr(_tables, "acquire", fail)
            with pytest.raises(StoreError, match="disk"):
                await actors.tell("t", "lost")
            with anyio.fail_after(10):
                await actors.drain()
        assert (actors.active, caplog.records) == ([], [])
        await actors.ask("t", "hi")


async def test_a_claim_that_comes_before_its_message_is_made_again(tmp_path, monkeypatch):
    async def post(*arguments):
        await claimed.wait()
        return await original(*arguments)

    class Store(SQLiteStore):
        async def release(self, lease):
            claimed.set()
            await anyio.sleep(0.05)  # The message is stored while the first claim lasts.
            await super().release(lease)

    claimed, original = anyio.Event(), SQLMailboxes.post
    monkeypatch.setattr(SQLMailboxes, "post", post)
    monkeypatch.setattr(Supervisor, "hear_of", lambda *_: None)  # or a poll would find it
    async with Actors(Desk(store=Store(tmp_path / "db")).agent) as actors:
        with anyio.fail_after(10):
            assert (await actors.ask("t", "hi")).status == "done"
