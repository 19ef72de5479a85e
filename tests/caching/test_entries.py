import dataclasses
import itertools

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    MiddlewareError,
    Run,
    TextDelta,
    ToolMessage,
    Usage,
    after_model,
    tool,
    with_middleware,
    wrap_model_call,
)
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, Cache, HumanInTheLoop, Respond, ToolPermission
from enfold_middleware.caching import _cache
from support.agents import call, echo, results, scripted, streamed

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Point:
    x: int


@pytest.fixture(params=["memory", "sqlite"])
def make(request, tmp_path):
    path = tmp_path / "cache.db" if request.param == "sqlite" else None
    return lambda **options: Cache(path, **options)


def counting(*middleware, **settings):
    numbers = itertools.count(1)
    model = FunctionModel(lambda r: AssistantMessage(str(next(numbers)), usage=Usage(5, 1)))
    return Agent(model, middleware=middleware, **settings)


async def answers(agent, prompts, **options):
    return "".join([(await agent.run(prompt, **options)).output for prompt in prompts])


def ticker():
    numbers = itertools.count(1)

    @tool
    async def tick(a: int = 0, b: int = 0) -> int:
        return next(numbers)

    return tick


async def test_a_hit_streams_and_uses_no_tokens(make):
    agent = counting(cache := make())
    assert (await agent.run("a")).usage == Usage(5, 1)
    events, hit = await streamed(agent.stream("a"))
    assert (events[0], hit.usage, hit.messages[-1].usage) == (TextDelta("1"), Usage(), Usage())
    await cache.clear()
    assert await answers(agent, "a") == "2"


async def test_a_whole_conversation_replays(make):
    agent = counting(make())
    assert await answers(agent, "ab", thread_id="1") == await answers(agent, "ab", thread_id="2")


@pytest.mark.parametrize(
    "change",
    [
        {"system_prompt": "Be brief."},
        {"settings": {"temperature": 1}},
        {"tools": [echo]},
        {"tool_choice": "none"},
        {"model": FunctionModel(lambda request: "2", name="other")},
    ],
)
async def test_the_key_is_the_request_as_a_later_hook_changed_it(change):
    @wrap_model_call
    async def alter(request):
        yield request.replace(**change)

    agent = counting(Cache())
    assert await answers(agent, "a") + await answers(agent, "aa", middleware=[alter]) == "122"


async def test_entries_expire_and_the_least_used_go_first(make, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(_cache, "time", lambda: next(clock))
    agent = counting(make(ttl=1000, max_entries=2))
    assert await answers(agent, "abacab") == "121314"
    clock = itertools.count(2000)
    assert await answers(agent, "bb") == "55"


async def test_a_scope_keeps_tenants_apart(make):
    agent = counting(make(scope=lambda run: run.context))
    assert [await answers(agent, "a", context=who) for who in "xyx"] == ["1", "2", "1"]


async def test_a_hook_that_asks_again_gets_a_new_answer_which_replaces_the_old(make):
    @wrap_model_call
    async def picky(request):
        while (yield request).text != "3":
            pass

    agent = counting(make())
    assert await answers(agent, "a", middleware=[picky]) + await answers(agent, "a") == "33"


async def test_an_empty_reply_is_not_kept():
    assert await answers(scripted("", "b", middleware=[Cache()]), "aaa") == "bb"


@pytest.mark.parametrize(("tools", "expected"), [(None, "123"), (["tick"], "112"), ("*", "112")])
async def test_only_named_tools_are_cached(make, tools, expected):
    calls = call("tick", "x", a=1, b=2), call("tick", "y", b=2, a=1), call("tick", "z", a=2)
    agent = scripted(*calls, "done", tools=[ticker()], middleware=[make(tools=tools)])
    found = results((await agent.run("go")).messages)
    assert "".join(result.text for result in found) == expected
    assert [result.tool_call_id for result in found] == ["x", "y", "z"]


async def test_errors_and_changes_to_the_state_are_not_kept():
    tries = []

    @tool
    async def work(run: Run) -> ToolMessage:
        tries.append(1)
        if len(tries) == 2:
            run.update(done=True)
        return ToolMessage("x", is_error=len(tries) == 1)

    agent = scripted(*[call("work")] * 5, "done", tools=[work], middleware=[Cache(tools="*")])
    await agent.run("go")
    assert len(tries) == 3


@pytest.mark.parametrize("order", [1, -1])
async def test_a_hit_skips_neither_permission_nor_approval(order):
    tick, cache = ticker(), Cache(tools="*", model_calls=False)

    def agent(*more):
        return scripted(call("tick"), "done", tools=[tick], middleware=[cache, *more][::order])

    async def result(run):
        return results((await run).messages)[0].text

    assert await result(agent().run("go")) == "1"
    assert "not permitted" in await result(agent(ToolPermission(deny="*")).run("go"))
    reviewed = agent(HumanInTheLoop("*"))
    (question,) = (await reviewed.run("go", thread_id="t")).interrupts
    assert await result(reviewed.resume("t", {question.id: Respond("mine")})) == "mine"
    assert await result(agent().run("go")) == "1"


@pytest.mark.parametrize("order", [1, -1])
async def test_one_threads_placeholders_never_reach_another(order):
    @tool
    async def boss() -> str:
        return "boss@example.com"

    model = FunctionModel(lambda r: r.messages[-1].text if r.run.step > 1 else call("boss"))
    middleware = [Cache(tools="*"), PII("email", strategy="reversible")][::order]
    agent = Agent(model, tools=[boss], middleware=middleware)
    for thread_id, prompt in enumerate(["Who?", "I am ann@example.com. Who?"]):
        assert (await agent.run(prompt, thread_id=str(thread_id))).output == "boss@example.com"


async def test_the_file_outlasts_the_cache_and_holds_no_prompt(tmp_path):
    path = tmp_path / "cache.db"
    await scripted("kept", middleware=[Cache(path)]).run("my question")
    assert await answers(scripted(middleware=[Cache(path)]), ["my question"]) == "kept"
    assert b"my question" not in path.read_bytes()
    assert path.stat().st_mode & 0o077 == 0


async def test_a_reply_that_a_guard_has_yet_to_see_stays_off_the_disk(tmp_path):
    guard = after_model(lambda state, run: None, guard=True)
    assert await answers(counting(Cache(tmp_path / "cache.db"), guard), "aa") == "11"
    assert [*tmp_path.iterdir()] == []


async def test_a_damaged_file_is_a_miss_with_a_warning(tmp_path, caplog):
    path = tmp_path / "notes.txt"
    path.write_text("not a database" * 100)
    assert await answers(counting(Cache(path)), "aa") == "12"
    assert "cannot read" in caplog.text
    assert path.read_text() == "not a database" * 100


async def test_a_cache_bound_to_a_model_serves_side_calls():
    model = ScriptedModel(["a"]).with_middleware(Cache())
    assert [(await model.ask("?")).text for _ in range(2)] == ["a", "a"]


async def test_a_function_gets_its_type_back(make):
    calls = []

    @with_middleware(make())
    async def locate(x: int, scale: int = 1) -> Point:
        calls.append(x)
        return Point(x * scale)

    assert [await locate(2), await locate(x=2, scale=1)] == [Point(2), Point(2)]
    assert calls == [2]


@pytest.mark.parametrize("value", ["123", "text", "null", 123, None, [1, "a"]])
async def test_an_unannotated_function_gets_its_json_value_back(value):
    @with_middleware(Cache())
    async def get():
        return value

    assert [await get(), await get()] == [value, value]


async def test_functions_of_one_name_and_arguments_of_one_json_form_are_kept_apart():
    cached = with_middleware(Cache())

    class A:
        @cached
        async def get(value) -> str:
            return f"a {type(value).__name__}"

    class B:
        @cached
        async def get(value) -> str:
            return "b"

    found = [await A.get({"x": 1}), await A.get(Point(1)), await B.get({"x": 1})]
    assert found == ["a dict", "a Point", "b"]
    with pytest.raises(MiddlewareError, match="cannot make a key for this call to get"):
        await A.get(object())


def test_mistakes_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="ttl"):
        Cache(ttl=0)
    with pytest.raises(TypeError, match="function of the run"):
        Cache(scope="tenant")
    with pytest.raises(FileNotFoundError, match="Create it"):
        Cache(tmp_path / "missing" / "cache.db")
    with pytest.raises(MiddlewareError, match="'ecko'"):
        scripted(tools=[echo], middleware=[Cache(tools=["ecko"])])


async def test_sqlites_name_for_memory_makes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = scripted("once", middleware=[Cache(":memory:")])
    assert [(await agent.run("go")).output for _ in range(2)] == ["once", "once"]
    assert not [*tmp_path.iterdir()]
