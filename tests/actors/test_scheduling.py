"""The cap on running turns, what is kept of idle threads, and actors that ask each other."""

import gc
import random

import anyio
import pytest

from enfold import Agent, ThreadBusyError
from enfold.actors import Actors, MailboxFullError, TurnCancelledError
from enfold.actors._envelopes import Envelope
from enfold.actors._supervisor import Actor
from enfold.testing import FunctionModel
from support.actors import Desk, outcome, said
from support.agents import task_ids

pytestmark = pytest.mark.anyio
settle = anyio.wait_all_tasks_blocked


class Gauge:
    """A model that counts how many calls it is in at once."""

    now = most = 0

    async def answer(self, request):
        self.now += 1
        self.most = max(self.most, self.now)
        try:
            await anyio.sleep(0.002)
        finally:
            self.now -= 1
        return "ok"


def agent_that(act):
    """Its model awaits `act(thread_id, text)`."""

    async def model(request):
        return str(await act(request.run.thread_id, request.messages[-1].text))

    return Agent(FunctionModel(model))


async def test_the_cap_is_used_and_not_passed():
    desk = Desk()
    async with Actors(desk.agent, max_running=3) as actors:
        for n in range(10):
            await actors.tell(str(n), "hold")
        await settle()
        assert sorted(desk.served) == [(str(n), "hold") for n in range(3)]
        desk.release()
    assert len(desk.served) == 10


async def test_a_flooded_thread_does_not_starve_the_others():
    desk = Desk()
    async with Actors(desk.agent, max_running=1) as actors:
        await actors.tell("loud", "hold")
        for thread_id in ["loud"] * 20 + ["a", "a", "b", "b"]:
            await actors.tell(thread_id, "hi")
        desk.release()
    order = [thread_id for thread_id, _ in desk.served]
    assert order[:7] == ["loud", "a", "b", "loud", "a", "b", "loud"]


async def test_idle_threads_leave_no_object_and_no_task():
    def kept():
        gc.collect()
        return sum(type(one) in (Envelope, Actor) for one in gc.get_objects())

    before = kept()
    async with Actors(Desk().agent, max_running=8, on_error=lambda failure: None) as actors:
        tasks = task_ids()
        for n in range(300):
            await actors.tell(str(n), "fail" if n % 10 == 0 else "hi")
        await actors.drain()
        await settle()
        assert (actors.active, task_ids()) == ([], tasks)
        assert kept() <= before
        assert len((await actors.ask("1", "again")).messages) == 4


async def test_an_actor_may_tell_itself_but_not_ask_itself_or_drain():
    async def act(thread_id, text):
        if text == "go":
            with pytest.raises(ThreadBusyError, match="Use `tell`"):
                await actors.ask(thread_id, "asked")
            with pytest.raises(ThreadBusyError, match="Use `tell`"):
                async with actors.stream(thread_id, "streamed") as events:
                    [event async for event in events]
            await actors.tell(thread_id, "told", on_busy="interrupt")
        if text == "told":
            with pytest.raises(RuntimeError, match="wait for itself"):
                await actors.drain()

    async with Actors(agent_that(act)) as actors:
        await actors.ask("t", "go")
        await actors.agent.run("go", thread_id="direct")
    for thread_id in "t", "direct":
        assert [m.text for m in await actors.agent.history(thread_id)][2:] == ["told", "None"]


async def test_a_ring_of_asks_is_refused_even_across_two_agents():
    async def ask_back(thread_id, text):
        return await front.ask("t", "and you?")

    async def ask_on(thread_id, text):
        return await back.ask("u", text)

    async with Actors(agent_that(ask_back)) as back, Actors(agent_that(ask_on)) as front:
        with pytest.raises(ThreadBusyError, match="through others"):
            await front.ask("t", "go")


async def test_of_two_actors_that_ask_each_other_one_is_refused():
    both = {"a": anyio.Event(), "b": anyio.Event()}

    async def act(thread_id, text):
        if text in both:
            both[thread_id].set()
            await both[text].wait()
            await actors.ask(text, "hello")

    async with Actors(agent_that(act)) as actors, anyio.create_task_group() as group:
        calls = [outcome(group, actors.ask(one, other)) for one, other in ("ab", "ba")]
    assert [type(call.error) for call in calls if call.error] == [ThreadBusyError]


async def test_a_chain_of_asks_needs_only_one_slot():
    async def act(thread_id, text):
        return "end" if thread_id == "xxxx" else (await actors.ask(thread_id + "x", text)).output

    async with Actors(agent_that(act), max_running=1) as actors:
        assert (await actors.ask("x", "go")).output == "end"


@pytest.mark.parametrize("cap", [1, 3])
async def test_a_turn_that_asks_many_stays_under_the_cap(cap):
    gauge = Gauge()

    async def act(thread_id, text):
        if thread_id != "boss":
            return await gauge.answer(None)
        async with anyio.create_task_group() as group:
            for n in range(20):
                group.start_soon(actors.ask, str(n % 10), "work")
        return "done"

    async with Actors(agent_that(act), max_running=cap) as actors:
        await actors.ask("boss", "go")
    assert 1 <= gauge.most <= cap


async def test_the_cap_holds_against_the_turns_of_other_actors():
    gauge = Gauge()

    async def act(thread_id, text):
        return (await back.ask(thread_id, text)).output

    back = Actors(Agent(FunctionModel(gauge.answer)), max_running=2)
    async with back, Actors(agent_that(act)) as front:
        for n in range(20):
            await front.tell(str(n), "go")
    assert 1 <= gauge.most <= 2


async def test_a_turn_does_not_wait_for_room_that_only_it_can_make():
    async def act(thread_id, text):
        if text == "go":
            await actors.tell(thread_id, "fits")
            await actors.tell(thread_id, "does not")

    async with Actors(agent_that(act), mailbox_size=1) as actors:
        with pytest.raises(MailboxFullError):
            await actors.ask("t", "go")


@pytest.mark.parametrize("seed", range(4))
async def test_in_a_random_storm_each_message_is_recorded_once_or_reported(seed):
    rng, failed, sent = random.Random(seed), set(), {}

    async def dawdle(most):
        for _ in range(rng.randrange(most)):
            await anyio.lowlevel.checkpoint()

    async def act(thread_id, text):
        await dawdle(20)
        if rng.random() < 0.2:
            await actors.ask(rng.choice("abcde"), "from a turn")
        if rng.random() < 0.1:
            raise OSError("down")

    async def send(text):
        await dawdle(1000)
        thread_id = sent[text] = rng.choice("abcde")
        on_busy = rng.choice(["queue", "reject", "interrupt", "steer"])
        try:
            await rng.choice([actors.ask, actors.tell])(thread_id, text, on_busy=on_busy)
        except (OSError, ThreadBusyError, TurnCancelledError):
            failed.add(text)
        if rng.random() < 0.05:
            await actors.cancel(thread_id, queued=rng.random() < 0.5)

    actors = Actors(
        agent_that(act),
        mailbox_size=2,
        max_pending=8,
        max_running=2,
        max_restarts=1,
        restart_delay=0,
        on_error=lambda failure: failed.add(failure.messages[0].text),
    )
    with anyio.fail_after(60):
        async with actors:
            async with anyio.create_task_group() as group:
                for n in range(60):
                    group.start_soon(send, str(n))
            await actors.drain()
            assert (actors.active, actors._host.supervisor.running) == ([], 0)
    assert 0 < len(failed) < len(sent)
    for text, thread_id in sent.items():
        times = (await said(actors.agent, thread_id)).count(text)
        assert times == 1 or (times == 0 and text in failed)
