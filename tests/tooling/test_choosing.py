"""ToolSelector, ToolSearch and ModelRouter."""

import json

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    BadReplyError,
    MiddlewareError,
    Run,
    ServerError,
    Tool,
    tool,
    wrap_model_call,
)
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import ModelRouter, ProviderToolSearch, TodoList, ToolSearch, ToolSelector
from support.agents import call, results, scripted, streamed

pytestmark = pytest.mark.anyio


def make(name, description=""):
    async def function() -> str:
        return f"ran {name}"

    return Tool(function, name=name, description=description)


@tool
async def ask(run: Run) -> str:
    return run.interrupt()


TOOLS = [
    make("get_weather", "The forecast for a city."),
    make("sendEmail", "Send a message to an address."),
    make("list_queries", "Show the saved searches."),
    make("refund", "为订单办理退款"),
    make("track", "查询订单的物流状态"),
    make("perevod", "Перевод текста"),
]
NAMES = [one.name for one in TOOLS]


def offered(agent):
    return [[one.name for one in request.tools] for request in agent.model.requests]


def picks(*names):
    return json.dumps({"tools": names})


async def test_the_selector_is_asked_once_per_turn_even_across_a_pause():
    selector = ScriptedModel([picks("ask", "refund"), picks("track")])
    middleware = [ToolSelector(selector)]
    agent = scripted(call("ask"), "a", "b", tools=[*TOOLS, ask], middleware=middleware)
    events, paused = await streamed(agent.stream("money back", thread_id="t"))
    await agent.resume("t", {paused.interrupts[0].id: "yes"})
    await agent.run("and then?", thread_id="t")
    assert offered(agent) == [["refund", "ask"], ["refund", "ask"], ["track"]]
    assert "money back" in selector.requests[1].messages[0].text
    assert "refund" not in repr(events)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (picks("made_up", "track", "track", 7, "refund", "sendEmail"), NAMES[3:]),
        (call("final_answer", tools=["track"]), NAMES[4:]),
        (picks(), ["perevod"]),
        (picks("perevod"), ["perevod"]),
    ],
)
async def test_the_cap_counts_real_picks_only(reply, expected):
    selector = ToolSelector(ScriptedModel([reply]), max_tools=2, always_include=[TOOLS[-1]])
    agent = scripted("ok", tools=TOOLS, middleware=[selector])
    await agent.run("hi")
    assert offered(agent) == [expected]


async def test_the_tools_that_middleware_bring_are_always_offered():
    selector = ToolSelector(ScriptedModel([picks("track")]), max_tools=1)
    agent = scripted("ok", tools=TOOLS, middleware=[selector, TodoList()])
    await agent.run("hi")
    assert offered(agent) == [["track", "write_todos"]]


def cut_off(text):
    return AssistantMessage(text, finish_reason="length")


@pytest.mark.parametrize(
    "reply", ["{}", "Sure!", '{"tools": 1}', picks("nope"), cut_off(picks("refund")), ServerError()]
)
@pytest.mark.parametrize(
    ("policy", "expected"), [("all", NAMES), ("none", []), (["track"], ["track"])]
)
async def test_an_unusable_selection(reply, policy, expected, caplog):
    selector = ToolSelector(ScriptedModel([reply]), on_parsing_failure=policy)
    agent = scripted("ok", tools=TOOLS, middleware=[selector])
    await agent.run("hi")
    assert offered(agent) == [expected]
    assert f"falls back on {len(expected)} tools" in caplog.text


async def test_an_unusable_selection_is_asked_for_again():
    model = ScriptedModel(["Sure!", picks("nope"), picks("track")])
    selector = ToolSelector(model, max_retries=2, always_include=TOOLS[0])
    agent = scripted("ok", tools=TOOLS, middleware=[selector])
    await agent.run("hi")
    assert offered(agent) == [["get_weather", "track"]]


async def test_an_unusable_selection_can_be_an_error():
    agent = scripted("Sure!", tools=TOOLS, middleware=[ToolSelector(on_parsing_failure="error")])
    with pytest.raises(BadReplyError):
        await agent.run("hi")


@pytest.mark.parametrize("middleware", [ToolSelector(always_include="trak"), ToolSearch(["trak"])])
def test_a_misspelt_name_is_refused(middleware):
    with pytest.raises(MiddlewareError, match="names 'trak', but"):
        scripted(tools=TOOLS, middleware=[middleware])


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("weather forecasts", "get_weather"), ("send emails", "sendEmail"), ("track", "track"),
        ("query", "list_queries"), ("search", "list_queries"), ("我想退款", "refund"),
        ("订单物流", "track"), ("ПЕРЕВОД", "perevod"), ("the unknown", None), ("", None),
    ],
)  # fmt: skip
async def test_searching(query, best):
    agent = scripted(call("tool_search", query=query), "ok", middleware=[ToolSearch(TOOLS, k=1)])
    await agent.run("hi")
    assert offered(agent) == [["tool_search"], ["tool_search", *filter(None, [best])]]


async def test_a_tool_runs_only_once_it_is_found():
    script = call("refund"), call("tool_search", query="退款"), call("refund"), "ok"
    result = await scripted(*script, middleware=[ToolSearch(TOOLS)]).run("hi")
    early, _, late = results(result.messages)
    assert (early.is_error, late.text) == (True, "ran refund")


async def test_a_tool_that_was_not_picked_does_not_run_and_a_deferred_one_does():
    middleware = [ToolSelector(ScriptedModel([picks("track")])), ProviderToolSearch()]
    agent = scripted([call("refund"), call("track", "2")], "ok", tools=TOOLS, middleware=middleware)
    hidden, deferred = results((await agent.run("hi")).messages)
    assert (hidden.is_error, deferred.text) == (True, "ran track")


async def test_what_parallel_searches_find_stays_for_the_thread():
    searches = [call("tool_search", query="退款"), call("tool_search", "2", query="weather")]
    search = ToolSearch(NAMES[:-1])
    agent = scripted(searches, "a", call("refund"), "b", "c", tools=TOOLS, middleware=[search])
    await agent.run("hi", thread_id="t")
    result = await agent.run("again", thread_id="t")
    await agent.run("hi", thread_id="other")
    assert results(result.messages)[-1].text == "ran refund"
    assert offered(agent)[2] == ["get_weather", "refund", "perevod", "tool_search"]
    assert offered(agent)[4] == ["perevod", "tool_search"]


async def test_the_result_of_a_search_can_be_worded():
    search = ToolSearch(TOOLS[0], format_results=lambda found: f"{len(found)} found")
    calls = [call("tool_search", query="weather"), call("tool_search", "2", query="tea")]
    result = await scripted(calls, "ok", middleware=[search]).run("hi")
    assert [one.text for one in results(result.messages)] == ["1 found", "0 found"]


def test_a_function_is_no_catalogue():
    with pytest.raises(TypeError, match="list of tools"):
        ToolSearch(lambda state, run: [])


async def test_a_retriever_cannot_find_what_an_outer_hook_hides():
    @wrap_model_call
    async def hide(request):
        yield request.replace(tools=[one for one in request.tools if one.name != "refund"])

    async def retriever(query, tools):
        return ["refund", "made_up", tools[0]]

    middleware = [hide, ToolSearch(retriever=retriever, search_tool_name="find")]
    agent = scripted(call("find", query="x"), "ok", tools=TOOLS, middleware=middleware)
    assert (await agent.run("hi")).state["found_tools"] == ["get_weather"]


def named(name):
    def model(request):
        return call("refund") if request.messages[-1].role == "user" else name

    return FunctionModel(model, name=name)


CHOICES = {"fast": (named("fast"), "small talk"), "deep": (named("deep"), "proofs")}


def routed(*middleware):
    return Agent(named("own"), tools=TOOLS, middleware=middleware)


async def test_the_route_is_chosen_once_per_turn():
    classifier = ScriptedModel(['{"route": "deep"}', "fast"])
    agent = routed(ModelRouter(CHOICES, classifier, instructions="Save money."))
    for expected in ("deep", "fast"):
        result = await agent.run("hi", thread_id="t")
        assert result.output == result.state["model_route"] == expected
    assert "Save money.\nRoutes:\n- fast: small talk" in classifier.requests[0].system_prompt


@pytest.mark.parametrize(
    "reply", ['{"route": "other"}', "hm", "[]", cut_off("deep"), ServerError()]
)
@pytest.mark.parametrize(("default", "expected"), [(None, "own"), ("fast", "fast")])
async def test_a_failed_classification_takes_the_default(reply, default, expected):
    router = ModelRouter(CHOICES, ScriptedModel([reply]), default=default)
    assert (await routed(router).run("hi")).output == expected


async def test_routing_by_a_function():
    async def by_context(request):
        return request.run.context

    agent = routed(ModelRouter({"deep": named("deep")}, by_context))
    assert [(await agent.run("hi", context=c)).output for c in ("deep", None)] == ["deep", "own"]
    with pytest.raises(MiddlewareError, match="one of deep"):
        await agent.run("hi", context="typo")


async def test_the_router_leaves_a_fallback_its_model():
    @wrap_model_call
    async def fall_back(request):
        try:
            yield request
        except ServerError:
            yield request.replace(model=named("spare"))

    router = ModelRouter({"down": ScriptedModel([ServerError()] * 2)}, lambda request: "down")
    assert (await routed(fall_back, router).run("hi")).output == "spare"
