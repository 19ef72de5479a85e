"""Where PII stands in a run, and where a value may and may not turn up."""

import json
import re
import traceback

import anyio
import msgspec
import pydantic
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Image,
    Middleware,
    RejectedError,
    Reply,
    Run,
    TextDelta,
    ToolCall,
    ToolMessage,
    UserMessage,
    tool,
    wrap_model_attempt,
    wrap_model_call,
    wrap_tool_attempt,
    wrap_tool_call,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, BlockedError, ContentFilter
from support.agents import call, echo, results, scripted, streamed, texts

pytestmark = pytest.mark.anyio

EMAIL, GONE = "bob@example.com", "[REDACTED_EMAIL]"
EVERYWHERE = {"apply_to_output": True, "apply_to_tool_results": True}
placeholders = re.compile(r"\[[A-Z]+_[0-9a-f]{6}\]").findall


@tool
async def lookup() -> str:
    return f"It is {EMAIL}."


class Witness(Middleware):
    """Notes all that a middleware can see."""

    def __init__(self):
        self.seen = []

    async def _note(self, request):
        self.seen += [repr(request), repr(request.state)]
        self.seen += [repr((yield request)), repr(request.run.locals)]

    wrap_agent = wrap_model_call = wrap_model_attempt = wrap_tool_call = wrap_tool_attempt = _note


@wrap_tool_call
async def errors_to_results(request):
    try:
        yield request
    except Exception as error:
        yield ToolMessage("".join(traceback.format_exception(error)), is_error=True)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def shown(events):
    return "".join(event.text for event in events if isinstance(event, TextDelta))


async def test_a_value_reaches_no_stream_store_or_outer_middleware(tmp_path):
    first = AssistantMessage(
        EMAIL, [call("lookup"), call("echo", "2", text=EMAIL)], reasoning=EMAIL
    )
    witness = Witness()
    agent = scripted(
        first,
        f"Write to {EMAIL} today",
        tools=[lookup, echo],
        middleware=[witness, PII("email", **EVERYWHERE)],
        store=SQLiteStore(tmp_path / "db"),
    )
    events, result = await streamed(agent.stream(f"I am {EMAIL}", thread_id="t"))
    assert result.output == f"Write to {GONE} today"
    assert GONE.encode() in stored(tmp_path)
    assert EMAIL not in repr([events, result, witness.seen, stored(tmp_path)])


async def test_input_and_tool_results_are_guarded_by_default():
    agent = scripted(call("lookup"), EMAIL, tools=[lookup], middleware=[PII("email")])
    result = await agent.run([{"role": "system", "content": EMAIL}, UserMessage(EMAIL)])
    assert texts(result.messages) == [EMAIL, GONE, "", f"It is {GONE}.", EMAIL]


async def test_content_and_arguments_keep_their_structure():
    image = Image("https://example.com/a.png")
    args = {"to": [EMAIL, {"cc": EMAIL, "n": 3}], EMAIL: None, "al@example.com": 1.5, "ok": True}
    clean, broken = call("x", "2", text="hi", n=[1]), ToolCall("3", "x", {}, '{"' + EMAIL)
    guards = [PII("email", **EVERYWHERE), PII("credit_card", **EVERYWHERE)]
    reply = [ToolCall("1", "x", args | {"card": 4111111111111111}), clean, broken]
    result = await scripted(reply, "ok", middleware=guards).run([UserMessage([EMAIL, image])])
    assert result.messages[0].content == (GONE, image)
    calls = result.messages[1].tool_calls
    assert calls[0].args == {
        "to": [GONE, {"cc": GONE, "n": 3}],
        GONE: None,
        f"{GONE} (3)": 1.5,
        "ok": True,
        "card": "[REDACTED_CREDIT_CARD]",
    }
    assert calls[1] is clean
    assert calls[2].broken_args == '{"' + GONE


async def test_what_an_inner_middleware_makes_up_is_guarded():
    @wrap_model_call
    async def cached(request):
        yield AssistantMessage(EMAIL, [call("lookup")] if request.run.step == 1 else [])

    @wrap_tool_call
    async def canned(request):
        yield ToolMessage(EMAIL)

    agent = scripted(tools=[lookup], middleware=[PII("email", **EVERYWHERE), cached, canned])
    events, result = await streamed(agent.stream("hi"))
    assert texts(result.messages) == ["hi", GONE, GONE, GONE]
    assert EMAIL not in repr(events)


async def test_a_rewritten_reply_that_was_cut_off_is_incomplete_still():
    reply = AssistantMessage(f"{EMAIL} and", finish_reason="length")
    result = await scripted(reply, middleware=[PII("email", **EVERYWHERE)]).run("hi")
    assert (result.output, result.stop_reason) == (f"{GONE} and", "length")


async def test_a_direct_result_is_output():
    tools = [lookup.replace(return_direct=True)]
    guard = PII("email", apply_to_output=True, apply_to_tool_results=False)
    agent = scripted(call("lookup"), tools=tools, middleware=[guard])
    assert (await agent.run("hi")).output == f"It is {GONE}."


@pytest.mark.parametrize("strategy", ["redact", "block"])
@pytest.mark.parametrize("make", [ValueError, KeyError, lambda text: OSError(2, "No file", text)])
async def test_a_tools_exception_is_guarded(make, strategy):
    @tool
    async def fail() -> str:
        try:
            raise LookupError(EMAIL)
        except LookupError as error:
            raise make(EMAIL) from error

    guard = PII("email", strategy=strategy, apply_to_tool_results=True)
    agent = scripted(call("fail"), "ok", tools=[fail], middleware=[errors_to_results, guard])
    [result] = results((await agent.run("hi")).messages)
    assert EMAIL not in result.text
    assert (GONE if strategy == "redact" else "blocked the tool result") in result.text


@pytest.mark.parametrize(
    ("source", "said", "script"),
    [("input", EMAIL, []), ("output", "hi", [f"So {EMAIL} it is"]),
     ("tool result", "hi", [call("lookup")])],
)  # fmt: skip
async def test_what_is_blocked_is_not_stored_and_the_thread_goes_on(source, said, script, tmp_path):
    guard = PII("email", strategy="block", **EVERYWHERE)
    store = SQLiteStore(tmp_path / "db")
    agent = scripted(*script, "fine", tools=[lookup], middleware=[guard], store=store)
    events = []
    with pytest.raises(BlockedError) as caught:
        async with agent.stream(said, thread_id="t") as stream:
            async for event in stream:
                events.append(event)
    error = caught.value
    assert (error.guard, error.source, error.categories) == ("PII[email]", source, ("email",))
    assert isinstance(error, RejectedError)
    assert (error.status, error.reason) == (422, f"The {source} was blocked (email).")
    assert (await agent.run("clean", thread_id="t")).output == "fine"
    assert "bob@" not in repr([events, stored(tmp_path), traceback.format_exception(error)])


async def test_a_reply_that_a_client_sends_back_is_redacted_and_blocks_nothing():
    resent = [UserMessage("Who?"), AssistantMessage("help@example.com"), UserMessage("Thanks")]
    agent = scripted("ok", middleware=[PII("email", strategy="block")])
    assert texts((await agent.run(resent)).messages) == ["Who?", "[REDACTED_EMAIL]", "Thanks", "ok"]
    with pytest.raises(BlockedError):
        await agent.run([UserMessage("bob@example.com"), *resent[1:]])


async def test_output_streams_while_the_model_is_still_writing():
    heard = anyio.Event()

    async def model(request):
        yield "The first words go out at once, and bob@exa"
        await heard.wait()
        yield "mple.com does not."

    kinds = ("email", "credit_card", "phone_number", "ip", "mac_address", "url", "api_key")
    kinds += ("ssn", "iban", "cn_resident_id")
    guards = [PII(kind, apply_to_output=True) for kind in kinds]
    text = ""
    async with Agent(FunctionModel(model), middleware=guards).stream("hi") as events:
        async for event in events:
            text += event.text if isinstance(event, TextDelta) else ""
            if text.startswith("The first words go out at"):
                heard.set()
    assert text == f"The first words go out at once, and {GONE} does not."


async def test_each_text_is_scanned_once_however_long_the_thread():
    scanned = []
    guard = PII("x", detector=lambda text: scanned.append(text) or [], **EVERYWHERE)
    agent = scripted("a", call("lookup"), "b", "c", tools=[lookup], middleware=[guard])
    for said in "123":
        await agent.run(said, thread_id="t")
    assert scanned == ["1", "a", "2", f"It is {EMAIL}.", "b", "3", "c"]


def mailer(sent, *guards, **settings):
    """An agent that mails the first placeholder of the user's message, and says so."""

    @tool
    async def send(to: list[str]) -> str:
        sent.extend(to)
        return f"Sent to {to[0]}"

    def model(request):
        assert "@" not in repr(request.messages)
        last = request.messages[-1]
        return call("send", to=placeholders(last.text)[:1]) if last.role == "user" else last.text

    return Agent(FunctionModel(model), tools=[send], middleware=guards, **settings)


async def test_reversible_gives_tools_and_the_user_the_value_and_the_model_a_placeholder():
    sent = []
    agent = mailer(sent, PII("email", strategy="reversible"))
    events, result = await streamed(agent.stream(f"Mail {EMAIL}", thread_id="t"))
    assert sent == [EMAIL]
    assert result.output == shown(events) == f"Sent to {EMAIL}"
    assert [event for event in events if isinstance(event, Reply)][-1].message.text == result.output
    assert result.messages[-1].text == f"Sent to {placeholders(result.messages[0].text)[0]}"
    assert EMAIL not in repr(result.state)


async def test_placeholders_outlive_the_process_and_stay_in_their_thread(tmp_path):
    def restarted():
        guard = PII("email", strategy="reversible", key="secret")
        return mailer(sent, guard, store=SQLiteStore(tmp_path / "db"))

    sent = []
    first = await restarted().run(EMAIL, thread_id="t")
    second = await restarted().run(EMAIL, thread_id="t")
    assert second.messages[4] == first.messages[0]
    await restarted().run(first.messages[0].text, thread_id="other")
    assert sent == [EMAIL, EMAIL, first.messages[0].text]


async def test_resuming_a_finished_thread_gives_the_value_again():
    parrot = FunctionModel(lambda request: request.messages[-1].text)
    agent = Agent(parrot, middleware=[PII("email", strategy="reversible")])
    await agent.run("bob@example.com", thread_id="t")
    assert (await agent.resume("t")).output == "bob@example.com"


async def test_a_vault_keeps_values_out_of_the_store(tmp_path):
    sent, vault = [], {}
    guard = PII("email", strategy="reversible", vault=lambda run: run.context)
    agent = mailer(sent, guard, store=SQLiteStore(tmp_path / "db"))
    result = await agent.run(EMAIL, thread_id="t", context=vault)
    assert (sent, [*vault.values()], result.output) == ([EMAIL], [EMAIL], f"Sent to {EMAIL}")
    assert EMAIL.encode() not in stored(tmp_path)


@pytest.mark.parametrize("kinds", [("email", "url"), ("url", "email")])
async def test_a_value_within_a_value_is_restored(kinds):
    sent, url = [], f"https://example.com/?u={EMAIL}&x=1"
    result = await mailer(sent, *(PII(kind, strategy="reversible") for kind in kinds)).run(url)
    assert (sent, result.output) == ([url], f"Sent to {url}")


async def test_parallel_results_keep_their_own_values_across_a_pause():
    @tool
    async def find(name: str, run: Run) -> str:
        if name == "c":
            run.interrupt()
        return f"{name}@example.com"

    def model(request):
        found = texts(results(request.messages))
        return " ".join(found) or [call("find", name, name=name) for name in "abc"]

    def call(tool, id, **args):
        return ToolCall(id, tool, args)

    guard = PII("email", strategy="reversible")
    agent = Agent(FunctionModel(model), tools=[find], middleware=[guard])
    paused = await agent.run("go", thread_id="t")
    result = await agent.resume("t", {paused.interrupts[0].id: None})
    assert result.output == "a@example.com b@example.com c@example.com"
    assert "@" not in repr(result.messages)


async def test_a_model_that_is_asked_about_a_tool_call_gets_placeholders():
    asked = []

    @wrap_tool_call
    async def review(request):
        judge = FunctionModel(lambda aside: asked.append(aside.messages[0].text) or "fine")
        await judge.ask(request.tool_call.args["to"][0])
        yield request

    result = await mailer([], PII("email", strategy="reversible"), review).run(EMAIL)
    assert asked == [result.messages[0].text] != [EMAIL]


class Contact(msgspec.Struct):
    emails: list[str]


class PydanticContact(pydantic.BaseModel):
    emails: list[str]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("kind", [Contact, PydanticContact])
async def test_a_structured_answer_gets_the_real_values(kind, native):
    def model(request):
        answer = {"emails": placeholders(request.messages[0].text)}
        return json.dumps(answer) if native else ToolCall("1", "final_answer", answer)

    guards = [PII("email", strategy="reversible")]
    agent = Agent(FunctionModel(model, native_output=native), middleware=guards, output_type=kind)
    assert (await agent.run(EMAIL)).output == kind(emails=[EMAIL])


async def test_what_an_attempt_hook_makes_up_between_two_guards_passes_both():
    said = f"{EMAIL} 10.0.0.1"

    @wrap_model_attempt
    async def replies(request):
        is_first = request.messages[-1].role == "user"
        yield AssistantMessage(said, [ToolCall("1", "lookup")] if is_first else [])

    @wrap_tool_attempt
    async def answers(request):
        yield ToolMessage(said, request.tool_call.id)

    stack = [PII("email", **EVERYWHERE), replies, answers, PII("ip", **EVERYWHERE)]
    result = await scripted(tools=[lookup], middleware=stack).run("Hi")
    assert texts(result.messages[1:]) == [f"{GONE} [REDACTED_IP]"] * 3


async def test_a_guard_leaves_alone_what_a_later_one_put_into_the_reply():
    numbering = ContentFilter("home", strategy="redact", replacement="10.0.0.1")
    stack = [numbering, PII("ip", **EVERYWHERE)]
    events, result = await streamed(scripted("home", middleware=stack).stream("Hi"))
    assert [event.text for event in events if type(event) is TextDelta] == [result.output]
    assert result.output == "10.0.0.1"
