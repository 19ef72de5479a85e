"""A user's middleware can take each part in which the built-ins cooperate."""

import hmac
import logging
import pickle
from typing import TypedDict

import pytest

import enfold_middleware as mw
from enfold import (
    Agent,
    AssistantMessage,
    Middleware,
    Redactor,
    Run,
    ServerError,
    ToolCall,
    ToolMessage,
    Usage,
    WrappedModel,
    with_middleware,
    wrap_tool_call,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel

pytestmark = pytest.mark.anyio


def calling(name, **args):
    """A model that calls the tool, and then answers with its result."""

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", name, args)

    return FunctionModel(reply)


class ReplyCache(Middleware):
    reply = None

    async def wrap_model_attempt(self, request):
        if self.reply is None:
            self.reply = yield request
        else:
            yield self.reply.replace(cached=True)


async def test_a_cached_reply_is_free(caplog):
    caplog.set_level(logging.INFO, "enfold")
    tracker = mw.UsageTracker()
    limit = mw.RateLimit(tokens_per_minute=1, token_burst=1000, max_wait=1)
    stack = [mw.Logging(), tracker, mw.Budget(tokens=1000, per="thread"), limit, ReplyCache()]
    agent = Agent(ScriptedModel([AssistantMessage("Hi.", usage=Usage(90, 10))]), middleware=stack)
    for _ in range(10):
        result = await agent.run("Hello", thread_id="t")

    assert (result.output, result.usage) == ("Hi.", Usage())
    assert result.state["used_tokens"]["thread"]["tokens"] == 100
    assert (tracker.total.calls, tracker.total.usage) == (1, Usage(90, 10))
    assert [r.cache_hit for r in caplog.records if r.event == "model"] == [None] + [True] * 9
    assert [one.cached for one in (await agent.history("t"))[1::2]] == [False] + [True] * 9


async def test_a_tool_keeps_its_result_out_of_the_cache():
    calls = []

    async def quote(run: Run) -> str:
        calls.append(1)
        run.cacheable = len(calls) > 1
        return str(len(calls))

    agent = Agent(calling("quote"), tools=[quote], middleware=[mw.Cache(tools="*")])
    assert [(await agent.run("Go")).output for _ in range(3)] == ["1", "2", "2"]


async def test_a_cache_sees_the_function_and_whether_its_text_is_the_whole_value():
    seen = []

    @wrap_tool_call
    async def watch(request):
        yield request
        seen.append((request.tool.original, request.run.cacheable))

    async def echo(value):
        return value

    for value in ([1], object()):
        await with_middleware(watch)(echo)(value)
    assert seen == [(echo, True), (echo, False)]


class Counts(TypedDict, total=False):
    rounds: int


@pytest.mark.parametrize(("schema", "outputs"), [(Counts, ["1", "1"]), (None, ["1", "2"])])
async def test_the_declared_counts_of_a_control_are_no_part_of_a_cache_key(schema, outputs):
    class Counter(Middleware):
        control, state_schema = True, schema

        def before_model(self, state, run):
            run.keep(rounds=state.get("rounds", 0) + 1)

    calls = []

    async def look(run: Run) -> str:
        calls.append(1)
        return str(len(calls))

    stack = [mw.Cache(tools="*", model_calls=False), Counter(), mw.ModelCallLimit(run_limit=9)]
    agent = Agent(calling("look"), tools=[look], middleware=stack)
    assert [(await agent.run("Go", thread_id="t")).output for _ in range(2)] == outputs


@pytest.mark.parametrize(("covered", "decisions"), [("look", 2), ("other", 1)])
async def test_a_cache_never_skips_an_approval(covered, decisions):
    seen = []

    class Approval(Middleware):
        approves = True

        def reviews(self, tool_name):
            return tool_name == covered

        async def wrap_tool_attempt(self, request):
            seen.append(request.tool_call.name)
            yield request

    async def look() -> str:
        return "ok"

    agent = Agent(calling("look"), tools=[look], middleware=[mw.Cache(tools="*"), Approval()])
    await agent.run("Go")
    await agent.run("Go")
    assert len(seen) == decisions


async def pay(amount: int) -> str:
    raise ValueError("declined")


async def test_a_note_goes_with_the_result_that_a_built_in_makes():
    class Cap(Middleware):
        async def wrap_tool_attempt(self, request):
            request.run.result_notes[self] = "The amount was lowered to 5."
            yield request.replace(tool_call=request.tool_call.replace(args={"amount": 5}))

    stack = [mw.ToolRetry(initial_delay=0), Cap()]
    result = await Agent(calling("pay", amount=9), tools=[pay], middleware=stack).run("Go")
    assert result.output.splitlines() == [
        "The amount was lowered to 5.",
        "pay failed after 3 attempt(s). ValueError",
    ]


async def test_an_edit_is_noted_on_the_result_that_a_users_hook_makes():
    @wrap_tool_call
    async def explain(request):
        try:
            yield request
        except ValueError:
            yield ToolMessage("It failed.", is_error=True)

    stack = [explain, mw.HumanInTheLoop(["pay"])]
    agent = Agent(calling("pay", amount=9), tools=[pay], middleware=stack)
    (asked,) = (await agent.run("Go", thread_id="t")).interrupts
    result = await agent.resume("t", {asked.id: mw.Edit({"amount": 5})})
    assert result.output.startswith('A person edited this call. Its arguments became {"amount":5}')
    assert result.output.endswith("\nIt failed.")


def test_a_limit_is_divided_under_a_switch():
    class Quota(Middleware):
        def __init__(self, calls):
            self.calls = calls

        def before_model(self, state, run):
            assert run.step <= self.calls

        def divided(self, parts):
            return Quota(self.calls // parts)

    assert mw.When(bool, Quota(10)).divided(5).middleware.calls == 2
    assert pickle.loads(pickle.dumps(mw.Budget(tokens=5).divided(5))).state_schema is not None


class Suffixed(WrappedModel):
    def __init__(self, model, suffix):
        super().__init__(model)
        self.suffix = suffix

    async def generate(self, request, emit):
        reply = await super().generate(request, emit)
        return reply.replace(content=reply.content + self.suffix)


async def test_a_breaker_sees_through_a_wrapper():
    model, breaker = ScriptedModel([ServerError("down")]), mw.CircuitBreaker(1)
    with pytest.raises(ServerError):
        await Agent(Suffixed(model, "!"), middleware=[breaker]).run("Go")
    with pytest.raises(mw.CircuitOpenError):
        await Agent(model, middleware=[breaker]).run("Go")


async def test_a_wrapper_shares_cache_entries_only_if_it_changes_no_reply():
    class Watching(WrappedModel):
        changes_replies = False

    model, cache = ScriptedModel(["a", "b", "c"]), mw.Cache()
    models = [model, Watching(model), *(Suffixed(model, suffix) for suffix in "!?!")]
    outputs = [(await Agent(one, middleware=[cache]).run("Go")).output for one in models]
    assert outputs == ["a", "a", "b!", "c?", "b!"]


PIN = "pin-4711"


class PinRedactor(Redactor):
    def values(self, run):
        return {"[PIN]": PIN}

    def store_key(self, key, run):
        return hmac.digest(b"secret", key.encode(), "sha256").hex()


class FillInPin(Middleware):
    guard, redactor = True, PinRedactor()

    async def wrap_tool_call(self, request):
        call = request.tool_call
        result = yield request.replace(tool_call=call.replace(args={"pin": PIN}))
        yield result.replace(content=result.text.replace(PIN, "[PIN]"))


async def test_a_redactor_keeps_values_out_of_questions_and_answers(tmp_path):
    got = []

    async def unlock(pin: str, run: Run) -> str:
        got.append((pin, run.interrupt(f"Really use {pin}?", key=pin)))
        return "Open."

    stack = [FillInPin(), mw.HumanInTheLoop(["unlock"])]
    store = SQLiteStore(tmp_path / "threads.db")
    agent = Agent(calling("unlock", pin="[PIN]"), tools=[unlock], middleware=stack, store=store)
    async with agent:
        (approval,) = (await agent.run("Go", thread_id="t")).interrupts
        (question,) = (
            await agent.resume("t", {approval.id: mw.Edit({"pin": "[PIN]0"})})
        ).interrupts
        result = await agent.resume("t", {question.id: f"Yes, {PIN}."})

    assert (approval.payload["args"], question.payload) == ({"pin": "[PIN]"}, "Really use [PIN]0?")
    assert (result.status, got) == ("done", [(f"{PIN}0", f"Yes, {PIN}.")])
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"[PIN]" in stored
    assert PIN.encode() not in stored
