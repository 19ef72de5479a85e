"""Threads: turns, recovery, and what the journal keeps."""

import random

import anyio
import pytest

from enfold import (
    Agent,
    Run,
    StoreFormatError,
    ThreadBusyError,
    ThreadError,
    ThreadNotFoundError,
    before_agent,
    before_model,
    tool,
)
from enfold.stores import Lease, MemoryStore
from enfold.testing import FunctionModel
from support.agents import assert_valid, call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio

parrot = FunctionModel(lambda request: f"re {request.messages[-1].text}")


async def stored(agent, **options):
    return b"".join((await agent.store.read("t", **options))[1])


async def test_concurrent_turns_are_served_in_order():
    agent = Agent(parrot)
    async with anyio.create_task_group() as group:
        for n in range(50):
            group.start_soon(lambda n=n: agent.run(str(n), thread_id="t"))
    history = texts(await agent.history("t"))
    assert sorted(map(int, history[::2])) == [*range(50)]
    assert history[1::2] == [f"re {text}" for text in history[::2]]


async def test_a_run_with_no_thread_stores_nothing():
    agent = Agent(parrot)
    await agent.run("a")
    assert await agent.threads.list() == await agent.history("t") == []
    with pytest.raises(ThreadNotFoundError):
        await agent.resume("t")


async def test_a_run_cannot_wait_for_its_own_thread():
    async def again():
        await agent.run("inner", thread_id="t")

    agent = scripted(call("again"), tools=[again])
    with pytest.raises(ThreadBusyError, match="its own thread id"):
        await agent.run("go", thread_id="t")


@pytest.mark.parametrize("thread_id", ["", "a\0b", "x" * 513, 7])
async def test_bad_thread_ids(thread_id):
    with pytest.raises((TypeError, ValueError), match="thread id"):
        await Agent(parrot).run("go", thread_id=thread_id)


async def cancelled_midway(idempotent):
    keys = []

    async def quick(run: Run):
        keys.append("quick")
        run.update(seen=True)
        return "quick result"

    async def slow(run: Run):
        keys.append(run.idempotency_key)
        if not scope.cancel_called:
            await anyio.wait_all_tasks_blocked()
            scope.cancel()
            await anyio.sleep_forever()
        return "slow result"

    tools = [quick, tool(slow, idempotent=idempotent), echo.replace(run_alone=True)]
    calls = [call("quick"), call("slow", "2"), call("echo", "3", text="last")]
    agent = scripted(calls, "done", tools=tools)
    with anyio.CancelScope() as scope:
        await agent.run("go", thread_id="t")
    assert [info.id for info in await agent.threads.list(status="unfinished")] == ["t"]
    assert_valid(await agent.history("t"))
    return agent, keys


async def test_resume_repeats_no_call_and_reports_the_unknown_one():
    agent, keys = await cancelled_midway(idempotent=False)
    result = await agent.resume("t")
    quick, slow, last = results(result.messages)
    assert (quick.text, slow.is_error, last.text) == ("quick result", True, "last")
    assert "outcome unknown" in slow.text
    assert (len(keys), result.state["seen"]) == (2, True)


async def test_an_idempotent_call_runs_again_with_the_same_key():
    agent, keys = await cancelled_midway(idempotent=True)
    assert results((await agent.resume("t")).messages)[1].text == "slow result"
    keys.remove("quick")
    assert keys == [keys[0]] * 2


async def test_a_new_message_closes_the_open_calls_with_what_is_known():
    agent, _ = await cancelled_midway(idempotent=False)
    before = await agent.history("t")
    result = await agent.run("never mind", thread_id="t")
    assert result.messages[:-2] == before
    assert results(before)[2].text == "This call was not run."
    assert result.state["seen"]


async def test_resume_after_a_model_error():
    agent = scripted(call("echo", text="a"), KeyError(), "done", tools=[echo])
    with pytest.raises(KeyError):
        await agent.run("go", thread_id="t")
    assert texts((await agent.resume("t")).messages) == ["go", "", "a", "done"]
    assert (await agent.resume("t")).output == "done"


async def test_each_message_and_list_item_is_stored_once():
    @before_agent
    def note(state, run):
        n = len(state["messages"])
        return {
            "list": [*state.get("list", []), f"item{n}."],
            "dict": {**state.get("dict", {}), f"key{n}.": "long " * 50},
        }

    async def fetch():
        return "payload"

    agent = scripted(*[call("fetch"), "ok"] * 5, tools=[fetch], middleware=[note])
    for _ in range(5):
        await agent.run("go", thread_id="t")
    data = await stored(agent, everything=True)
    assert [data.count(text) for text in (b"payload", b"item5.", b"key5.")] == [5, 1, 1]


@pytest.mark.parametrize("seed", range(3))
async def test_any_sequence_of_states_reads_back(seed):
    rng = random.Random(seed)
    values = [[], [1], [1, 2], [12], [[1], 2], [[1, 2]], {}, {"a": 1}, {"a": 2, "b": [1]}, {"b": 1}]
    agent = Agent(parrot)
    for _ in range(80):
        value = rng.choice([*values, "[1", None])
        await agent.run("go", thread_id="t", state={"key": value})
        assert (await agent.state("t"))["key"] == value


async def test_trimming_keeps_the_originals_until_pruned_and_loads_what_is_live():
    trim = before_model(lambda state, run: {"messages": state["messages"][-3:]})
    agent = Agent(parrot, middleware=[trim])
    inputs = [f"{n:04}" * 250 for n in range(100)]
    for text in inputs:
        result = await agent.run(text, thread_id="t")
    assert len(await stored(agent)) < 25_000
    assert len(await stored(agent, everything=True)) < 350_000
    assert texts(await agent.threads.originals("t"))[::2] == inputs
    await agent.threads.prune("t")
    assert await agent.threads.originals("t") == await agent.history("t") == result.messages
    assert inputs[97].encode() not in await stored(agent, everything=True)
    assert len((await agent.run("more", thread_id="t")).messages) == 4


async def test_fork_and_delete():
    agent = Agent(parrot)
    for n, text in enumerate("abc"):
        await agent.run(text, thread_id="t", state={"n": n})
    await agent.threads.fork("t", "early", turn=1)
    await agent.threads.fork("t", "late")
    result = await agent.run("x", thread_id="early")
    assert (texts(result.messages), result.state["n"]) == (["a", "re a", "x", "re x"], 0)
    assert await agent.history("late") == await agent.history("t")
    with pytest.raises(ThreadError, match="exists"):
        await agent.threads.fork("t", "late")
    with pytest.raises(ThreadError, match="0 to 3"):
        await agent.threads.fork("t", "other", turn=9)
    assert [await agent.threads.delete("t") for _ in range(2)] == [True, False]
    assert texts((await agent.run("new", thread_id="t")).messages) == ["new", "re new"]


@pytest.mark.parametrize(
    ("entry", "problem"), [(b'{"format":99,"add":7}', "Upgrade"), (b'{"add', "damaged")]
)
async def test_a_newer_or_damaged_thread_is_refused_and_can_be_deleted(entry, problem):
    store, lease = MemoryStore(), Lease("t")
    await store.acquire(lease)
    await store.append(lease, entry, "done", base=True, release=True)
    agent = Agent(parrot, store=store)
    with pytest.raises(StoreFormatError, match=problem):
        await agent.run("go", thread_id="t")
    assert await agent.threads.delete("t")
