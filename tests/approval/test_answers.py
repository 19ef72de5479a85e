"""Who answered and when, answers that are repeated, and questions that expire."""

import time

import anyio
import pytest

from enfold import Agent, AssistantMessage, Run, ToolCall, before_model, wrap_tool_call
from enfold.actors import Actors, MessageStuckError, TurnCancelledError
from enfold.errors import ResumeError
from enfold.stores import MemoryStore, SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, Approve, Edit, HumanInTheLoop, Reject, ToolPermission
from support.agents import streamed

pytestmark = pytest.mark.anyio
SOON = 0.15


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "threads.db")


def reply(request):
    """A prompt of numbers is one call for each. Results are echoed."""
    last = request.messages[-1]
    if last.role == "user" and last.text[0].isdigit():
        calls = [ToolCall(n, "refund", {"amount": int(n)}) for n in last.text.split()]
        return AssistantMessage(tool_calls=calls)
    return f"re: {last.text}"


class Shop:
    def __init__(self, store=None, *more, expires_in=None):
        self.paid, self.before_paying = [], anyio.lowlevel.checkpoint

        async def refund(amount: int) -> str:
            await self.before_paying()
            self.paid.append(amount)
            return f"paid {amount}"

        review = HumanInTheLoop([refund], expires_in=expires_in)
        self.agent = Agent(
            FunctionModel(reply), tools=[refund], middleware=[*more, review], store=store
        )

    async def pause(self, prompt="5", **options):
        return (await self.agent.run(prompt, thread_id="t", **options)).interrupts

    async def thread(self):
        return await self.agent.threads.get("t")


async def until_done(agent):
    with anyio.fail_after(10):
        while (thread := await agent.threads.get("t")).status != "done":
            await anyio.sleep(0.02)
    return thread


async def test_a_question_keeps_its_times_through_resumes_and_bad_answers(store):
    shop, before = Shop(store, expires_in=60), time.time()
    [asked] = await shop.pause()
    assert before <= asked.created_at <= time.time()
    assert asked.expires_at == asked.created_at + 60

    assert (await shop.agent.resume("t")).interrupts == [asked]
    [again] = (await shop.agent.resume("t", {asked.id: Edit({"amount": "x"})})).interrupts
    assert again.error
    assert (again.created_at, again.expires_at) == (asked.created_at, asked.expires_at)
    assert (await shop.thread()).answers == []
    assert len(await shop.agent.threads.timers("t")) == 1


@pytest.mark.parametrize("way", ["resume", "stream", "actors", "actors' stream"])
async def test_who_answered_outlasts_the_run_and_a_new_base(store, way):
    shop = Shop(store)
    [asked] = await shop.pause()
    async with Actors(shop.agent) as actors:
        host = actors if "actors" in way else shop.agent
        if "stream" in way:
            await streamed(host.stream_resume("t", {asked.id: Approve()}, by="ann"))
        else:
            await host.resume("t", {asked.id: Approve()}, by="ann")
    await shop.agent.run("thanks", thread_id="t")
    [answer] = (await shop.thread()).answers
    assert (answer.by, answer.value, answer.turn) == ("ann", {"type": "approve"}, 1)
    assert answer.question.payload["args"] == {"amount": 5}

    await shop.agent.threads.prune("t")
    [kept] = (await shop.thread()).answers
    assert (kept.by, kept.created_at, kept.question.id) == ("ann", answer.created_at, asked.id)
    assert (kept.value, kept.question.payload) == (None, None)


async def test_a_repeated_answer_gives_its_result_and_answers_no_later_question(store):
    shop = Shop(store)
    [first] = await shop.pause()
    done = await shop.agent.resume("t", {first.id: Approve()}, by="ann")
    assert (await shop.agent.resume("t", {first.id: Approve()}, by="bob")).output == "re: paid 5"
    [second] = await shop.pause()

    async with Actors(shop.agent) as actors:
        for host in shop.agent, actors:
            again = await host.resume("t", {first.id: {"type": "approve"}})
            assert (again.output, again.messages) == (done.output, done.messages)
            with pytest.raises(ResumeError, match="that answer stands"):
                await host.resume("t", {first.id: Reject()})
    thread = await shop.thread()
    assert (shop.paid, thread.interrupts) == ([5], [second])
    assert [answer.by for answer in thread.answers] == ["ann"]


async def test_a_repeated_answer_may_come_with_a_new_one():
    shop = Shop()
    one, two = await shop.pause("1 2")
    for _ in range(2):
        assert (await shop.agent.resume("t", {one.id: Approve()})).interrupts == [two]
    result = await shop.agent.resume("t", {one.id: Approve(), two.id: Approve()})
    assert (result.status, shop.paid) == ("done", [1, 2])


async def test_a_sealed_answer_is_known_when_it_is_repeated():
    shop = Shop(None, PII("email", strategy="reversible"))
    [asked] = await shop.pause()
    for _ in range(2):
        await shop.agent.resume("t", {asked.id: Reject("Ask ann@example.com")})
    assert "ann@example.com" not in repr((await shop.thread()).answers)


async def test_neither_a_repeated_answer_nor_a_timer_resumes_a_cancelled_run(store):
    shop, started = Shop(store, expires_in=60), anyio.Event()

    async def hang():
        started.set()
        await anyio.sleep_forever()

    async def answer():
        with pytest.raises(TurnCancelledError):
            await actors.resume("t", {asked.id: Approve()})

    shop.before_paying = hang
    [asked] = await shop.pause()
    async with Actors(shop.agent) as actors, anyio.create_task_group() as group:
        group.start_soon(answer)
        await started.wait()
        assert await actors.timers("t") == []
        await actors.cancel("t")
    with pytest.raises(ResumeError, match="cancelled"):
        await shop.agent.resume("t", {asked.id: Approve()})
    assert (await shop.thread()).status == "cancelled"


async def test_a_timer_declines_the_call_and_lets_waiting_mail_through(store):
    shop = Shop(store, expires_in=SOON)
    [asked] = await shop.pause()
    async with Actors(shop.agent) as actors:
        waiting = await actors.tell("t", "any news?")
        with anyio.fail_after(10):
            result = await actors.result(waiting.id)
        assert "Nobody approved this call in time" in result.messages[2].text
        with pytest.raises(ResumeError, match="too late"):
            await actors.resume("t", {asked.id: Approve()})
    [answer] = (await shop.thread()).answers
    assert (answer.expired, answer.by, shop.paid) == (True, None, [])


async def test_a_late_approval_is_refused_with_no_actors_open(store):
    shop = Shop(store, expires_in=0.01)
    [asked] = await shop.pause()
    await anyio.sleep(0.02)
    with pytest.raises(ResumeError, match="too late"):
        await shop.agent.resume("t", {asked.id: Approve()})
    assert "Nobody approved" in (await shop.agent.resume("t")).output
    assert (shop.paid, await shop.agent.threads.mail("t")) == ([], [])


async def test_giving_a_pause_up_drops_its_timer_and_a_fork_has_none(store):
    shop = Shop(store, expires_in=60)
    await shop.pause()
    await shop.agent.threads.prune("t")
    await shop.agent.threads.fork("t", "copy", turn=1)
    await shop.agent.resume("copy")
    assert [timer.thread_id for timer in await shop.agent.threads.timers()] == ["t"]
    await shop.agent.run("never mind", thread_id="t", discard_pause=True)
    assert await shop.agent.threads.timers() == []


async def test_each_question_expires_at_its_own_time():
    async def ask(seconds: float, run: Run) -> str:
        return run.interrupt(seconds, expires_in=seconds, default="expired")

    calls = [ToolCall("a", "ask", {"seconds": 0.02}), ToolCall("b", "ask", {"seconds": 60})]
    agent = Agent(ScriptedModel([AssistantMessage(tool_calls=calls), "ok"]), tools=[ask])
    _, later = (await agent.run("go", thread_id="t")).interrupts
    await anyio.sleep(0.03)
    async with Actors(agent) as actors:
        await actors.drain()
        [timer] = await actors.timers("t")
        assert timer.due == pytest.approx(later.expires_at, abs=0.002)
        result = await actors.resume("t", {later.id: "yes"})
    assert [message.text for message in result.messages[2:4]] == ["expired", "yes"]


async def test_a_hook_of_a_grandchild_expires_by_the_timer_of_the_top_thread(store):
    @before_model
    def confirm(state, run):
        return {"append": [run.interrupt("Go on?", expires_in=SOON, default="no word")]}

    def delegate(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", "agent", {"task": "go"})

    agent = Agent(FunctionModel(reply), middleware=[confirm])
    for own in None, store:
        agent = Agent(FunctionModel(delegate), tools=[agent.as_tool()], store=own)
    async with Actors(agent) as actors:
        [asked] = (await actors.ask("t", "go")).interrupts
        assert asked.expires_at == asked.created_at + SOON
        assert (await until_done(agent)).messages[-1].text == "re: no word"


@pytest.mark.parametrize("way", ["plain", "actors", "factory"])
async def test_the_expiry_turn_has_the_context_and_controls_of_the_run_that_paused(store, way):
    seen = []
    permission = ToolPermission(allow=lambda run: seen.append(run.context) or ["*"])
    shop = Shop(store, *([permission] if way == "factory" else []), expires_in=SOON)
    if way == "factory":
        await shop.pause(context="ann")
    factory = (lambda mail: "ann") if way == "factory" else None
    async with Actors(shop.agent, context_factory=factory) as actors:
        if way == "plain":
            await shop.pause(context="ann", middleware=[permission])
        elif way == "actors":
            await actors.ask("t", "5", context="ann", middleware=[permission])
        seen.clear()
        await until_done(shop.agent)
    assert set(seen) == {"ann"}


async def test_an_expiry_turn_that_lacks_its_context_waits_and_is_reported(store):
    shop, failures = Shop(store, expires_in=0.01), []
    await shop.pause(context="ann")
    await anyio.sleep(0.02)
    async with Actors(shop.agent, on_error=failures.append) as actors:
        await actors.drain()
        [failure] = failures
        assert isinstance(failure.error, MessageStuckError)
        assert (await shop.thread()).status == "paused"
        await actors.retry(failure.id, context="ann")
        assert (await until_done(shop.agent)).answers[0].expired


async def test_an_expiry_that_no_hook_reads_is_reported_once():
    @wrap_tool_call
    async def confirm(request):
        request.run.interrupt("Sure?", expires_in=0.01)
        yield request

    async def refund(amount: int) -> None:
        raise AssertionError("Nobody has agreed.")

    new, failures = Agent(FunctionModel(reply), tools=[refund]), []
    await new.with_middleware(confirm).run("5", thread_id="t")
    await anyio.sleep(0.02)
    async with Actors(new, on_error=failures.append) as actors:
        with anyio.fail_after(10):
            await actors.drain()
    assert [type(failure.error) for failure in failures] == [ResumeError]
    assert (await new.threads.get("t")).status == "paused"


async def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="expires_in"):
        HumanInTheLoop("*", expires_in=0)
    with pytest.raises(ValueError, match="names who answers"):
        await Shop().agent.resume("t", by=7)
