import json
import time
import uuid
from contextlib import suppress

import anyio
import pytest
from trio.testing import MockClock

from enfold import (
    Agent,
    AssistantMessage,
    AuthError,
    File,
    Image,
    RateLimitError,
    Run,
    ServerError,
    TextDelta,
    Usage,
    UserMessage,
    before_agent,
    wrap_model_attempt,
)
from enfold.messages import ProviderData
from enfold.models import LocalModel, OpenAIChat
from enfold.stores import SQLiteStore
from enfold.testing import Cassette, CassetteError, FunctionModel, ScriptedModel, SimulatedProvider
from enfold_middleware import PII, Cache, Hedge, Memory, ModelRetry, RateLimit, Timeout
from support.agents import call, echo, on_asyncio, streamed

pytestmark = pytest.mark.anyio

KEY = "sk-test-0123456789abcdef"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("ENFOLD_RECORD", raising=False)
    return tmp_path / "cassettes" / "test.json"


def live(function):
    return FunctionModel(function, name="scripted")


def offline():
    return ScriptedModel([])


async def twice(path, model, test, **options):
    """What `test(model)` gives when it is recorded, and when it is replayed with no model."""
    with Cassette(path, **options):
        recorded = await test(model)
    with Cassette(path, **options):
        return recorded, await test(offline())


async def test_a_stream_over_http_is_replayed_with_no_server_and_no_key(path):
    def start(url, key):
        middleware = [ModelRetry(initial_delay=0), Timeout(idle=30), RateLimit(max_concurrent=1)]
        model = OpenAIChat("m", base_url=url, api_key=key)
        return Agent(model, tools=[echo], middleware=middleware).stream("One two three four")

    async with SimulatedProvider(faults=[503, None, "cut"]) as provider:
        url = provider.url
        with Cassette(path):
            events, result = await streamed(start(url, KEY))
    with Cassette(path):
        assert await streamed(start(url, None)) == (events, result)
    assert {"Withdrawn", "ToolCallDelta", "TextDelta"} <= {type(one).__name__ for one in events}
    assert result.usage.total_tokens and KEY not in path.read_text()


async def test_a_reply_comes_back_whole_and_can_be_streamed(path):
    reply = AssistantMessage(
        "Grüße 😀", usage=Usage(3, 4), reasoning="Hm.", private=ProviderData("p", {"a": [1]})
    )
    with Cassette(path):
        await Agent(ScriptedModel([reply])).run("Hi")
    with Cassette(path):
        events, result = await streamed(Agent(offline()).stream("Hi"))
    assert result.messages[-1] == reply and TextDelta("Grüße 😀") in events
    assert "Grüße 😀" in path.read_text(encoding="utf-8")


async def test_the_file_has_each_line_of_a_prompt_once(path):
    model = ScriptedModel([call("echo", text="a"), call("echo", text="b"), "Done."])

    def test(model):
        return Agent(model, tools=[echo], system_prompt="Be brief.\nBe kind.").run("Go")

    recorded, replayed = await twice(path, model, test)
    assert recorded.output == replayed.output == "Done."
    assert [line.strip() for line in path.read_text().splitlines()].count('"Be kind."') == 1


async def test_a_request_that_differs_shows_the_difference(path):
    with Cassette(path):
        await Agent(ScriptedModel(["No."])).run("Something else")
        await Agent(ScriptedModel(["Hi."]), system_prompt="Be brief.\nBe kind.").run("Hello")
    before = path.read_bytes()
    with Cassette(path), pytest.raises(CassetteError, match="ENFOLD_RECORD=1") as caught:
        await Agent(offline(), system_prompt="Be brief.\nBe rude.").run("Hello")
    changed = [line for line in str(caught.value).splitlines() if line[:2] in ("- ", "+ ")]
    assert changed == ['-    "Be kind."', '+    "Be rude."']
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "change", [{"tools": [echo]}, {"output_type": int}, {"model": ScriptedModel([], name="other")}]
)
async def test_tools_schemas_and_the_model_are_compared(path, change):
    with Cassette(path):
        await Agent(ScriptedModel(["1"])).run("Hello")
    with pytest.raises(CassetteError, match="no such request"), Cassette(path):
        await Agent(offline()).replace(**change).run("Hello")


async def test_equal_requests_get_their_answers_in_order_and_no_more(path):
    async def test(model):
        return [(await Agent(model).run("Roll")).output for _ in range(2)]

    assert await twice(path, ScriptedModel(["3", "5"]), test) == (["3", "5"], ["3", "5"])
    with Cassette(path):
        await test(offline())
        with pytest.raises(CassetteError, match="more often"):
            await test(offline())


async def test_parallel_runs_subagents_and_side_calls_replay_in_any_order(path):
    def answer(request):
        last = request.messages[-1]
        if request.tools and last.role == "user":
            return [call("child", str(n), task=f"{last.text}{n}") for n in (1, 2)]
        return "+".join(one.text.upper() for one in request.messages if one.role != "assistant")

    @before_agent
    async def title(state, run):
        return {"title": (await run.agent.model.ask("title " + state["messages"][0].text)).text}

    async def test(model, prompts):
        child = Agent(model, name="child").as_tool()
        agent = Agent(model, tools=[child], middleware=[title, Cassette(path)])
        async with agent, agent.batch(prompts) as items:
            return sorted([(i.result.state["title"], i.result.output) async for i in items])

    expected = [("TITLE A", "A+A1+A2"), ("TITLE B", "B+B1+B2")]
    assert await test(live(answer), ["a", "b"]) == expected
    assert await test(offline(), ["b", "a"]) == expected


async def test_a_model_that_an_inner_hook_swaps_in_is_replayed_too(path):
    async def test(model):
        @wrap_model_attempt
        async def swap(request):
            yield request.replace(model=model)

        agent = Agent(offline(), middleware=[swap, Cache()])
        assert "test_cassette.py:" in agent.explain()
        return [(await agent.run("Hi")).output for _ in range(2)]

    assert await twice(path, ScriptedModel(["Once."]), test) == (["Once."] * 2,) * 2


async def test_a_pause_and_a_restart(path, tmp_path):
    async def confirm(run: Run) -> str:
        return run.interrupt("Sure?")

    async def test(model):
        file = tmp_path / f"{uuid.uuid4()}.db"
        first, second = (Agent(model, tools=[confirm], store=SQLiteStore(file)) for _ in range(2))
        paused = await first.run("Go", thread_id="t")
        return (await second.resume("t", {paused.interrupts[0].id: "yes"})).messages

    recorded, replayed = await twice(path, ScriptedModel([call("confirm"), "Done."]), test)
    assert recorded == replayed and len(replayed) == 4


async def test_ids_that_the_runtime_makes_up_are_not_compared(path):
    async def test(model):
        return (await Agent(model, tools=[echo]).run("Go")).output

    model = ScriptedModel([[call("echo", text="a"), call("echo", text="b")], "Done."])
    assert await twice(path, model, test) == ("Done.", "Done.")


async def test_ignored_text_may_differ_and_a_reply_repeats_the_new_one(path):
    def answer(request):
        order = request.messages[0].text.removeprefix("Ship ")
        return f"Sent {order}" if len(request.messages) > 1 else call("echo", text=order)

    async def test(model):
        order = f"order {uuid.uuid4()}"
        events, result = await streamed(Agent(model, tools=[echo]).stream(f"Ship {order}"))
        assert result.messages[2].text == order and result.output == f"Sent {order}"
        assert "".join(one.text for one in events if type(one) is TextDelta) == result.output
        return order

    recorded, _ = await twice(path, live(answer), test, ignore=r"order [\da-f-]{36}")
    assert recorded[6:] not in path.read_text()


@pytest.mark.parametrize("text", ["[ORDER_{}]", '{{"id":"00{}","text":"Hi"}}'])
async def test_text_that_only_looks_like_a_built_ins_is_compared(path, text):
    agent = Agent(
        live(lambda request: "Shipped."), middleware=[PII("email", strategy="reversible")]
    )
    with Cassette(path, record=True):
        await agent.run(text.format(123456))
    with pytest.raises(CassetteError, match="654321"), Cassette(path, record=False):
        await agent.run(text.format(654321))


@pytest.mark.parametrize("strategy", ["hash", "reversible"])
async def test_the_placeholders_of_a_guard_may_differ(path, strategy):
    def answer(request):
        address = request.messages[0].text.split()[-1]
        return "Sent." if len(request.messages) > 1 else call("send", to=address)

    async def test(model):
        async def send(to: str) -> None:
            sent.append(to)

        sent, guard = [], PII("email", strategy=strategy)
        agent = Agent(model, tools=[send], middleware=[guard])
        result = await agent.run("Not bob@example.com but ada@example.com")
        expected = "ada@example.com" if strategy == "reversible" else result.messages[0].text[-29:]
        assert sent == [expected]

    await twice(path, live(answer), test)
    assert "example.com" not in path.read_text()


async def test_the_ids_and_dates_of_notes_may_differ(path):
    def answer(request):
        match len(request.messages):
            case 1:
                return call("save_memory", text="Likes tea")
            case 3:
                return call("search_memory", "2", query="tea")
            case 5:
                note = json.loads(request.messages[-1].text)["notes"][0]
                return call("forget_memory", "3").replace(args={"id": note["id"]})
        return "Forgotten."

    async def test(model):
        memory = Memory(key=lambda run: "ada")
        agent = Agent(model, middleware=[memory])
        return (await agent.run("Go")).output, await memory.notes(agent.store, "ada")

    assert await twice(path, live(answer), test) == (("Forgotten.", []),) * 2
    assert time.strftime("%Y-%m-%d", time.gmtime()) not in path.read_text()


async def test_files_are_compared_by_content_and_not_stored(path):
    def ask(model, data=b"\xff" * 50_000):
        parts = [
            "Read",
            File(data, "application/pdf", "a.pdf"),
            Image.from_bytes(data, "image/png"),
        ]
        return Agent(model).run(UserMessage(parts))

    assert (await twice(path, ScriptedModel(["Read."]), ask))[1].output == "Read."
    assert path.stat().st_size < 1000
    with pytest.raises(CassetteError, match="sha256"), Cassette(path):
        await ask(offline(), b"other")


async def test_no_secret_is_written(path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    model = ScriptedModel([f"It is {KEY}.", AuthError("Wrong key: sk-ab***yz", status=401)])
    model.settings = {"max_tokens": 9, "tools": [{"headers": {"Authorization": "Bearer hunter2"}}]}
    with Cassette(path):
        await streamed(Agent(model).stream(f"Repeat {KEY}"))
        with suppress(AuthError):
            await Agent(model).run("Again")
    text = path.read_text()
    assert "sk-" not in text and "hunter2" not in text and '"max_tokens": 9' in text


async def test_an_error_is_replayed_with_its_fields(path):
    async def test(model):
        with pytest.raises(RateLimitError, match="Slow down") as caught:
            await Agent(model).run("Hi")
        return caught.value.status, caught.value.retry_after, caught.value.retryable

    model = ScriptedModel([RateLimitError("Slow down", status=429, retry_after=2.5)])
    assert await twice(path, model, test) == ((429, 2.5, True),) * 2


@pytest.mark.parametrize(
    "middleware", [lambda: [Hedge(0.1)], lambda: [ModelRetry(initial_delay=0), Timeout(model=0.1)]]
)
async def test_a_call_that_was_cancelled_waits_to_be_cancelled_again(path, middleware):
    waits = [60, 0]

    async def answer(request):
        await anyio.sleep(waits.pop(0))
        return "Second."

    async def test(model):
        return (await Agent(model, middleware=middleware()).run("Hi")).output

    assert await twice(path, live(answer), test) == ("Second.", "Second.")
    assert "cancelled_after" in json.loads(path.read_bytes())["calls"][0]


@pytest.mark.parametrize("anyio_backend", [("trio", {"clock": MockClock(autojump_threshold=0)})])
async def test_a_replay_does_not_wait_for_ever(path):
    with Cassette(path), anyio.move_on_after(1):
        await Agent(live(lambda request: anyio.sleep_forever())).run("Hi")
    with pytest.raises(CassetteError, match="now it is not"), Cassette(path):
        await Agent(offline()).run("Hi")


async def test_a_mismatch_that_a_hook_catches_still_fails_the_test(path):
    @before_agent
    async def careless(state, run):
        with suppress(Exception):
            await run.agent.model.ask("A new side call")

    with Cassette(path):
        await Agent(ScriptedModel(["Hi."])).run("Hi")
    with pytest.raises(CassetteError, match="A new side call"):
        await Agent(offline(), middleware=[Cassette(path), careless]).run("Hi")


async def test_a_recording_that_fails_midway_leaves_what_was_there(path):
    async def fail():
        agent = Agent(ScriptedModel(["One.", ServerError("Down")]))
        with pytest.raises(ServerError), Cassette(path, record=True):
            await agent.run("One")
            await agent.run("Two")

    await fail()
    assert not path.exists()
    with Cassette(path):
        await Agent(ScriptedModel(["Old."])).run("One")
    await fail()
    assert "Old." in path.read_text() and [*path.parent.iterdir()] == [path]


async def test_so_does_one_that_is_listed_as_a_middleware(path):
    for before in None, b"old":
        if before:
            path.write_bytes(before)
        model = ScriptedModel(["One.", ServerError("Down")])
        agent = Agent(model, middleware=[Cassette(path, record=True)])
        await agent.run("One")
        assert "One." in path.read_text()
        with pytest.raises(ServerError):
            await agent.run("Two")
        assert (path.read_bytes() if path.exists() else None) == before


async def test_a_failure_that_cannot_be_replayed_is_not_recorded(path):
    with Cassette(path), pytest.raises(KeyError):
        await Agent(ScriptedModel([KeyError("bug")])).run("Hi")
    assert not path.exists()


async def test_ci_never_records_unless_it_is_told_to(path, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(CassetteError, match=r"test\.json is missing.*commit"):
        Cassette(path)
    monkeypatch.setenv("ENFOLD_RECORD", "1")
    for answer in "Old.", "New.":
        await Agent(ScriptedModel([answer]), middleware=[Cassette(path)]).run("Hi")
    with Cassette(path, record=False):
        assert (await Agent(offline()).run("Hi")).output == "New."


async def test_a_file_that_windows_saved_is_read_and_a_damaged_one_is_named(path):
    with Cassette(path):
        await Agent(ScriptedModel(["Hi."])).run("Two\nlines")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    with Cassette(path):
        assert (await Agent(offline()).run("Two\nlines")).output == "Hi."
    for damaged in "", "[]", "<<<<<<< HEAD", '{"enfold_cassette": 2}':
        path.write_text(damaged)
        with pytest.raises(CassetteError, match=r"test\.json is no cassette"):
            Cassette(path)


@on_asyncio
@pytest.mark.real_model
@pytest.mark.timeout(600)
async def test_the_embedded_model_is_recorded_and_replayed(path, monkeypatch):
    async def get_weather(city: str) -> str:
        """Today's weather in a city."""
        return f"{city}: 7 degrees and rain"

    monkeypatch.setattr("enfold.models._local._engine._MAX_THREADS", 1)
    agent = Agent(LocalModel(max_tokens=40), tools=[get_weather])
    with Cassette(path):
        events, result = await streamed(agent.stream("What is the weather in Oslo?"))
    assert result.messages[2].text == "Oslo: 7 degrees and rain" and "7" in result.output
    monkeypatch.delattr(LocalModel, "generate")
    with Cassette(path):
        assert await streamed(agent.stream("What is the weather in Oslo?")) == (events, result)
