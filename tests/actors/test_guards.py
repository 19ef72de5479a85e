"""What guards remove is not in stored mail, outcomes or events."""

import anyio
import pytest

from enfold import (
    Agent,
    File,
    Middleware,
    Run,
    TextDelta,
    ToolCall,
    UserMessage,
    before_model,
    transform_input,
)
from enfold.actors import Actors
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, BlockedError, Moderation
from support.actors import Desk, said, until

pytestmark = pytest.mark.anyio

SECRET = "ada@example.com"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir()).decode("latin-1")


def cleaned(messages):
    return [one.replace(content=one.text.replace(SECRET, "x")) for one in messages]


@transform_input
def unflagged(messages, run):
    return cleaned(messages)


@before_model(guard=True)
def before_the_model(state, run):
    return {"messages": cleaned(state["messages"])}


class ByTheState(Middleware):
    guard = True

    def transform_input(self, messages, run):
        return [one.replace(content=one.text.replace(run.state["hide"], "x")) for one in messages]


@pytest.mark.parametrize("guard", [PII("email"), unflagged, before_the_model, ByTheState()])
async def test_mail_is_screened_before_it_is_stored(tmp_path, guard):
    desk = Desk(store=SQLiteStore(tmp_path / "db"))
    await desk.agent.run("hi", thread_id="t", state={"hide": "ada@"})
    async with Actors(desk.agent.with_middleware(guard)) as actors:
        await actors.tell("t", f"I am {SECRET}", delay=100, key="k")
        await actors.ask("t", f"I am {SECRET}")
        assert "I am " in on_disk(tmp_path)
        assert SECRET not in on_disk(tmp_path)


async def test_a_block_is_the_senders_error_and_stores_nothing():
    async with Actors(Desk(middleware=[PII("email", strategy="block")]).agent) as actors:
        with pytest.raises(BlockedError):
            await actors.tell("t", SECRET)
        assert await actors.agent.threads.mail() == []


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_hook_that_uses_only_the_messages_runs_once(tmp_path, elsewhere):
    judged = []

    @transform_input
    def prefix(messages, run):
        return [one.replace(content=f"> {one.text}") for one in messages]

    async def classify(text):
        judged.append(text)
        return "rude" in text

    middleware = [prefix, Moderation(classify, check_output=False)]
    desk = Desk(store=SQLiteStore(tmp_path / "db"), middleware=middleware)
    async with Actors(desk.agent) as actors:  # A timer leaves nothing of its sender's behind.
        kind = await actors.tell("t", "kind", delay=0.05 * elsewhere)
        assert (await actors.result(kind.id)).output == "re: > kind"
        assert judged == ["> kind"]
        rude = await actors.tell("t", "rude", delay=0.05 * elsewhere)
        assert (await actors.result(rude.id)).stop_reason == "moderation"
    assert (len(desk.served), "rude" in on_disk(tmp_path)) == (1, False)


async def test_reversible_values_reach_tools_and_readers_elsewhere_but_not_the_store(tmp_path):
    got, go = [], anyio.Event()

    async def send(to: str, run: Run):
        got.append(to)
        await run.emit(f"sending to {to}")
        await go.wait()
        return run.interrupt(f"Send to {to}?")

    def model(request):
        assert SECRET not in repr(request.messages)
        placeholder = request.messages[0].content[0].split()[-1]
        if len(request.messages) == 1:
            return ToolCall("1", "send", {"to": placeholder})
        return f"Sent to {placeholder}"

    def replica():
        guard = PII("email", strategy="reversible", key="k" * 32)
        store = SQLiteStore(tmp_path / "db")
        return Actors(Agent(FunctionModel(model), tools=[send], middleware=[guard], store=store))

    note = File.from_bytes(f"Also {SECRET}".encode(), "text/plain", name="note.txt")
    async with replica() as sender:
        receipt = await sender.tell("t", UserMessage([f"Write to {SECRET}", note]), delay=0.3)
    async with replica() as runner:
        await until(lambda: got)
        async with replica() as reader:
            async with reader.attach("t") as events:
                async for _ in events:
                    go.set()
            [question] = events.result.interrupts
            assert question.payload == f"Send to {SECRET}?"
            assert (await reader.result(receipt.id)).interrupts == [question]
            async with runner.stream_resume("t", {question.id: SECRET}) as events:
                assert TextDelta in [type(event) async for event in events]
            async with reader.attach("t", turn=events.turn) as later:
                shown = "".join([e.text async for e in later if isinstance(e, TextDelta)])
            assert shown == later.result.output == f"Sent to {SECRET}"
            assert SECRET not in on_disk(tmp_path)
    assert got == [SECRET, SECRET]


async def test_under_guards_the_text_of_a_foreign_error_is_not_stored(tmp_path):
    def model(request):
        raise OSError(SECRET)

    agent = Agent(
        FunctionModel(model), middleware=[PII("email")], store=SQLiteStore(tmp_path / "d")
    )
    async with Actors(agent, on_error=lambda failure: None) as actors:
        receipt = await actors.tell("t", "hi")
        await actors.drain()
        with pytest.raises(OSError, match="not stored"):
            await actors.result(receipt.id)
        assert SECRET not in on_disk(tmp_path)


async def test_a_deleted_thread_leaves_no_copy_of_its_mail_in_the_file(tmp_path):
    desk = Desk(store=SQLiteStore(tmp_path / "db"))
    async with Actors(desk.agent) as actors:
        for n in range(60):
            for thread_id, word in ("gone", "classified"), ("kept", "ordinary"):
                await actors.tell(thread_id, f"{word} " * (1 + n * 7 % 50), delay=100 * (n % 2))
        await actors.drain()
        await desk.agent.threads.delete("gone")
        assert ("classified" in on_disk(tmp_path), "ordinary" in on_disk(tmp_path)) == (False, True)
        assert len(await said(desk.agent, "kept")) == len(await actors.timers()) == 30
