import logging

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Middleware,
    RateLimitError,
    ToolMessage,
    after_model,
    before_model,
    with_middleware,
    wrap_tool_call,
)
from enfold.actors import Actors
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, Approve, BlockedError, HumanInTheLoop, Logging, When
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _listen(caplog):
    caplog.set_level(logging.INFO, "enfold")


def everything(caplog):
    return repr([vars(record) for record in caplog.records])


async def test_records_have_ids_durations_and_usage_but_no_content(family, caplog):
    await family(Logging()).run("secret question", thread_id="t")
    *inner, top = caplog.records
    assert (top.event, top.status, top.agent, top.thread_id) == ("run", "ok", "parent", "t")
    assert (top.input_tokens, top.output_tokens, top.steps) == (40, 4, 2)
    assert sorted(r.event for r in inner) == [*["model"] * 4, "run", "run", "tool", "tool"]
    assert {r.parent_run_id for r in inner if r.agent == "child"} == {top.run_id}
    assert all(0 < r.duration <= top.duration for r in inner)
    assert f"run_id='{top.run_id}'" in top.getMessage()
    assert "secret" not in everything(caplog)


async def test_a_record_factory_may_set_the_same_fields(caplog):
    def with_ids(*args, **kwargs):
        record = plain(*args, **kwargs)
        record.run_id, record.request_id = "theirs", "r1"
        return record

    plain = logging.getLogRecordFactory()
    logging.setLogRecordFactory(with_ids)
    try:
        await scripted("ok", middleware=[Logging()]).run("go")
    finally:
        logging.setLogRecordFactory(plain)
    assert [(one.event, one.request_id) for one in caplog.records] == [
        ("model", "r1"),
        ("run", "r1"),
    ]
    assert "theirs" not in everything(caplog)


def test_only_a_logger_or_its_name_will_do():
    with pytest.raises(TypeError, match="give the logger a filter"):
        Logging(logging.LoggerAdapter(logging.getLogger("enfold")))


async def test_a_child_with_its_own_logging_is_logged_once(family, caplog):
    await family(Logging(), of_child=[Logging()]).run("go")
    assert len(caplog.records) == 9


async def test_content_on_request_stays_on_one_line(caplog):
    agent = scripted(call("echo", text="a\nb"), "%s", tools=[echo])
    await agent.run("hello", middleware=[Logging(content=True)])
    first, tool, _, run = caplog.records
    assert (first.input, tool.input, tool.output) == ("hello", '{"text":"a\\nb"}', "a\nb")
    assert run.output == "%s"
    assert not any("\n" in record.getMessage() for record in caplog.records)


@pytest.mark.parametrize("order", [1, -1])
async def test_what_a_guard_removes_is_never_logged(family, caplog, order):
    @after_model(guard=True)
    def replies(state, run):
        *earlier, reply = state["messages"]
        if not reply.tool_calls:
            return {"messages": [*earlier, AssistantMessage("[removed]")]}
        return None

    @wrap_tool_call(guard=True)
    async def results(request):
        yield request
        yield ToolMessage("[removed]")

    await family(*[Logging(content=True), replies, results][::order]).run("go")
    assert "secret" not in everything(caplog)
    assert caplog.records[-1].output == "[removed]"


async def test_a_guard_around_the_whole_run_is_respected(caplog):
    class Answer(Middleware):
        guard = True

        def before_agent(self, state, run): ...

        async def wrap_agent(self, request):
            yield (yield request).replace(output="[removed]")

    await scripted("secret", middleware=[Answer(), Logging(content=True)]).run("go")
    assert len(caplog.records) == 2
    assert "secret" not in everything(caplog)


async def test_a_guards_own_question_is_not_logged(caplog):
    @before_model(guard=True)
    async def screen(state, run):
        await ScriptedModel(["secret is bad"]).ask(state["messages"])
        return {"messages": [state["messages"][0].replace(content="[removed]")]}

    await scripted("ok", middleware=[Logging(content=True), screen]).run("secret")
    assert "secret" not in everything(caplog)
    assert caplog.records[1].input == "[removed]"


async def test_an_error_is_logged_by_kind(caplog):
    with pytest.raises(RateLimitError):
        await scripted(RateLimitError("secret", status=429), middleware=[Logging()]).run("go")
    assert [(r.levelname, r.error, r.http_status) for r in caplog.records] == [
        ("WARNING", "RateLimitError", 429),
        ("ERROR", "RateLimitError", 429),
    ]
    assert "secret" not in everything(caplog)


async def test_a_cancellation_is_no_error(caplog):
    async def stall(request):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await Agent(FunctionModel(stall), middleware=[Logging()]).run("go")
    assert [(r.levelname, r.status) for r in caplog.records] == [("INFO", "cancelled")] * 2


async def test_a_run_is_sampled_whole_even_across_a_pause(caplog):
    middleware = [Logging(sample_rate=0.5), HumanInTheLoop([echo])]
    model = FunctionModel(lambda r: "ok" if r.run.step > 1 else call("echo", text="x"))
    agent = Agent(model, tools=[echo], middleware=middleware)
    seen = set()
    for thread in map(str, range(50)):
        caplog.clear()
        paused = await agent.run("go", thread_id=thread)
        await agent.resume(thread, {paused.interrupts[0].id: Approve()})
        seen.add(" ".join(record.status for record in caplog.records))
    assert seen == {"", "ok paused paused ok ok ok"}


async def test_a_plain_function_is_logged(caplog):
    @with_middleware(Logging(content=True))
    async def size(thing: object) -> int:
        return 1

    await size(object())
    assert [(r.event, r.tool, r.output) for r in caplog.records] == [("tool", "size", "1")]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("on", [True, False])
async def test_a_run_that_is_blocked_at_its_input_is_logged(caplog, order, on):
    middleware = [When(lambda run: on, Logging(content=True)), PII("email", strategy="block")]
    agent = scripted("Hello.", middleware=middleware[::order])
    await agent.run("Hi", thread_id="t")
    caplog.clear()
    with pytest.raises(BlockedError):
        await agent.run("bob@example.com", thread_id="t")
    seen = [(r.event, r.status, r.error, r.thread_id, r.steps) for r in caplog.records]
    assert seen == [("run", "error", "BlockedError", "t", 0)] * on
    assert "bob@" not in everything(caplog)


async def test_a_blocked_message_to_a_running_turn_is_logged_once_and_spares_the_turn(caplog):
    started, steered = anyio.Event(), anyio.Event()

    async def wait() -> str:
        """Wait."""
        started.set()
        await steered.wait()
        return "ok"

    middleware = [Logging(), PII("email", strategy="block")]
    agent = scripted(call("wait"), "Done.", tools=[wait], middleware=middleware)
    async with Actors(agent, on_busy="steer") as actors:
        await actors.tell("t", "Hi")
        await started.wait()
        with pytest.raises(BlockedError):
            await actors.tell("t", "bob@example.com")
        steered.set()
    runs = [r.status for r in caplog.records if getattr(r, "event", "") == "run"]
    assert runs == ["error", "ok"]
