"""A large image or file is stored once in a thread."""

import base64
import random
from pathlib import Path

import pytest

from enfold import Agent, File, Image, Run, ToolCall, UserMessage, before_model
from enfold.errors import StoreFormatError
from enfold.stores import MemoryStore, SQLiteStore, Store
from enfold.testing import FunctionModel, ScriptedModel
from enfold.threads import Threads
from support.stores import take

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(9000)
SAMPLE = base64.b64encode(DATA)[:60]
PDF = File.from_bytes(DATA, "application/pdf", name="a.pdf")
ECHO = FunctionModel(lambda request: "Yes.")


@before_model
def first_and_last(state, run):
    if len(state["messages"]) > 2:
        return {"messages": [state["messages"][0], state["messages"][-1]]}
    return None


async def copies(store, thread_id="t"):
    async with store:
        _, entries = await store.read(thread_id, everything=True)
    return sum(entry.count(SAMPLE) for entry in entries)


async def chat(store, part=PDF):
    """A thread whose first message outlives several snapshots."""
    async with Agent(ECHO, middleware=[first_and_last], store=store) as agent:
        await agent.run([UserMessage(["Read.", part])], thread_id="t")
        for _ in range(6):
            await agent.run("Words. " * 3000, thread_id="t")
        _, entries = await store.read("t", everything=True)
    assert sum(b'"format":2' in entry for entry in entries) > 2
    return Threads(store)


async def first_part(store, thread_id="t"):
    return (await Threads(store).get(thread_id)).messages[0].content[1]


@pytest.mark.parametrize("part", [PDF, Image.from_bytes(DATA, "image/png")], ids=["file", "image"])
async def test_snapshots_do_not_repeat_a_part(any_store, part):
    await chat(any_store, part)
    assert (await copies(any_store), await first_part(any_store)) == (1, part)


async def test_loading_reads_only_the_entries_that_it_needs(tmp_path):
    class Frugal(SQLiteStore):
        async def read(self, thread_id, *, everything=False):
            assert not everything
            return await super().read(thread_id)

    await chat(SQLiteStore(tmp_path / "t.db"))
    agent = Agent(ECHO, store=Frugal(tmp_path / "t.db"))
    assert (await agent.run(["Again.", PDF], thread_id="t")).messages[0].content[1] == PDF
    assert await copies(SQLiteStore(tmp_path / "t.db")) == 1


async def test_records_state_and_paused_subagents_share_one_copy(any_store):
    async def fetch(run: Run):
        """Get the file."""
        run.update(append=[UserMessage([PDF])])
        return PDF

    async def ask(run: Run):
        """Ask twice."""
        return [run.interrupt("One?"), run.interrupt("Two?")]

    script = [ToolCall("1", "fetch", {}), ToolCall("2", "ask", {}), "Read."]
    child = Agent(ScriptedModel(script), tools=[fetch, ask], name="child")
    script = [ToolCall("1", "fetch", {}), ToolCall("2", "child", {"task": "Go."}), "Done."]
    agent = Agent(ScriptedModel(script), tools=[fetch, child.as_tool()], store=any_store)
    result = await agent.run(["Read.", PDF], thread_id="t")
    for _ in range(2):
        result = await agent.resume("t", {result.interrupts[0].id: True})
    assert (result.output, await copies(any_store)) == ("Done.", 1)
    assert child.model.requests[-1].messages[2].content == (PDF,)


async def test_a_fork_and_a_pruned_thread_have_their_own_copy(any_store):
    threads = await chat(any_store)
    await threads.fork("t", "fork")
    await threads.prune("t")
    assert (await copies(any_store), await first_part(any_store)) == (1, PDF)
    await threads.delete("t")
    assert (await copies(any_store, "fork"), await first_part(any_store, "fork")) == (1, PDF)


@pytest.mark.parametrize("erase", ["prune", "delete"])
async def test_erasing_reaches_a_part(tmp_path, erase):
    def on_disk():
        return any(SAMPLE in path.read_bytes() for path in Path(tmp_path).iterdir())

    store = SQLiteStore(tmp_path / "t.db")
    threads = await chat(store)
    forget = before_model(lambda state, run: {"messages": state["messages"][-1:]})
    await Agent(ECHO, middleware=[forget], store=store).run("Forget it.", thread_id="t")
    assert on_disk()
    await getattr(threads, erase)("t")
    assert not on_disk()


class Forgetful(Store):
    """Has only the required methods, and drops what a base stands for."""

    def __init__(self):
        self.inner = MemoryStore()

    async def append(self, lease, entry, status, *, base, release):
        await self.inner.append(lease, entry, status, base=base, release=False)
        await self.inner.prune(lease)
        if release:
            await self.release(lease)

    acquire = property(lambda self: self.inner.acquire)
    release = property(lambda self: self.inner.release)
    read = property(lambda self: self.inner.read)
    threads = property(lambda self: self.inner.threads)
    prune = property(lambda self: self.inner.prune)
    delete = property(lambda self: self.inner.delete)


async def test_a_store_that_keeps_no_history_gets_whole_bases():
    store = Forgetful()
    agent = Agent(ECHO, middleware=[first_and_last], store=store)
    await agent.run(["Read.", PDF], thread_id="t")
    for _ in range(4):
        await agent.run("Words. " * 3000, thread_id="t")
    assert (await first_part(store), await copies(store)) == (PDF, 1)


async def test_a_subclass_that_encodes_its_entries_covers_parts():
    class Reversing(MemoryStore):
        async def append(self, lease, entry, status, **options):
            await super().append(lease, entry[::-1], status, **options)

        async def acquire(self, lease):
            return [entry[::-1] for entry in await super().acquire(lease)]

        async def read(self, thread_id, **options):
            info, entries = await super().read(thread_id, **options)
            return info, [entry[::-1] for entry in entries]

    store = Reversing()
    await chat(store)
    assert (await first_part(store), await copies(store)) == (PDF, 1)


async def test_a_reader_that_a_prune_overtakes_reads_again():
    class Overtaken(MemoryStore):
        async def read_entries(self, thread_id, numbers):
            await Threads(self).prune(thread_id)
            return await super().read_entries(thread_id, numbers)

    store = Overtaken()
    await chat(store)
    assert await first_part(store) == PDF


async def test_a_lost_part_is_reported():
    store = MemoryStore()
    threads = await chat(store)
    await store.prune(await take(store))
    with pytest.raises(StoreFormatError, match="file or image of entry 1 is missing"):
        await threads.get("t")


@pytest.mark.parametrize("tail", ["", '"', "\\", '\\"x', "\n", "é"])
async def test_text_that_looks_like_a_part_comes_back_whole(tail):
    text = "x" * 5000 + tail
    parts = [f'{{"type":"file","data":"{text}"}}', Image(text), Image(tail + text)]
    state = {"like": {"type": "file", "data": text}, "gaps": [1]}
    agent = Agent(ECHO)
    await agent.run([UserMessage(parts)], thread_id="t", state=state)
    thread = await agent.threads.get("t")
    assert (thread.messages[0], thread.state) == (UserMessage(parts), state)
