"""Hand-offs through actors and the routes."""

import anyio
import pytest

import enfold_middleware as mw
from enfold import Run, TextDelta, transform_input
from enfold.actors import Actors
from enfold.stores import SQLiteStore
from support.handoffs import desk, member
from support.routes import served

pytestmark = pytest.mark.anyio


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_actors_keep_the_specialist_across_a_pause_and_a_restart(tmp_path):
    def actors():
        return Actors(desk(SQLiteStore(tmp_path / "t.db"), mw.HumanInTheLoop(["pay"])))

    async with actors() as first:
        paused = await first.ask("t", ">billing !pay")
        waiting = await first.tell("t", "and then?")
    answers = {paused.interrupts[0].id: mw.Approve()}
    async with actors() as second:
        async with second.stream_resume("t", answers) as events:
            text = "".join([one.text async for one in events if isinstance(one, TextDelta)])
        assert text == "billing: paid by billing"
        assert (await second.result(waiting.id)).output == "billing: and then?"


async def test_a_specialists_question_expires_in_another_process(tmp_path):
    def agent():
        return desk(SQLiteStore(tmp_path / "t.db"), mw.HumanInTheLoop(["pay"], expires_in=0.05))

    await agent().run(">billing !pay", thread_id="t")
    async with Actors(agent()) as actors:
        with anyio.fail_after(20):
            while (thread := await actors.agent.threads.get("t")).status != "done":
                await anyio.sleep(0.02)
    assert thread.messages[-2].is_error and thread.messages[-1].text.startswith("billing:")


@pytest.mark.parametrize("next_step", ["", ">tech"])
async def test_mail_for_a_specialist_passes_its_guards_before_it_is_stored(tmp_path, next_step):
    def actors():
        pii = mw.PII("email", strategy="reversible", key="k" * 32)
        return Actors(desk(SQLiteStore(tmp_path / "t.db"), pii, mw.HumanInTheLoop(["pay"])))

    async with actors() as first:
        paused = await first.ask("t", f">billing !pay {next_step}")
        waiting = await first.tell("t", "ada@example.com")
        assert b"ada@example.com" not in stored(tmp_path)
    async with actors() as second:
        await second.resume("t", {paused.interrupts[0].id: mw.Approve()})
        result = await second.result(waiting.id)
    assert result.output == f"{next_step[1:] or 'billing'}: ada@example.com"
    if not next_step:
        assert b"ada@example.com" not in stored(tmp_path)


async def test_mail_that_waited_passes_the_guards_of_whoever_has_the_thread_by_then():
    billing = member("billing", mw.PII("email", detector="x"), mw.HumanInTheLoop(["pay"]))
    agent = member("triage", mw.Handoffs([billing, member("tech", mw.PII("email"))]))
    async with Actors(agent) as actors:
        paused = await actors.ask("t", ">billing !pay >tech")
        waiting = await actors.tell("t", "ada@mail.com")
        await actors.resume("t", {paused.interrupts[0].id: mw.Approve()})
        assert (await actors.result(waiting.id)).output == "tech: [REDACTED_EMAIL]"


async def test_a_specialists_input_hook_runs_once_on_stored_mail(tmp_path):
    @transform_input
    def sign(messages, run: Run):
        return [one.replace(content=f"{one.text} {run.state['specialist']}") for one in messages]

    def actors():
        return Actors(desk(SQLiteStore(tmp_path / "t.db"), sign, mw.HumanInTheLoop(["pay"])))

    async with actors() as first:
        paused = await first.ask("t", ">billing !pay")
        waiting = await first.tell("t", "for")
    async with actors() as second:
        await second.resume("t", {paused.interrupts[0].id: mw.Approve()})
        assert (await second.result(waiting.id)).output == "billing: for billing"


async def test_the_routes_keep_each_callers_specialist_across_a_restart(tmp_path):
    def agent():
        return desk(SQLiteStore(tmp_path / "t.db"), mw.HumanInTheLoop(["pay"]))

    async with served(agent()) as post:
        paused = await post("ada", "t/messages", input=">billing !pay")
    answers = {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}
    async with served(agent()) as post:
        done = await post("ada", "t/resume", answers=answers)
        assert done["content"] == "billing: paid by billing"
        assert (await post("ada", "t/messages", input="hi"))["content"] == "billing: hi"
        assert (await post("lin", "t/messages", input="hi"))["content"] == "triage: hi"
