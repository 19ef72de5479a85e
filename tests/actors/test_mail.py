"""Receipts, keys, outcomes and timers, on every kind of store."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from enfold import Agent, RejectedError, Run, ThreadPausedError, ToolCall, before_model, tool
from enfold.actors import (
    Actors,
    KeyReusedError,
    MailboxFullError,
    MessageNotFoundError,
    TurnCancelledError,
    TurnFailedError,
)
from enfold.errors import StoreError, ThreadEvictedError
from enfold.stores import MemoryStore, SQLiteStore, _memory_outcomes
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, ToolRetry
from support.actors import Desk, said, until
from support.stores import run_sql

pytestmark = pytest.mark.anyio


def ignore(failure):
    pass


async def test_a_key_gives_the_same_receipt_and_result_and_refuses_other_content(connect):
    desk = Desk(store=connect())
    async with Actors(desk.agent) as actors:
        first = await actors.tell("t", "hold", key="a")
        assert await actors.tell("t", "hold", key="a") == first
        with pytest.raises(KeyReusedError, match="another message with this key"):
            await actors.tell("t", "other", key="a")
        assert (await actors.tell("u", "other", key="a")).id != first.id
        desk.release()
        await actors.ask("t", "later")
    async with Actors(Desk(store=connect()).agent) as actors:
        assert await actors.tell("t", "hold", key="a") == first
        again = await actors.ask("t", "hold", key="a")
        assert again == await actors.result(first.id)
    assert (again.output, [one.text for one in again.messages]) == (
        "re: hold",
        ["hold", "re: hold"],
    )
    assert await said(desk.agent, "t") == ["hold", "later"]


async def test_a_stored_outcome_has_the_typed_output_and_the_state_of_its_turn(connect):
    @dataclass
    class Order:
        count: int

    model = FunctionModel(lambda request: f'{{"count": {request.messages[-1].text}}}')
    async with Actors(Agent(model, output_type=Order, store=connect())) as actors:
        receipts = [await actors.tell("t", str(n), state={"n": n}) for n in range(3)]
        await actors.drain()
        results = [await actors.result(one.id) for one in receipts]
    assert [(r.output, r.state["n"], len(r.messages)) for r in results] == [
        (Order(n), n, 2 * n + 2) for n in range(3)
    ]


async def test_a_stored_error_keeps_its_class_where_that_is_safe(connect):
    class Odd(Exception):
        pass

    script = [RejectedError("No.", status=409), KeyError("k"), Odd("strange")]
    async with Actors(Agent(ScriptedModel(script), store=connect()), on_error=ignore) as actors:
        rejected, built_in, odd = [(await actors.tell("t", "hi")).id for _ in script]
        await actors.drain()
        with pytest.raises(RejectedError, match=r"No\.") as caught:
            await actors.result(rejected)
        assert caught.value.status == 409
        with pytest.raises(KeyError):
            await actors.result(built_in)
        with pytest.raises(TurnFailedError, match="Odd: strange"):
            await actors.result(odd)
        for wrong in "nothing", "\0":
            with pytest.raises(MessageNotFoundError):
                await actors.result(wrong)


async def test_timers_are_listed_cancelled_and_run_in_order_by_a_later_process(connect):
    desk, failures = Desk(store=connect()), []
    async with Actors(desk.agent, on_error=failures.append, mailbox_size=4) as actors:
        tomorrow = await actors.tell("t", "tomorrow", at=datetime.now(UTC) + timedelta(days=1))
        dropped = await actors.tell("t", "dropped", delay=timedelta(hours=1))
        listed = await actors.timers()
        assert [(one.id, one.due) for one in listed] == [(r.id, r.due) for r in (dropped, tomorrow)]
        assert not await actors.cancel("t")
        assert not await actors.cancel("other", turn=dropped.id)
        assert await actors.cancel("t", turn=dropped.id)
        for _ in range(4):
            await actors.tell("full", "hi", delay=100)
        with pytest.raises(MailboxFullError, match="timer"):
            await actors.tell("full", "hi", delay=100)
        due = time.time() + 0.3
        last = await actors.tell("t", "third", at=due + 0.01)
        await actors.tell("t", "first", at=due)
        await actors.tell("t", "second", at=due)
    later = Desk(store=connect())
    async with Actors(later.agent) as actors:
        await actors.result(last.id)
        assert time.time() >= due
        assert [one.id for one in await actors.timers("t")] == [tomorrow.id]
    assert (await said(later.agent, "t"), failures) == (["first", "second", "third"], [])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"delay": 1, "at": 1}, "not both"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"delay": float("nan")}, "in seconds"),
        ({"at": time.time() * 1000}, "in seconds"),
        ({"key": ""}, "A key is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_time_or_key_is_named(bad, message):
    async with Actors(Desk().agent) as actors:
        with pytest.raises(ValueError, match=message):
            await actors.tell("t", "hi", **bad)


async def test_a_tool_that_runs_again_does_not_send_twice(connect):
    errors = [ValueError()]

    async def remind(run: Run):
        for _ in range(2):
            await actors.tell("peer", "ping")
        await actors.tell(run.thread_id, "follow up", at=time.time() + 100)
        if errors:
            raise errors.pop()
        run.interrupt("ok?")

    model = FunctionModel(
        lambda request: ToolCall("1", "remind") if request.messages[-1].text == "go" else "ok"
    )
    retry = ToolRetry(initial_delay=0)
    async with Actors(Agent(model, tools=[remind], middleware=[retry], store=connect())) as actors:
        [question] = (await actors.ask("t", "go")).interrupts
        await actors.resume("t", {question.id: True})
        await actors.drain()
        assert len(await actors.timers("t")) == 1
    assert await said(actors.agent, "peer") == ["ping", "ping"]


async def test_a_tool_that_is_retried_asks_again_if_its_question_failed():
    @tool(idempotent=True)
    async def consult():
        return (await actors.ask("peer", "well?")).output

    script = [ToolCall("1", "consult"), OSError("down"), "yes", "done"]
    agent = Agent(ScriptedModel(script), tools=[consult], middleware=[ToolRetry(initial_delay=0)])
    async with Actors(agent) as actors:
        assert (await actors.ask("t", "go")).messages[2].text == "yes"


@pytest.mark.parametrize("way_out", ["actors", "plain", "discard"])
async def test_told_messages_wait_behind_a_pause_and_keep_out_no_answer(connect, way_out):
    @before_model
    def check(state, run):
        if state["messages"][-1].text == "pause":
            run.interrupt("ok?")

    desk = Desk(store=connect(), middleware=[check])
    async with Actors(desk.agent, mailbox_size=1, on_full="reject") as actors:
        [question] = (await actors.ask("t", "pause")).interrupts
        await actors.tell("t", "one")
        last = await actors.tell("t", "two")
        await actors.drain()
        with pytest.raises(ThreadPausedError):
            await actors.ask("t", "hello?")
        assert [one.messages[0].text for one in await desk.agent.threads.mail()] == ["one", "two"]
        if way_out == "discard":
            await actors.ask("t", "three", discard_pause=True)
        else:
            await (actors if way_out == "actors" else desk.agent).resume("t", {question.id: True})
        with anyio.fail_after(3):
            await actors.result(last.id)
    assert (await said(desk.agent, "t"))[:3] == ["pause", "one", "two"]


async def test_a_cancelled_turn_is_resumed_by_nobody_and_a_late_cancel_hits_no_other(connect):
    desk = Desk(store=connect())
    async with Actors(desk.agent, on_error=ignore) as actors:
        first = await actors.tell("t", "hold")
        await desk.holding("t")
        assert await actors.cancel("t", turn=first.id)
        with pytest.raises(TurnCancelledError):
            await actors.result(first.id)
    assert [one.id for one in await desk.agent.threads.list(status="cancelled")] == ["t"]
    later = Desk(store=connect())
    async with Actors(later.agent) as actors:
        await actors.drain()
        assert later.served == []
        second = await actors.tell("t", "hold")
        await later.holding("t")
        assert not await actors.cancel("t", turn=first.id)
        later.release()
        assert (await actors.result(second.id)).output == "re: hold"


async def test_a_detached_turn_outlives_its_sender(connect):
    desk = Desk(store=connect())
    async with Actors(desk.agent) as actors:
        async with actors.stream("t", "hold", detach=True) as events:
            await desk.holding("t")
        desk.release()
        assert (await actors.result(events.turn)).output == "re: hold"


async def test_deleting_a_thread_erases_its_mail_and_ends_the_wait_for_it(connect):
    desk = Desk(store=connect())
    async with Actors(desk.agent) as actors:
        done = await actors.tell("t", "hi", key="k")
        await actors.drain()
        await desk.agent.threads.prune("t")
        with pytest.raises(MessageNotFoundError):
            await actors.result(done.id)
        assert await actors.tell("t", "hi", key="k") == done
        timer = await actors.tell("t", "later", delay=100)
        await actors.tell("only mail", "later", delay=100)
        async with anyio.create_task_group() as group:
            group.start_soon(desk.agent.threads.delete, "t")
            with pytest.raises(MessageNotFoundError):
                await actors.result(timer.id)
        assert await desk.agent.threads.delete("only mail")
        assert await actors.timers() == []
    assert await said(desk.agent, "t") == []


async def test_outcomes_expire(tmp_path):
    path = tmp_path / "db"
    async with Actors(Desk(store=SQLiteStore(path)).agent) as actors:
        old, new = [await actors.tell("t", "hi", key=key) for key in "ab"]
    [(left,)] = run_sql(path, "SELECT min(expires) / 1000 FROM enfold_mail")
    assert left > time.time() + 24 * 3600
    run_sql(path, f"UPDATE enfold_mail SET expires = 1 WHERE id = '{old.id}'")
    async with Actors(Desk(store=SQLiteStore(path)).agent) as actors:
        await actors.result(new.id)
        with pytest.raises(MessageNotFoundError):
            await actors.result(old.id)
    assert run_sql(path, "SELECT DISTINCT mail FROM enfold_contents WHERE data <> x''") == [
        (new.id,)
    ]


async def test_memory_drops_old_outcomes_but_never_a_key(monkeypatch):
    monkeypatch.setattr(_memory_outcomes, "MAX_OUTCOMES", 2)
    monkeypatch.setattr(_memory_outcomes, "MAX_KEYS", 3)
    async with Actors(Desk().agent) as actors:
        for n in range(5):
            await actors.ask("t", "hi", key=str(n))
        with pytest.raises(StoreError, match="SQLiteStore"):
            await actors.tell("t", "hi", key="one more")
        with pytest.raises(MessageNotFoundError):
            await actors.ask("t", "hi", key="0")
        await actors.ask("t", "no key")
    assert len(await said(actors.agent, "t")) == 6


async def test_a_thread_that_cannot_be_opened_is_the_outcome_of_its_mail():
    desk, failures = Desk(store=MemoryStore(max_threads=1)), []
    async with Actors(desk.agent, on_error=failures.append) as actors:
        for thread_id in "ab":
            await actors.ask(thread_id, "hi")
        for _ in range(3):
            await actors.tell("a", "again")
        await until(lambda: len(failures) == 3)
    assert {type(one.error) for one in failures} == {ThreadEvictedError}


async def test_a_damaged_message_fails_alone(tmp_path):
    desk, failures = Desk(store=SQLiteStore(tmp_path / "db")), []
    async with Actors(desk.agent, on_error=failures.append) as actors:
        await actors.tell("t", "damaged", delay=0.3)
        run_sql(tmp_path / "db", "UPDATE enfold_contents SET data = x'7b'")
        await until(lambda: failures)
        assert (await actors.ask("t", "hi")).output == "re: hi"
    assert "is damaged" in str(failures[0].error)


async def test_an_answer_passes_a_sender_that_waits_for_room_behind_the_pause():
    desk = Desk(middleware=[before_model(lambda state, run: run.interrupt() and None)])
    async with Actors(desk.agent, mailbox_size=1, on_error=ignore) as actors:
        [question] = (await actors.ask("t", "pause")).interrupts
        async with anyio.create_task_group() as group:
            for text in "abc":
                group.start_soon(actors.tell, "t", text)
            await anyio.wait_all_tasks_blocked()
            assert (await actors.resume("t", {question.id: True})).output == "re: pause"


async def test_the_error_of_a_turn_whose_sender_has_left_is_reported():
    desk, failures = Desk(), []
    async with Actors(desk.agent, on_error=failures.append) as actors:
        async with actors.stream("t", "fail", detach=True):
            pass
        await until(lambda: failures)
        with pytest.raises(OSError, match="down"):
            async with actors.stream("t", "fail"):
                await actors.drain()
    assert [type(one.error) for one in failures] == [OSError]


async def test_a_tool_may_send_many_messages_that_a_guard_changes():
    async def send():
        for n in range(600):
            await actors.tell("peer", f"{n} to ada@example.com", delay=100)

    agent = Agent(ScriptedModel([ToolCall("1", "send"), "ok"]), tools=[send])
    async with Actors(agent.with_middleware(PII("email")), mailbox_size=600) as actors:
        await actors.ask("t", "go")
        assert len(await actors.timers(limit=1000)) == 600
