"""Replicas come and go while senders use every policy, and cancel, pause and set timers."""

import random
from collections import Counter

import anyio
import pytest

from enfold import (
    Agent,
    ResumeError,
    Run,
    ThreadBusyError,
    ThreadPausedError,
    ToolCall,
    before_model,
)
from enfold.actors import Actors, ActorsClosedError, TurnCancelledError
from enfold.stores import SQLiteStore, Store
from enfold.testing import FunctionModel
from enfold_middleware import Approve, HumanInTheLoop
from support.actors import said

pytestmark = pytest.mark.anyio

THREADS = ["a", "b", "c"]
POLICIES = ["queue", "queue", "steer", "steer", "interrupt", "reject"]
REFUSALS = (ActorsClosedError, ThreadBusyError, ThreadPausedError, TurnCancelledError)


class OwnStore(Store):
    """Has only what a user's store must have, so its mail is kept in memory."""

    def __init__(self, inner):
        self.inner = inner

    async def __aenter__(self):
        await self.inner.__aenter__()
        return self

    async def __aexit__(self, *exc_info):
        await self.inner.__aexit__(*exc_info)

    acquire = property(lambda self: self.inner.acquire)
    append = property(lambda self: self.inner.append)
    release = property(lambda self: self.inner.release)
    read = property(lambda self: self.inner.read)
    threads = property(lambda self: self.inner.threads)
    prune = property(lambda self: self.inner.prune)
    delete = property(lambda self: self.inner.delete)


class Storm:
    def __init__(self, connect, seed):
        self.connect, self.random = connect, random.Random(seed)
        self.open, self.receipts, self.queued, self.failures = [], {}, [], []
        self.paid, self.is_over = Counter(), False

    async def dawdle(self):
        await anyio.sleep(self.random.choice([0, 0, 0.002, 0.02]))

    def actors(self):
        async def answer(request):
            await self.dawdle()
            last = request.messages[-1]
            if last.role == "user" and (kind := last.text.split()[0]) in ("work", "pay"):
                return ToolCall("1", kind, {"text": last.text})
            if last.text.startswith("fail"):
                raise OSError("down")
            return "ok"

        async def work(text: str):
            await self.dawdle()

        async def pay(text: str, run: Run):
            self.paid[run.idempotency_key] += 1
            await self.dawdle()

        @before_model
        async def slow(state, run):
            await self.dawdle()

        middleware = [slow, HumanInTheLoop([pay], expires_in=0.2)]
        model, store = FunctionModel(answer), self.connect()
        agent = Agent(model, tools=[work, pay], middleware=middleware, store=store, name="storm")
        return Actors(agent, on_error=self.failures.append, max_restarts=1, restart_delay=0.01)

    async def replica(self):
        while not self.is_over:
            with anyio.CancelScope() as cut_off:
                async with self.actors() as actors:
                    self.open.append(actors)
                    await anyio.sleep(self.random.uniform(0.1, 0.5))
                    self.open.remove(actors)
                    if self.random.random() < 0.3:
                        cut_off.cancel()

    async def send(self, actors, thread, text):
        policy, choice = self.random.choice(POLICIES), self.random.random()
        if choice < 0.5:
            delay = self.random.choice([0, 0, 0, 0.05])
            receipt = await actors.tell(thread, text, on_busy=policy, delay=delay, key=text)
            self.receipts[text] = receipt
            if policy == "queue" and not delay:
                self.queued.append(text)
            again = self.random.choice(self.open)
            assert (await again.tell(thread, text, key=text)).id == receipt.id
            if choice < 0.15:
                await self.dawdle()
                await again.cancel(thread, turn=receipt.id)
        elif choice < 0.65:
            with anyio.move_on_after(self.random.choice([0.002, 0.02, 0.3])):
                await actors.ask(thread, text, on_busy=policy)
        elif choice < 0.75:
            with anyio.move_on_after(0.1):
                async with actors.attach(thread) as events:
                    [event async for event in events]
        elif choice < 0.8:
            await actors.cancel(thread, queued=self.random.random() < 0.5)
        elif found := await actors.agent.threads.get(thread):
            await actors.resume(thread, {one.id: Approve() for one in found.interrupts})

    async def sender(self, name, count):
        for number in range(count):
            await self.dawdle()
            text = f"{self.random.choice(['say', 'work', 'work', 'pay', 'fail'])} {name} {number}"
            try:
                await self.send(self.random.choice(self.open), self.random.choice(THREADS), text)
            except (*REFUSALS, OSError, ResumeError) as error:
                assert not isinstance(error, TimeoutError)


async def check_storm(connect, seed, count):
    storm = Storm(connect, seed)
    async with storm.actors() as steady:
        storm.open.append(steady)
        with anyio.fail_after(60):
            async with anyio.create_task_group() as replicas:
                for _ in range(2):
                    replicas.start_soon(storm.replica)
                async with anyio.create_task_group() as senders:
                    for name in "xyz":
                        senders.start_soon(storm.sender, name, count)
                storm.is_over = True
            errors = {}
            for text, receipt in storm.receipts.items():
                try:
                    await steady.result(receipt.id)
                except (TurnCancelledError, OSError) as error:
                    errors[text] = error
            await steady.drain()
        histories = [await said(steady.agent, thread) for thread in THREADS]

    recorded = Counter(text for history in histories for text in history)
    assert set(recorded.values()) == {1}
    assert storm.receipts.keys() - errors.keys() <= recorded.keys()
    for history in histories:
        for name in "xyz":
            sent = [text for text in storm.queued if text in history and f" {name} " in text]
            assert [text for text in history if text in sent] == sent
    assert max(storm.paid.values(), default=1) == 1
    reports = Counter(failure.id for failure in storm.failures)
    for text, receipt in storm.receipts.items():
        # A timer that is cancelled before it is due is no failure.
        assert reports[receipt.id] == (text in errors) or (receipt.due and not reports[receipt.id])


@pytest.mark.parametrize("connect", ["memory", "sqlite"], indirect=True)
async def test_each_message_has_one_outcome_and_is_recorded_at_most_once(connect):
    await check_storm(connect, 0, 15)


@pytest.mark.slow
async def test_mail_in_memory_beside_a_store_that_takes_its_time(tmp_path):
    store = OwnStore(SQLiteStore(tmp_path / "threads.db"))
    await check_storm(lambda: store, 0, 50)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
async def test_longer_storms(connect, seed):
    await check_storm(connect, seed, 50)
