"""Failures, restarts and shutdown."""

import asyncio
import contextlib

import anyio
import pytest

from enfold import Agent, ResumeError, ToolCall, before_agent, before_model
from enfold.actors import Actors, ActorsClosedError, TurnCancelledError
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import ModelCallLimit
from support.actors import Desk, outcome, said
from support.agents import on_asyncio, task_ids

pytestmark = pytest.mark.anyio
settle = anyio.wait_all_tasks_blocked


async def test_a_failure_harms_no_other_thread_and_no_later_message():
    desk, failures = Desk(), []
    async with Actors(desk.agent, on_error=failures.append) as actors:
        await actors.tell("other", "hold")
        await actors.tell("t", "fail")
        with pytest.raises(OSError, match="down"):
            await actors.ask("t", "fail")
        assert (await actors.ask("t", "better")).output == "re: better"
        desk.release()
    [failure] = failures  # the asker's error went to the asker alone
    assert (failure.thread_id, failure.messages[0].text, failure.restarts) == ("t", "fail", 0)
    assert isinstance(failure.error, OSError)
    assert (await desk.agent.history("other"))[-1].text == "re: hold"


@on_asyncio
async def test_a_stray_cancelled_error_stays_in_its_thread(anyio_backend):
    @before_model
    async def stray(state, run):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    desk = Desk()
    async with Actors(desk.agent) as actors:
        await actors.tell("other", "hold")
        with pytest.raises(TurnCancelledError):
            await actors.ask("t", "hi", middleware=[stray])
        desk.release()
    assert (await desk.agent.history("other"))[-1].text == "re: hold"


@pytest.mark.parametrize("on_error", [None, lambda failure: 1 / 0])
async def test_a_failure_that_nobody_handles_is_logged(on_error, caplog):
    async with Actors(Desk().agent, on_error=on_error) as actors:
        await actors.tell("t", "fail")
    assert isinstance(caplog.records[-1].exc_info[1], OSError)
    assert "'t'" in caplog.records[-1].getMessage()


async def test_on_error_may_be_async_and_send_to_the_failed_thread():
    async def on_error(failure):
        await actors.ask(failure.thread_id, "sorry")

    async with Actors(Desk().agent, on_error=on_error, max_running=1) as actors:
        await actors.tell("t", "fail")
    assert await said(actors.agent, "t") == ["fail", "sorry"]


async def test_a_restart_repeats_neither_the_message_nor_a_tool_and_keeps_the_order():
    charges = []

    async def charge():
        charges.append(1)

    script = [ToolCall("1", "charge", {}), OSError(), OSError(), "paid", "welcome"]
    agent, failures = Agent(ScriptedModel(script), tools=[charge]), []
    async with Actors(agent, max_restarts=2, restart_delay=0, on_error=failures.append) as actors:
        await actors.tell("t", "pay")
        await actors.tell("t", "thanks")
    history = [m.text for m in await agent.history("t") if m.text and m.role != "tool"]
    assert (history, charges, failures) == (["pay", "paid", "thanks", "welcome"], [1], [])


async def test_a_turn_that_recorded_nothing_starts_over():
    errors = [OSError()]

    @before_agent
    def flaky(state, run):
        if errors:
            raise errors.pop()

    desk = Desk()
    async with Actors(desk.agent, max_restarts=1, restart_delay=0) as actors:
        await actors.ask("t", "one")
        await actors.tell("t", "two", middleware=[flaky])
    assert await said(desk.agent, "t") == ["one", "two"]


@pytest.mark.trio
async def test_restarts_back_off_hold_no_slot_and_run_out(autojump_clock):
    calls, failures = [], []

    async def model(request):
        calls.append((request.run.thread_id, anyio.current_time()))
        if request.run.thread_id == "t":
            raise OSError("down")
        return "ok"

    async with Actors(
        Agent(FunctionModel(model)),
        max_running=1,
        max_restarts=3,
        restart_delay=20,
        on_error=failures.append,
        shutdown_timeout=None,
    ) as actors:
        await actors.tell("t", "hi")
        await actors.tell("other", "hi")
    assert calls == [("t", 0), ("other", 0), ("t", 20), ("t", 60), ("t", 120)]
    assert [failure.restarts for failure in failures] == [3]


async def test_an_ask_is_not_restarted():
    desk, failures = Desk(), []
    async with Actors(desk.agent, max_restarts=3, on_error=failures.append) as actors:
        with pytest.raises(OSError, match="down"):
            await actors.ask("t", "fail")
    assert (len(desk.served), failures) == (1, [])


async def test_cancel_ends_the_wait_for_a_restart():
    desk, failures = Desk(), []
    actors = Actors(desk.agent, max_restarts=1, restart_delay=3600, on_error=failures.append)
    async with actors:
        await actors.tell("t", "fail")
        await settle()
        assert await actors.cancel("t")
    assert [type(failure.error) for failure in failures] == [TurnCancelledError]


async def test_shutdown_drains_and_takes_new_mail_from_turns_only():
    @before_model
    async def pass_on(state, run):
        await actors.tell("u", "from a turn")

    async def latecomer():
        await leaving.wait()
        with pytest.raises(ActorsClosedError, match="shutting down"):
            await actors.tell("t", "too late")
        desk.release()

    desk, leaving = Desk(), anyio.Event()
    async with anyio.create_task_group() as group, Actors(desk.agent) as actors:
        group.start_soon(latecomer)
        await actors.tell("t", "hold")
        await actors.tell("t", "queued", middleware=[pass_on])
        leaving.set()
    assert sorted(desk.served) == [("t", "hold"), ("t", "queued"), ("u", "from a turn")]


async def test_at_the_deadline_turns_are_cut_off_and_told_mail_stays_in_the_store(tmp_path):
    desk, failures, tasks = Desk(store=SQLiteStore(tmp_path / "db")), [], task_ids()
    actors = Actors(desk.agent, mailbox_size=1, shutdown_timeout=0.01, on_error=failures.append)
    async with anyio.create_task_group() as group, actors:
        await actors.tell("t", "hold")
        await actors.tell("t", "queued")
        asker = outcome(group, actors.ask("u", "hold"))
        blocked = outcome(group, actors.tell("t", "no room"))
        await desk.holding("t")
        await desk.holding("u")
    assert task_ids() == tasks
    assert failures == []
    assert isinstance(asker.error, TurnCancelledError)
    assert isinstance(blocked.error, ActorsClosedError)

    later = Desk(store=SQLiteStore(tmp_path / "db", lease_wait=0))
    later.release()
    async with Actors(later.agent) as actors:
        await actors.drain()
        assert await said(later.agent, "t") == ["hold", "queued"]
        assert (await later.agent.threads.get("u")).status == "unfinished"
        assert (await actors.resume("u")).output == "re: hold"


@pytest.mark.parametrize("how", ["error", "cancellation"])
async def test_a_block_that_is_cut_short_stops_at_once_and_reports_its_mail(how):
    desk, failures, tasks = Desk(), [], task_ids()

    async def on_error(failure):
        await anyio.lowlevel.checkpoint()
        failures.append(failure.messages[0].text)

    with anyio.CancelScope() as scope, contextlib.suppress(KeyError):
        async with Actors(desk.agent, shutdown_timeout=None, on_error=on_error) as actors:
            await actors.tell("t", "hold")
            await actors.tell("t", "queued")
            await desk.holding("t")
            if how == "error":
                raise KeyError
            scope.cancel()
    assert (sorted(failures), task_ids()) == (["hold", "queued"], tasks)
    assert (await desk.agent.threads.get("t")).status == "unfinished"


@pytest.mark.trio
async def test_a_stuck_on_error_cannot_hold_up_shutdown(autojump_clock, caplog):
    async with Actors(Desk().agent, on_error=lambda failure: anyio.sleep_forever()) as actors:
        await actors.tell("t", "fail")
    assert anyio.current_time() == 35
    assert "'t' failed" in caplog.text


@pytest.mark.parametrize(
    "bad", [{"mailbox_size": 0}, {"max_restarts": -1}, {"on_full": "drop"}, {"on_busy": "later"}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Actors(Agent(ScriptedModel([])), **bad)


async def test_a_refused_resume_goes_to_its_sender_and_is_not_restarted():
    model, limit = ScriptedModel([OSError("down"), "Done."]), ModelCallLimit(run_limit=5)
    async with Actors(Agent(model), max_restarts=3, restart_delay=0) as actors:
        with pytest.raises(OSError, match="down"):
            await actors.ask("t", "Hi", middleware=[limit])
        with pytest.raises(ResumeError, match="ModelCallLimit"):
            await actors.resume("t")
        assert (actors.active, len(model.requests)) == ([], 1)
        assert (await actors.resume("t", middleware=[limit])).output == "Done."
