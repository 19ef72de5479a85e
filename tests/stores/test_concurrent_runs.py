"""Runs that want the same thread at the same moment."""

import contextlib

import anyio
import pytest

from enfold.errors import ThreadBusyError
from enfold.stores import open_store
from support.durable import approve, child, effects, make_agent, report, talk
from support.stores import take

pytestmark = pytest.mark.anyio


def assert_each_has_its_reply(messages, prompts):
    asked = [message.text for message in messages[::2]]
    assert sorted(asked) == sorted(prompts)
    assert [message.text for message in messages[1::2]] == [f"re: {text}" for text in asked]


def start_together(*processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    return [report(process) for process in processes]


@pytest.mark.parametrize(
    ("any_store", "opened"),
    [
        ("memory", False),
        ("sqlite", False),
        ("sqlite", True),
        ("postgres", True),
        pytest.param("postgres", False, marks=pytest.mark.slow),  # a connection for each run
    ],
    indirect=["any_store"],
)
async def test_fifty_turns_from_one_process(any_store, opened):
    agent, prompts, lengths = make_agent(any_store), [str(n) for n in range(50)], []

    async def send(prompt):
        lengths.append(len((await agent.run(prompt, thread_id="t")).messages))

    async with agent if opened else contextlib.nullcontext(), anyio.create_task_group() as group:
        for prompt in prompts:
            group.start_soon(send, prompt)
    assert sorted(lengths) == list(range(2, 101, 2))  # each turn saw all those before it
    assert_each_has_its_reply(await agent.history("t"), prompts)


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_fifty_turns_from_two_processes(location):
    with (
        child(talk, location, "a", 25, "asyncio") as one,
        child(talk, location, "b", 25, "trio") as other,
    ):
        assert [len(replies) for replies in start_together(one, other)] == [25, 25]
    prompts = [f"{name} {number}" for name in "ab" for number in range(25)]
    assert_each_has_its_reply(await make_agent(open_store(location)).history("t"), prompts)


async def test_two_stores_that_take_turns_see_each_others_messages(location):
    async with make_agent(open_store(location)) as one, make_agent(open_store(location)) as other:
        for number, agent in enumerate([one, other] * 3):
            result = await agent.run(str(number), thread_id="t")
            assert_each_has_its_reply(result.messages, [str(n) for n in range(number + 1)])
        await one.threads.delete("t")
        for _ in range(7):
            await one.run("anew", thread_id="t")
        assert_each_has_its_reply((await other.run("anew", thread_id="t")).messages, ["anew"] * 8)


async def test_two_approvals_in_one_process_run_the_tool_once(any_store, tmp_path):
    agent, outcomes = make_agent(any_store, tmp_path / "effects"), []
    [question] = (await agent.run("refund", thread_id="t")).interrupts

    async def answer():
        outcomes.append((await agent.resume("t", {question.id: True})).status)

    async with anyio.create_task_group() as group:
        group.start_soon(answer)
        group.start_soon(answer)
    assert sorted(outcomes) == ["done", "done"]
    assert len(effects(tmp_path / "effects", "t")) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_two_approvals_from_two_processes_run_the_tool_once(location, tmp_path):
    agent, log = make_agent(open_store(location)), tmp_path / "effects"
    [question] = (await agent.run("refund", thread_id="t")).interrupts
    with (
        child(approve, location, log, question.id, "asyncio") as one,
        child(approve, location, log, question.id, "trio") as other,
    ):
        assert sorted(start_together(one, other)) == ["done", "done"]
    assert len(effects(log, "t")) == 1
    assert (await agent.history("t"))[2].text == "did refund 0"


async def test_a_thread_that_stays_held_is_reported_busy(location):
    store = open_store(location)
    store.lease_wait = 0.02
    async with open_store(location) as other:
        await take(other)
        with pytest.raises(ThreadBusyError, match="'t'"):
            await make_agent(store).run("hello", thread_id="t")
