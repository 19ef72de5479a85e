"""State, context and the history."""

import dataclasses
import datetime
import operator
import random
from typing import Annotated, TypedDict

import anyio
import msgspec
import pydantic
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    ContextError,
    Image,
    MiddlewareError,
    Run,
    StateError,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    before_agent,
    before_model,
    dynamic_prompt,
    wrap_agent,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from support.agents import assert_valid, call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio

Log = Annotated[list[str], operator.add]


class AsClass:
    log: Log = ["start"]


class AsDict(TypedDict):
    log: Log = ["start"]


class AsStruct(msgspec.Struct):
    log: Log = msgspec.field(default_factory=lambda: ["start"])


@dataclasses.dataclass
class AsDataclass:
    log: Log = dataclasses.field(default_factory=lambda: ["start"])


class AsModel(pydantic.BaseModel):
    log: Log = ["start"]


@pytest.mark.parametrize("schema", [AsClass, AsDict, AsStruct, AsDataclass, AsModel])
async def test_defaults_are_fresh_and_reducers_apply(schema):
    hook = before_agent(lambda state, run: {"log": ["hook"], "free": 1}, state_schema=schema)
    agent = scripted("a", "b", "c", middleware=[hook])
    assert (await agent.run("go")).state["log"] == ["start", "hook"]
    await agent.run("go", thread_id="t")
    state = (await agent.run("go", thread_id="t")).state
    assert (state["log"], state["free"]) == (["start", "hook", "hook"], 1)


def test_schemas_must_agree():
    class Other:
        log: int

    with pytest.raises(MiddlewareError, match="AsClass and Other"):
        hook = before_agent(lambda state, run: None, state_schema=Other)
        scripted(state_schema=AsClass, middleware=[hook])


@pytest.mark.parametrize("thread_id", [None, "t"])
async def test_parallel_updates_merge_in_call_order(thread_id):
    second_done = anyio.Event()

    async def note(text: str, run: Run):
        if text == "a":
            await second_done.wait()
        run.update(log=[text], last=text, append=[UserMessage(f"from {text}")])
        second_done.set()
        return run.state["log"]

    calls = [call("note", "1", text="a"), call("note", "2", text="b")]
    agent = scripted(calls, "ok", tools=[note], state_schema=AsClass)
    result = await agent.run("go", thread_id=thread_id)
    assert (result.state["log"], result.state["last"]) == (["start", "a", "b"], "b")
    assert texts(result.messages[2:6]) == ['["start","a"]', '["start","b"]', "from a", "from b"]


async def test_a_failed_attempt_changes_no_state():
    failures = [KeyError()]

    async def note(run: Run):
        run.update(log=["tool"])
        if failures:
            raise failures.pop()

    @wrap_tool_call
    async def retry(request):
        request.run.update(log=["hook"])
        try:
            yield request
        except KeyError:
            yield request

    agent = scripted(call("note"), "ok", tools=[note], middleware=[retry], state_schema=AsClass)
    assert (await agent.run("go")).state["log"] == ["start", "hook", "tool"]


async def test_a_tool_can_end_the_run():
    async def stop(run: Run):
        run.update(jump_to="end", append=[AssistantMessage("stopped")])

    assert (await scripted(call("stop"), tools=[stop]).run("go")).output == "stopped"


@pytest.mark.parametrize(
    "mutate", [lambda s: s.update(a=1), lambda s: s["messages"].append(UserMessage("x"))]
)
async def test_mutation_is_refused_with_the_remedy(mutate):
    with pytest.raises(StateError, match="read-only"):
        await scripted(middleware=[before_model(lambda state, run: mutate(state))]).run("go")


async def test_the_tools_that_requests_share_cannot_be_changed():
    @wrap_model_call
    async def hide(request):
        with pytest.raises(MiddlewareError, match=r"request\.replace\(tools="):
            request.tools.clear()
        yield request.replace(tools=[*request.tools])

    agent = scripted("Done.", tools=[echo], middleware=[hide])
    await agent.run("go")
    assert agent.model.requests[0].tools == [echo]


@pytest.mark.parametrize(
    ("change", "history"),
    [
        (lambda old: old[-1:], ["c"]),
        (lambda old: [SystemMessage("summary"), old[-1]], ["summary", "c"]),
        (lambda old: [m.replace(content=m.text.upper()) for m in old], ["A", "B", "C"]),
        (lambda old: [], []),
    ],
)
async def test_messages_replaces_the_history(change, history):
    agent = scripted(
        "ok", middleware=[before_model(lambda s, r: {"messages": change(s["messages"])})]
    )
    await agent.run(["a", AssistantMessage("b"), "c"], thread_id="t")
    assert texts(await agent.history("t")) == [*history, "ok"]


async def test_messages_used_as_append_is_refused():
    hook = before_model(lambda state, run: {"messages": [AssistantMessage("Limit reached")]})
    with pytest.raises(MiddlewareError, match='"append"'):
        await scripted(middleware=[hook]).run("go")


@pytest.mark.parametrize("seed", range(4))
async def test_no_hook_can_make_the_model_see_an_invalid_history(seed):
    rng = random.Random(seed)

    def mangle(messages):
        kept = [m for m in messages[:-1] for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        if rng.random() < 0.3:
            rng.shuffle(kept)
        return [*kept, *messages[-1:]]

    @wrap_model_call
    async def in_request(request):
        yield request.replace(messages=mangle(request.messages))

    def model(request):
        assert_valid(request.messages)
        calls = [call("echo", rng.choice("abc"), text="x") for _ in range(rng.randint(1, 3))]
        return calls if request.run.step < 15 else "ok"

    in_state = before_model(lambda state, run: {"messages": mangle(state["messages"])})
    agent = Agent(FunctionModel(model), tools=[echo], middleware=[in_state, in_request])
    result = await agent.run("go", thread_id="t")
    assert_valid(result.messages)
    assert await agent.history("t") == result.messages


async def test_an_open_call_in_the_input_is_closed_as_unknown():
    agent = scripted("ok")
    await agent.run(["a", AssistantMessage("", [call("pay")]), "b"])
    (filler,) = results(agent.model.requests[0].messages)
    assert filler.is_error
    assert "outcome unknown" in filler.text


@pytest.mark.parametrize("value", [object(), {1, 2}, datetime.date.today(), float("nan"), {1: 2}])
async def test_what_cannot_be_stored_fails_at_once_by_name(value):
    agent = scripted("ok", middleware=[before_agent(lambda state, run: {"odd": value})])
    with pytest.raises(StateError, match="'odd' cannot be stored"):
        await agent.run("go", thread_id="t")
    assert (await agent.run("go")).state["odd"] is value


async def test_declared_types_come_back_from_the_store():
    class Schema:
        days: set[datetime.date]
        model: AsModel

    given = {"days": {datetime.date(2026, 1, 2)}, "model": AsModel(log=["x"])}
    agent = scripted("a", "b", state_schema=Schema)
    await agent.run("go", thread_id="t", state=given)
    for state in (await agent.state("t"), (await agent.run("go", thread_id="t")).state):
        assert {key: state[key] for key in given} == given


@dataclasses.dataclass
class Caller:
    user: str


@pytest.mark.parametrize("context", [Caller("u-17"), {"user": "u-17"}])
async def test_the_context_is_checked_and_never_stored(context):
    prompt = dynamic_prompt(lambda request: f"For {request.run.context.user}.")
    agent = scripted("ok", middleware=[prompt], context_schema=Caller)
    await agent.run("go", thread_id="t", context=context)
    assert agent.model.requests[0].system_prompt == "For u-17."
    assert b"u-17" not in b"".join((await agent.store.read("t"))[1])
    for wrong in (None, {"user": 3}, "u-17"):
        with pytest.raises(ContextError, match="Caller"):
            await agent.run("go", context=wrong)


async def test_input_in_openai_form():
    function = {"name": "echo", "arguments": '{"text": "a"}'}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    result = await scripted("ok").run(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "See"}, picture]},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "function": function}],
            },
            {"role": "tool", "content": "a", "tool_call_id": "1"},
        ]
    )
    assert result.messages[:4] == [
        SystemMessage("Be brief."),
        UserMessage(["See", Image("data:image/png;base64,AA==")]),
        AssistantMessage("", [ToolCall("1", "echo", {"text": "a"})]),
        ToolMessage("a", "1"),
    ]


@pytest.mark.parametrize(
    ("input", "remedy"),
    [
        (None, "Pass a string"),
        ([], "resume"),
        ({"messages": ["hi"]}, "list under"),
        ({"role": "user"}, "lacks 'content'"),
        ({"role": "robot", "content": "hi"}, "Use user"),
        ({"role": "user", "content": 3}, "wrong type"),
    ],
)
async def test_bad_input(input, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        await scripted().run(input)


async def test_a_trim_after_the_run_leaves_a_valid_thread():
    @wrap_agent
    async def trim(request):
        yield request
        request.run.update(messages=request.state["messages"][-2:])

    agent = scripted(call("echo", text="a"), "one", "two", tools=[echo], middleware=[trim])
    await agent.run("go", thread_id="t")
    await agent.run("again", thread_id="t")
    assert texts(agent.model.requests[-1].messages) == ["one", "again"]


async def test_a_trim_to_results_alone_keeps_their_call():
    trim = before_model(lambda state, run: {"messages": state["messages"][-2:]})
    calls = [call("echo", str(n), text=str(n)) for n in range(3)]
    agent = scripted(calls, "done", tools=[echo], middleware=[trim])
    await agent.run("go")
    assert texts(agent.model.requests[-1].messages) == ["", "0", "1", "2"]
