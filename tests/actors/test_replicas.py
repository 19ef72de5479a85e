"""Two replicas on one store: each can follow, steer, stop and take over what the other runs."""

import time
from contextlib import AsyncExitStack

import anyio
import anyio.lowlevel
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Model,
    Progress,
    Reply,
    ResumeError,
    Run,
    TextDelta,
    ThreadBusyError,
    ToolCall,
    ToolEnd,
    Withdrawn,
    middleware_scope,
)
from enfold.actors import Actors, MessageStuckError, TurnCancelledError, _event_log
from enfold.stores import PostgresStore, SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import ToolPermission
from support.actors import Desk, outcome, said, text_of, until

pytestmark = pytest.mark.anyio


def ignore(failure):
    pass


class Talker(Model):
    """Says "a b", calls `work`, and says "c d". It stops at each of `stops` until told to go on."""

    def __init__(self, *stops):
        self.stops, self.reached, self.worked = {stop: anyio.Event() for stop in stops}, [], 0

    async def at(self, place):
        self.reached.append(place)
        if place in self.stops:
            await self.stops[place].wait()

    async def generate(self, request, emit=None):
        is_first = not any(one.role == "tool" for one in request.messages)
        for word in "ab" if is_first else "cd":
            await self.at(word)
            await emit(TextDelta(word))
        calls = [ToolCall("1", "work")] if is_first else []
        return AssistantMessage("ab" if is_first else "cd", tool_calls=calls)

    def agent(self, store, **settings):
        async def work(run: Run):
            await run.emit("working")
            await self.at("work")
            self.worked += 1
            return f"for {run.context}"

        return Agent(self, tools=[work], store=store, **{"name": "talker", **settings})

    async def arrive(self, place):
        await until(lambda: place in self.reached)


async def test_a_cancel_reaches_the_replica_that_runs_the_turn(connect):
    here, failures = Talker("b"), []
    async with Actors(here.agent(connect()), on_error=failures.append) as first:
        running = await first.tell("t", "go")
        await here.arrive("b")
        async with Actors(Talker().agent(connect()), on_error=failures.append) as second:
            queued = await second.tell("t", "next")
            assert await second.cancel("t")
            assert (await second.agent.threads.get("t")).status == "cancelled"
            for receipt in running, queued:
                with pytest.raises(TurnCancelledError, match="it was cancelled"):
                    await second.result(receipt.id)
    assert ({one.id for one in failures}, here.worked) == ({running.id, queued.id}, 0)


async def test_the_busy_policies_hold_across_replicas(connect):
    here = Talker("work")
    async with Actors(here.agent(connect()), on_error=ignore) as first:
        steered, stopped = await first.tell("steer", "go"), await first.tell("interrupt", "go")
        await until(lambda: here.reached.count("work") == 2)
        async with Actors(Talker().agent(connect()), on_error=ignore) as second:
            with pytest.raises(ThreadBusyError):
                await second.tell("steer", "no", on_busy="reject")
            joined = await second.tell("steer", "also", on_busy="steer")
            assert (await second.ask("interrupt", "instead", on_busy="interrupt")).output == "cd"
            with pytest.raises(TurnCancelledError, match="newer message"):
                await second.result(stopped.id)
            here.stops["work"].set()
            assert await second.result(joined.id) == await second.result(steered.id)
            assert (await second.agent.threads.get("steer")).turns == 1
            assert await said(second.agent, "steer") == ["go", "also"]


async def test_a_replica_with_a_free_slot_takes_waiting_mail(connect):
    busy, free = Desk(store=connect(), name="desk"), Desk(store=connect(), name="desk")
    async with Actors(busy.agent, max_running=1) as first:
        await first.tell("t", "hold")
        await busy.holding("t")
        async with Actors(free.agent):
            await first.result((await first.tell("u", "hi")).id)
        busy.release()
    assert free.served == [("u", "hi")]


async def test_a_reader_elsewhere_gets_live_events_and_goes_on_from_its_cursor(connect):
    here, seen = Talker("b", "d"), []
    async with Actors(here.agent(connect())) as first:
        receipt = await first.tell("t", "go")
        await here.arrive("b")
        async with Actors(Talker().agent(connect())) as second:
            async with second.attach("t") as events:
                seen.append(await anext(events))
            assert (seen, events.turn) == ([TextDelta("a")], receipt.id)
            here.stops["b"].set()
            async with second.attach("t", after=events.cursor) as events:
                async for event in events:
                    seen.append(event)
                    if event == TextDelta("c"):
                        here.stops["d"].set()
            async with second.attach("t") as idle:
                assert ([event async for event in idle], idle.turn) == ([], None)
    assert (text_of(seen), events.result.output) == (["ab", "cd"], "cd")
    assert Progress("working") in seen
    assert Withdrawn() not in seen


async def test_each_cursor_of_a_finished_turn_gives_the_rest_from_the_journal(connect):
    async with Actors(Talker().agent(connect())) as actors:
        async with actors.stream("t", "go") as events:
            seen = [(event, events.cursor) async for event in events]
        await actors.ask("t", "more")
        for count, (_, cursor) in enumerate(seen, 1):
            async with actors.attach("t", after=cursor) as rest:
                whole = [event for event, _ in seen[:count]] + [event async for event in rest]
            assert (text_of(whole), rest.result.output) == (["ab", "cd"], "cd")
            assert sum(isinstance(event, ToolEnd) for event in whole) == 1
        with pytest.raises(ValueError, match="no cursor"):
            actors.attach("t", after="nonsense")
        with pytest.raises(Exception, match="nothing of message"):
            await actors.attach("another thread", after=cursor).__aenter__()


async def test_a_reader_that_lags_does_not_slow_the_turn_and_the_log_is_bounded(monkeypatch):
    monkeypatch.setattr(_event_log, "MAX_RECENT", 255)
    go, words = anyio.Event(), [f"{n} " for n in range(3000)]

    class Chatty(Model):
        async def generate(self, request, emit=None):
            for word in words:
                await emit(TextDelta(word))
                await go.wait()
            return AssistantMessage("".join(words))

    async with Actors(Agent(Chatty())) as actors:
        receipt = await actors.tell("t", "go")
        async with actors.attach("t") as events:
            seen = [await anext(events)]
            go.set()
            await actors.result(receipt.id)
            seen += [event async for event in events]
        async with actors.stream("t", "a sender's own stream is waited for") as events:
            own = [event async for event in events if not await anyio.lowlevel.checkpoint()]
    assert (text_of(seen), seen[1], len(seen) < 400) == (["".join(words)], Withdrawn(), True)
    assert [event.text for event in own[:-1]] == words


async def test_on_shutdown_a_turn_ends_its_tool_and_goes_on_in_another_replica(connect):
    old, new, seen = Talker("work"), Talker(), []

    async def deploy():
        async with Actors(old.agent(connect())) as first:
            await first.tell("t", "go")
            await first.tell("t", "next")
            await leave.wait()

    leave = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(deploy)
        await old.arrive("work")
        async with Actors(new.agent(connect())) as second, second.attach("t") as events:
            async for event in events:
                seen.append(event)
                if isinstance(event, Progress):
                    leave.set()
                    await anyio.sleep(0.4)
                    old.stops["work"].set()
    assert (old.reached, old.worked, new.worked) == (["a", "b", "work"], 1, 0)
    assert (text_of(seen), await said(second.agent, "t")) == (["ab", "cd"], ["go", "next"])
    assert [type(one) for one in seen if isinstance(one, ToolEnd | Reply)] == [
        Reply,
        ToolEnd,
        Reply,
    ]


async def left_behind(store, agent_settings=(), **options):
    """A turn that was cut off in a model call, with a message behind it."""
    talker = Talker("b")
    async with Actors(talker.agent(store, **dict(agent_settings)), shutdown_timeout=0) as actors:
        receipt = await actors.tell("t", "go", **options)
        await talker.arrive("b")
        await actors.tell("t", "behind")
    return receipt


@pytest.mark.parametrize("remedy", ["context_factory", "retry", "resume", "cancel"])
async def test_a_turn_never_runs_without_its_context(tmp_path, remedy):
    store, talker, failures = SQLiteStore(tmp_path / "db"), Talker(), []
    receipt = await left_behind(store, context="ada")
    async with AsyncExitStack() as stack:
        actors = Actors(talker.agent(store), on_error=failures.append)
        await stack.enter_async_context(actors)
        await actors.drain()
        with pytest.raises(ThreadBusyError, match="context_factory"):
            await actors.ask("t", "hello?")
        [failure] = failures
        assert (type(failure.error), failure.id) == (MessageStuckError, receipt.id)
        assert talker.reached == []
        if remedy == "context_factory":
            able = Actors(talker.agent(store), context_factory=lambda mail: "ada")
            await stack.enter_async_context(able)
        elif remedy == "retry":
            await actors.retry(receipt.id, context="ada")
        elif remedy == "resume":
            await actors.resume("t", context="ada")
        else:
            await actors.cancel("t", turn=receipt.id)
        if remedy != "cancel":
            assert (await actors.result(receipt.id)).messages[2].text == "for ada"
        await actors.drain()
    assert await said(actors.agent, "t") == ["go", "behind"]


@pytest.mark.parametrize("how", ["per message", "scope", "agent"])
async def test_a_turn_never_runs_without_its_controls(tmp_path, how):
    store, talker, failures = SQLiteStore(tmp_path / "db"), Talker(), []
    deny = [ToolPermission(deny=["work"])]
    with middleware_scope(*deny if how == "scope" else ()):
        settings = {"middleware": deny if how == "agent" else []}
        await left_behind(store, settings, middleware=deny if how == "per message" else ())
    async with Actors(talker.agent(store), on_error=failures.append) as actors:
        await actors.drain()
    assert ("ToolPermission" in str(failures[0].error), talker.reached) == (True, [])
    async with Actors(talker.agent(store, middleware=deny)) as actors:
        await actors.drain()
    assert (await said(actors.agent, "t"), talker.worked) == (["go", "behind"], 0)


async def test_a_resume_that_is_refused_leaves_a_stuck_turn_waiting(tmp_path):
    store, deny = SQLiteStore(tmp_path / "db"), [ToolPermission(deny=["work"])]
    await left_behind(store, middleware=deny)
    async with Actors(Talker().agent(store), on_error=ignore) as actors:
        before = await actors.agent.threads.mail()
        with pytest.raises(ResumeError, match="ToolPermission"):
            await actors.resume("t")
        assert await actors.agent.threads.mail() == before
        await actors.resume("t", middleware=deny)
        assert (await actors.result(before[0].id)).output == "cd"


async def test_one_agent_never_runs_the_mail_of_another(tmp_path):
    store, failures = SQLiteStore(tmp_path / "db"), []
    await left_behind(store, {"name": "agent", "system_prompt": "Billing."})
    for settings in {"name": "other"}, {"name": "agent", "system_prompt": "Support."}:
        async with Actors((talker := Talker()).agent(store, **settings), on_error=failures.append):
            pass
        assert talker.reached == []
    [failure] = failures
    assert "a name of its own" in str(failure.error)


async def test_open_agents_without_names_each_run_their_own_mail(connect):
    one, other = Desk(store=connect()), Desk(store=connect())
    async with Actors(one.agent, max_running=1) as actors, Actors(other.agent):
        await actors.tell("t", "hold")
        timer = await actors.tell("u", "hi", delay=0.01)
        await anyio.sleep(0.4)
        one.release()
        await actors.result(timer.id)
    assert other.served == []


async def test_a_plain_run_is_left_alone_and_ends_a_turn_that_it_goes_past(tmp_path):
    store, talker, failures = SQLiteStore(tmp_path / "db"), Talker(), []
    await left_behind(store)
    desk = Desk(store=store, name="talker")
    await desk.agent.run("by hand", thread_id="t")
    with pytest.raises(OSError, match="down"):
        await desk.agent.run("fail", thread_id="plain")
    async with Actors(talker.agent(store), on_error=failures.append) as actors:
        await actors.drain()
    assert await said(desk.agent, "t") == ["go", "by hand", "behind"]
    assert [type(one.error) for one in failures] == [TurnCancelledError]
    assert (await desk.agent.threads.get("plain")).status == "unfinished"


async def test_a_replica_whose_loop_is_stuck_is_taken_over_and_fenced(tmp_path):
    path, reached = tmp_path / "db", []

    async def stuck(request):
        reached.append("stuck")
        deadline = time.monotonic() + 30
        while "healthy" not in reached and time.monotonic() < deadline:
            time.sleep(0.01)
        return "late"

    async def hung_replica():
        agent = Agent(FunctionModel(stuck), store=SQLiteStore(path, lease_ttl=0.5), name="desk")
        async with Actors(agent) as actors:
            return (await actors.result((await actors.tell("t", "hi")).id)).output

    async def healthy(request):
        reached.append("healthy")
        return "in time"

    agent = Agent(FunctionModel(healthy), store=SQLiteStore(path), name="desk")
    async with anyio.create_task_group() as group:
        late = outcome(group, anyio.to_thread.run_sync(anyio.run, hung_replica))
        await until(lambda: reached)
        async with Actors(agent):
            await until(lambda: late.over)
    assert (late.result, late.error) == ("in time", None)
    assert [one.text for one in await agent.history("t")] == ["hi", "in time"]


async def test_told_mail_waits_out_a_restart_of_the_database(postgres):
    desk = Desk(store=PostgresStore(postgres.fresh_dsn()))
    async with Actors(desk.agent) as actors:
        await actors.tell("t", "hold")
        last = await actors.tell("t", "behind")
        await desk.holding("t")
        await anyio.to_thread.run_sync(postgres.crash)
        desk.release()
        await anyio.sleep(0.2)
        await anyio.to_thread.run_sync(postgres.start)
        assert len((await actors.result(last.id)).messages) == 4


async def test_a_stuck_timer_or_ask_does_not_close_the_thread(tmp_path):
    store, talker, failures = SQLiteStore(tmp_path / "db"), Talker("b"), []
    async with Actors(talker.agent(store), shutdown_timeout=0) as actors:
        timer = await actors.tell("t", "follow up", delay=0.3, context="ada")
        async with actors.stream("u", "go", context="ada", detach=True) as events:
            await talker.arrive("b")
    await anyio.sleep(0.3)
    async with Actors(Talker().agent(store), on_error=failures.append) as actors:
        for thread_id in "tu":
            assert (await actors.ask(thread_id, "new", context="ada")).output == "cd"
        with pytest.raises(TurnCancelledError, match="sender is gone"):
            await actors.result(events.turn)
        assert [one.id for one in await actors.agent.threads.mail()] == [timer.id]
    assert {one.id for one in failures} == {timer.id, events.turn}
