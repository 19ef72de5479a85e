from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import pytest

from enfold import (
    Agent,
    ContextError,
    Middleware,
    Paused,
    Run,
    TextDelta,
    ThreadBusyError,
    ThreadPausedError,
    ToolCall,
    before_agent,
    before_model,
    middleware_scope,
    wrap_agent,
)
from enfold.actors import Actors, ActorsClosedError, MailboxFullError, TurnCancelledError
from enfold.testing import FunctionModel, ScriptedModel
from support.actors import Desk, outcome, said

pytestmark = pytest.mark.anyio
settle = anyio.wait_all_tasks_blocked


async def test_messages_take_turns_in_order_and_idle_actors_leave():
    desk = Desk()
    async with Actors(desk.agent) as actors:
        for n in range(49):
            await actors.tell("t", str(n))
        result = await actors.ask("t", "49")
        assert actors.active == []
    assert result.output == "re: 49"
    assert await said(desk.agent, "t") == [str(n) for n in range(50)]


async def test_context_state_and_middleware_are_passed_on():
    seen = []

    @before_model
    def note(state, run):
        seen.append((run.context, state["mood"], run.thread_id))

    async with Actors(Desk().agent) as actors:
        await actors.ask("t", "hi", context="ada", state={"mood": "good"}, middleware=[note])
        await actors.ask("t", "hi")
    assert seen == [("ada", "good", "t")]


async def test_a_bad_message_is_the_senders_error_even_by_tell():
    @dataclass
    class User:
        name: str

    async with Actors(Desk().agent.replace(context_schema=User)) as actors:
        with pytest.raises(ContextError):
            await actors.tell("t", "hi")
        with pytest.raises(ValueError, match="thread id"):
            await actors.tell("", "hi", context=User("a"))
        with pytest.raises(ValueError, match="on_busy"):
            await actors.tell("t", "hi", context=User("a"), on_busy="later")
        assert actors.active == []
    with pytest.raises(ActorsClosedError, match="async with"):
        await actors.tell("t", "hi", context=User("a"))


async def test_a_turn_inherits_the_senders_scope_and_nothing_else():
    variable, seen = ContextVar("variable", default="unset"), []

    @before_model
    def look(state, run):
        seen.append((run.thread_id, variable.get(), run.parent))
        variable.set("left by a turn")

    async def pass_on():
        variable.set("the sender's")
        with middleware_scope(look):
            await actors.tell("t", "one")
            await actors.ask("t", "two")
        return (await actors.ask("t", "three")).output

    sender = Agent(ScriptedModel([ToolCall("1", "pass_on", {}), "ok"]), tools=[pass_on])
    variable.set("the service's")
    async with Actors(Desk().agent) as actors:
        await sender.run("go")
    assert seen == [("t", "the service's", None)] * 2


async def test_streams_pause_and_two_approvals_run_the_tool_once():
    paid = []

    async def refund(run: Run):
        paid.append(run.interrupt("ok?"))

    agent = Agent(ScriptedModel([ToolCall("1", "refund", {}), "It is paid."]), tools=[refund])
    async with Actors(agent, on_busy="interrupt") as actors:
        async with actors.stream("t", "refund me") as events:
            last = [event async for event in events][-1]
        assert isinstance(last, Paused)
        with pytest.raises(ThreadPausedError):
            await actors.ask("t", "hello?")
        answers, texts = {last.interrupts[0].id: "yes"}, []

        async def approve():
            async with actors.stream_resume("t", answers) as events:
                texts.append("".join([e.text async for e in events if isinstance(e, TextDelta)]))

        async with anyio.create_task_group() as group:
            group.start_soon(approve)
            group.start_soon(approve)
    assert (paid, texts) == (["yes"], ["It is paid."] * 2)


async def test_leaving_a_stream_cancels_its_turn_and_frees_the_thread():
    desk = Desk()
    async with Actors(desk.agent) as actors:
        async with actors.stream("t", "hold"):
            await desk.holding("t")
        assert actors.active == []
        assert (await actors.ask("t", "next")).output == "re: next"


async def test_reject():
    desk = Desk()
    async with Actors(desk.agent, on_busy="reject") as actors:
        await actors.tell("t", "hold")
        with pytest.raises(ThreadBusyError, match="busy"):
            await actors.ask("t", "me too")
        await actors.tell("t", "patient", on_busy="queue")
        desk.release()
    assert await said(desk.agent, "t") == ["hold", "patient"]


async def test_interrupt():
    desk = Desk()
    async with Actors(desk.agent, on_busy="interrupt") as actors, anyio.create_task_group() as g:
        first = outcome(g, actors.ask("t", "hold"))
        await desk.holding("t")
        assert (await actors.ask("t", "instead")).output == "re: instead"
    assert isinstance(first.error, TurnCancelledError)
    assert "newer message" in str(first.error)
    assert await said(desk.agent, "t") == ["hold", "instead"]


def steerable():
    working, go = anyio.Event(), anyio.Event()

    async def work():
        working.set()
        await go.wait()

    def model(request):
        if request.messages[-1].text == "start":
            return ToolCall("1", "work", {})
        return "+".join(m.text for m in request.messages if m.role == "user")

    return Agent(FunctionModel(model), tools=[work]), working, go


async def test_steering_joins_the_turn_before_its_next_model_call():
    agent, working, go = steerable()
    async with Actors(agent, on_busy="steer") as actors, anyio.create_task_group() as group:
        first = outcome(group, actors.ask("t", "start"))
        await working.wait()
        second = outcome(group, actors.ask("t", "in French"))
        await settle()
        go.set()
    assert first.result.output == second.result.output == "start+in French"
    assert (await agent.threads.get("t")).turns == 1


async def test_a_message_with_another_context_is_not_steered():
    agent, working, go = steerable()
    async with Actors(agent, on_busy="steer") as actors, anyio.create_task_group() as group:
        first = outcome(group, actors.ask("t", "start", context="admin"))
        await working.wait()
        await actors.tell("t", "delete it all", context="guest")
        go.set()
    assert first.result.output == "start"
    assert (await agent.threads.get("t")).turns == 2


async def test_a_message_too_late_to_steer_gets_its_own_turn():
    desk = Desk()
    async with Actors(desk.agent, on_busy="steer") as actors:
        await actors.tell("t", "hold")
        await desk.holding("t")
        await actors.tell("t", "late")
        desk.release()
    assert (await desk.agent.history("t"))[-1].text == "re: late"


@pytest.mark.parametrize("limit", [{"mailbox_size": 1}, {"max_pending": 2}])
async def test_a_full_mailbox_slows_the_sender_or_rejects(limit):
    desk = Desk()
    async with Actors(desk.agent, **limit) as actors, anyio.create_task_group() as group:
        await actors.tell("t", "hold")
        await actors.tell("t", "a")
        blocked = outcome(group, actors.tell("t", "b"))
        with anyio.move_on_after(0.01):
            await actors.tell("t", "gave up")
        assert not blocked.over
        desk.release()
    assert await said(desk.agent, "t") == ["hold", "a", "b"]

    desk = Desk()
    async with Actors(desk.agent, on_full="reject", **limit) as actors:
        await actors.tell("t", "hold")
        await actors.tell("t", "a")
        with pytest.raises(MailboxFullError, match=next(iter(limit))):
            await actors.tell("t", "b")
        desk.release()


async def test_cancel_stops_the_turn_and_the_mail_and_leaves_the_thread_resumable():
    desk = Desk()
    async with Actors(desk.agent) as actors:
        async with anyio.create_task_group() as group:
            running = outcome(group, actors.ask("t", "hold"))
            await desk.holding("t")
            queued = outcome(group, actors.ask("t", "next"))
            await settle()
            assert await actors.cancel("t")
        assert {type(running.error), type(queued.error)} == {TurnCancelledError}
        assert not await actors.cancel("t")
        desk.release()
        assert (await actors.resume("t")).output == "re: hold"


async def test_cancel_can_keep_the_mail():
    desk = Desk()
    async with Actors(desk.agent, on_error=lambda failure: None) as actors:
        await actors.tell("t", "hold")
        await actors.tell("t", "next")
        await desk.holding("t")
        await actors.cancel("t", queued=False)
    assert (await desk.agent.history("t"))[-1].text == "re: next"


async def test_a_cancelled_asker_takes_only_its_own_message_along():
    desk = Desk()
    async with Actors(desk.agent) as actors:
        await actors.tell("t", "hold")
        with anyio.move_on_after(0.01):
            await actors.ask("t", "never mind")
        desk.release()
    assert [m.text for m in await desk.agent.history("t")] == ["hold", "re: hold"]


async def test_a_burst_of_interrupting_messages_is_answered_whole():
    agent, working, _ = steerable()
    async with Actors(agent, on_busy="interrupt", on_error=lambda failure: None) as actors:
        await actors.tell("t", "start")
        await working.wait()
        for text in "abcd":
            await actors.tell("t", text)
    assert (await agent.history("t"))[-1].text == "start+a+b+c+d"


async def test_an_interrupt_joins_a_turn_that_has_recorded_nothing_yet():
    go = anyio.Event()

    @before_agent
    async def slow_start(state, run):
        await go.wait()

    desk = Desk(middleware=[slow_start])
    async with Actors(desk.agent, on_busy="interrupt") as actors:
        await actors.tell("t", "one")
        await settle()
        await actors.tell("t", "two")
        go.set()
    assert [m.text for m in await desk.agent.history("t")] == ["one", "two", "re: two"]


async def test_a_refused_message_interrupts_nothing():
    desk = Desk()
    async with Actors(desk.agent, mailbox_size=1, on_full="reject") as actors:
        await actors.tell("t", "hold")
        await actors.tell("t", "next")
        await desk.holding("t")
        with pytest.raises(MailboxFullError):
            await actors.tell("t", "stop", on_busy="interrupt")
        desk.release()
    assert (await desk.agent.history("t"))[1].text == "re: hold"


async def test_a_steered_message_passes_the_input_guards():
    class Censor(Middleware):
        async def transform_input(self, messages, run):
            return [m.replace(content=m.text.replace("secret", "***")) for m in messages]

    agent, working, go = steerable()
    async with Actors(agent.with_middleware(Censor()), on_busy="steer") as actors:
        await actors.tell("t", "start")
        await working.wait()
        await actors.tell("t", "my secret")
        go.set()
    assert (await agent.history("t"))[-1].text == "start+my ***"


async def test_a_steered_message_outlasts_a_hook_that_starts_the_run_over():
    @wrap_agent
    async def twice(request):
        yield request
        yield request

    agent, working, go = steerable()
    async with Actors(agent.with_middleware(twice), on_busy="steer") as actors:
        await actors.tell("t", "start")
        await working.wait()
        await actors.tell("t", "in French")
        go.set()
    assert await said(agent, "t") == ["start", "in French"]


async def test_a_steered_sender_that_leaves_does_not_stop_the_turn():
    desk = Desk()
    async with Actors(desk.agent, on_busy="steer", max_running=1) as actors:
        await actors.tell("other", "hold")
        await actors.tell("t", "first")
        async with anyio.create_task_group() as group:
            outcome(group, actors.ask("t", "hold"))
            await settle()
            await actors.cancel("other")
            await desk.holding("t")
            group.cancel_scope.cancel()
        desk.release()
    assert [m.text for m in await desk.agent.history("t")] == ["first", "hold", "re: hold"]


async def test_a_stream_gets_only_its_own_turns_events_and_then_its_error():
    desk = Desk()
    async with Actors(desk.agent) as actors:
        await actors.tell("t", "hold")
        async with actors.stream("t", "mine") as events:
            desk.release()
            text = "".join([e.text async for e in events if isinstance(e, TextDelta)])
        assert text == events.result.output == "re: mine"
        with pytest.raises(OSError, match="down"):
            async with actors.stream("t", "fail") as events:
                [event async for event in events]


async def test_cancel_reaches_a_stream():
    desk = Desk()
    async with Actors(desk.agent) as actors, actors.stream("t", "hold") as events:
        await desk.holding("t")
        await actors.cancel("t")
        with pytest.raises(TurnCancelledError):
            [event async for event in events]
