"""Where the values behind placeholders are kept, and who gets them."""

import copy
import pickle
import runpy
import shutil
from pathlib import Path

import pytest

from enfold import Agent, MiddlewareError, Run, StateError, middleware_scope, tool
from enfold._api.run import CALLER
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, Approve, Edit, HumanInTheLoop, When
from enfold_middleware.guards._sealing import Sealer
from support.agents import call, scripted

pytestmark = pytest.mark.anyio

EMAIL = "bob@example.com"
FIXTURES = Path(__file__).parent / "fixtures"
parrot = FunctionModel(lambda request: " ".join(one.text for one in request.messages))


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ENFOLD_SECRET_KEY", raising=False)


def reversible(kind="email", **options):
    return PII(kind, strategy="reversible", **options)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def relay(name, argument, heard):
    """A model that passes its prompt to a tool, and repeats the result."""

    def reply(request):
        heard.append(repr(request.messages))
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(name, **{argument: last.text})

    return FunctionModel(reply)


async def test_the_store_has_the_values_sealed_and_a_wrong_key_loses_nothing(tmp_path, monkeypatch):
    def restarted(**options):
        guards = [reversible(**options)]
        return Agent(parrot, middleware=guards, store=SQLiteStore(tmp_path / "db"))

    await restarted(key="right").run(EMAIL, thread_id="t")
    with pytest.raises(StateError, match="sealed with another key"):
        await restarted(key="wrong").run("ann@example.com", thread_id="t")
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "right")
    assert (await restarted().run("again", thread_id="t")).output == f"{EMAIL} {EMAIL} again"
    assert b"@example" not in stored(tmp_path)


async def test_a_key_from_the_environment_is_not_pickled(monkeypatch):
    async def placeholder(guard):
        return (await Agent(parrot, middleware=[guard]).run(EMAIL)).messages[0].text

    monkeypatch.setenv("ENFOLD_SECRET_KEY", "the sender's")
    found, given = pickle.dumps(reversible()), pickle.dumps(reversible(key="given"))
    assert Sealer(b"the sender's")._sealing not in found
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "own")
    for pickled, key in (found, "own"), (given, "given"):
        assert await placeholder(pickle.loads(pickled)) == await placeholder(reversible(key=key))
    monkeypatch.delenv("ENFOLD_SECRET_KEY")
    with pytest.raises(MiddlewareError, match="ENFOLD_SECRET_KEY, which this process lacks"):
        pickle.loads(found)


async def test_a_deep_copy_keeps_a_key_that_has_left_the_environment(monkeypatch):
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "key")
    guard = reversible()
    monkeypatch.delenv("ENFOLD_SECRET_KEY")
    first, second = [
        await Agent(parrot, middleware=[one]).run(EMAIL) for one in (guard, copy.deepcopy(guard))
    ]
    assert first.messages[0].text == second.messages[0].text != EMAIL


async def test_a_durable_store_needs_a_key_or_a_vault(tmp_path):
    store, guard = SQLiteStore(tmp_path / "db"), reversible()
    refused = pytest.raises(MiddlewareError, match="ENFOLD_SECRET_KEY")
    for middleware in (guard, When(bool, guard)):
        with refused:
            Agent(parrot, middleware=[middleware], store=store)
    agent = Agent(parrot, store=store)
    with refused:
        await agent.run(EMAIL, thread_id="t", middleware=[guard])
    with refused, middleware_scope(guard):
        await agent.run(EMAIL, thread_id="t")
    assert await agent.threads.get("t") is None
    child = Agent(parrot, middleware=[guard], name="child")
    parent = scripted(call("child", task="go"), tools=[child.as_tool()], store=store)
    with refused:
        await parent.run("go", thread_id="t")


async def test_with_a_key_a_placeholder_repeats_for_one_caller_only():
    async def placeholder(caller=None, **options):
        token = CALLER.set(caller)
        try:
            agent = Agent(parrot, middleware=[reversible(**options)])
            return (await agent.run(EMAIL)).messages[0].text
        finally:
            CALLER.reset(token)

    assert await placeholder(key="k") == (first := await placeholder(key="k"))
    others = [placeholder(key="l"), placeholder("eve", key="k"), placeholder(), placeholder()]
    assert len({first, *[await other for other in others]}) == 5
    agent = Agent(parrot, middleware=[reversible(key="k")])
    await agent.run(EMAIL, thread_id="bob")
    assert (await agent.run(first, thread_id="eve")).output == first


async def test_two_values_whose_placeholders_collide_stay_apart():
    sealer, owners = Sealer(b"k"), {}
    values = (f"u{n}@example.com" for n in range(10**6))
    second = next(v for v in values if owners.setdefault(sealer.suffix(None, v, 0), v) != v)
    first = owners[sealer.suffix(None, second, 0)]
    agent = Agent(parrot, middleware=[reversible(key="k")])
    await agent.run(first, thread_id="t")
    assert (await agent.run(second, thread_id="t")).output == f"{first} {first} {second}"


@pytest.fixture
def released(tmp_path):
    shutil.copy(FIXTURES / "clear_mapping.db", tmp_path / "db")
    make_agent = runpy.run_path(str(FIXTURES / "make_clear_mapping.py"))["make_agent"]
    return lambda sent, **options: make_agent(tmp_path / "db", sent, **options)


@pytest.mark.parametrize("with_vault", [False, True])
async def test_a_mapping_in_the_clear_opens_and_is_sealed(released, tmp_path, with_vault):
    vault = {}
    options = {"vault": lambda run: vault} if with_vault else {"key": "k"}
    assert b"ann@example.com" in stored(tmp_path)
    for said in ("a", "a a"):
        result = await released([], **options).run("a", thread_id="done")
        assert result.output == f"ann@example.com at 10.1.2.3 {said}"
        assert "@" not in repr(await released([], **options).threads.get("done"))
    await released([], **options).threads.prune("done")  # the journal keeps its earlier entries
    assert b"ann@" not in stored(tmp_path) and b"10.1.2.3" not in stored(tmp_path)


async def test_a_thread_that_was_paused_with_a_mapping_in_the_clear_goes_on(released):
    sent = []
    [question] = (await released(sent, key="k").resume("paused")).interrupts
    await released(sent, key="k").resume("paused", {question.id: Approve()})
    result = await released(sent, key="k").run("ok", thread_id="paused")
    assert sent == [EMAIL]
    assert result.output == f"{EMAIL} Mail the boss and me boss@example.com Sent. ok"
    assert "@" not in repr(result.state)


@pytest.mark.parametrize("options", [{}, {"apply_to_input": False}])
@pytest.mark.parametrize("depth", [1, 2])
async def test_children_get_placeholders_and_their_tools_values_across_a_pause(
    tmp_path, depth, options
):
    heard, sent = [], []

    async def find(who: str) -> str:
        sent.append(who)
        return "boss@example.com"

    async def send(to: str) -> str:
        sent.append(to)
        return f"Sent to {to}"

    def worker(request):
        heard.append(repr(request.messages))
        text = request.messages[-1].text
        steps = [call("find", who=text), call("send", to=text), text]
        return steps[len(request.messages) // 2]

    def restarted():
        agent = Agent(FunctionModel(worker), tools=[find, send], name="child")
        for level in range(depth):
            model = relay("child", "task", heard if level < depth - 1 or not options else [])
            agent = Agent(model, tools=[agent.as_tool()], name="child")
        middleware = [reversible(key="k", **options), HumanInTheLoop(["send"])]
        return agent.replace(middleware=middleware, store=SQLiteStore(tmp_path / "db"))

    [question] = (await restarted().run(EMAIL, thread_id="t")).interrupts
    assert question.payload["args"] == {"to": "boss@example.com"}
    assert (await restarted().resume("t")).interrupts == [question]
    assert b"boss@" not in stored(tmp_path)
    result = await restarted().resume("t", {question.id: Approve()})
    assert (result.output, sent) == ("Sent to boss@example.com", [EMAIL, "boss@example.com"])
    assert "@" not in repr(heard)
    assert (b"boss@" if options else b"@example") not in stored(tmp_path)


@pytest.mark.parametrize("results", [True, False])
async def test_a_value_is_hidden_again_where_the_pattern_would_miss_it(results):
    heard = []
    child = Agent(
        FunctionModel(lambda request: heard.append(request.messages[0].text) or heard[-1])
    )

    @tool
    async def ask(number: str) -> str:
        answer = (await child.run(f"order {number}")).output
        assert answer == "order 4155552671"
        return answer

    guard = reversible("phone_number", apply_to_tool_results=results)
    agent = Agent(relay("ask", "number", heard), tools=[ask], middleware=[guard])
    assert (await agent.run("4155552671")).output == "order 4155552671"
    assert "4155552671" not in repr(heard)


async def test_the_digits_of_a_placeholder_are_not_taken_for_a_value():
    vault = {"[PIN_123456]": "0042"}
    guard = reversible("pin", detector=r"\d{4}", vault=lambda run: vault)
    result = await Agent(parrot, middleware=[guard]).run("[PIN_123456] [PIN_7777ab]")
    assert (result.output, [*vault.values()]) == ("0042 [PIN_7777ab]", ["0042", "7777"])


@pytest.mark.parametrize("calls", [50, 120])
async def test_the_values_of_many_calls_open_in_the_next_turn(calls):
    async def find(n: int) -> str:
        return f"u{n}@example.com"

    script = [call("find", str(n), n=n) for n in range(calls)]
    agent = scripted(script, "ok", tools=[find], middleware=[reversible()])
    await agent.run("go", thread_id="t")
    await agent.replace(model=parrot).run(EMAIL, thread_id="t")
    output = (await agent.replace(model=parrot).run("list", thread_id="t")).output
    assert all(f"u{n}@example.com" in output for n in range(calls))
    assert "[EMAIL" not in output


@pytest.mark.parametrize("with_vault", [False, True])
@pytest.mark.parametrize("in_child", [False, True])
async def test_no_question_or_answer_is_stored_in_the_clear(tmp_path, in_child, with_vault):
    sent, vault = [], {}

    async def send(to: str, run: Run) -> str:
        sent.append((to, run.interrupt(f"Copy {to} to cc@example.com?")))
        return "Sent."

    def restarted(key="k"):
        agent = Agent(relay("send", "to", []), tools=[send], name="child")
        if in_child:
            agent = Agent(relay("child", "task", []), tools=[agent.as_tool()])
        guard = reversible(vault=lambda run: vault) if with_vault else reversible(key=key)
        middleware = [guard, HumanInTheLoop(["send"])]
        return agent.replace(middleware=middleware, store=SQLiteStore(tmp_path / "db"))

    [review] = (await restarted().run(EMAIL, thread_id="t")).interrupts
    edit = {review.id: Edit({"to": "ann@example.com"})}
    if not with_vault:
        with pytest.raises(StateError, match="another key"):
            await restarted("wrong").resume("t", edit)
    [question] = (await restarted().resume("t", edit)).interrupts
    assert question.payload == "Copy ann@example.com to cc@example.com?"
    await restarted().resume("t", {question.id: ["eve@example.com", 7]})
    assert sent == [("ann@example.com", ["eve@example.com", 7])]
    assert b"@example" not in stored(tmp_path)
