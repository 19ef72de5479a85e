"""The order of hooks, and what jumps do to it."""

import json
from functools import partial

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Hook,
    Middleware,
    MiddlewareError,
    StepLimitError,
    ToolMessage,
    UserMessage,
    after_agent,
    after_model,
    before_agent,
    before_model,
    tool,
    transform_input,
    wrap_model_attempt,
    wrap_model_call,
)
from enfold.testing import FunctionModel
from support.agents import assert_valid, call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


class Recorder(Middleware):
    def __init__(self, name, log, behaviour):
        self.name, self._log, self._behaviour = name, log, dict(behaviour)

    def _node(self, hook):
        self._log.append(f"{self.name}.{hook}")
        return {"jump_to": self._behaviour.pop(f"{self.name}.{hook}", None)}

    def before_agent(self, state, run):
        return self._node("before_agent")

    async def before_model(self, state, run):
        return self._node("before_model")

    def after_model(self, state, run):
        return self._node("after_model")

    async def after_agent(self, state, run):
        return self._node("after_agent")

    async def _flow(self, hook, request):
        label = f"{self.name}.{hook}"
        behaviour = self._behaviour.get(label)
        self._log.append(f"{label}:enter")
        for attempts_left in (2, 1, 0):
            try:
                yield AssistantMessage("canned") if behaviour == "short" else request
            except Exception:
                if behaviour == "retry" and attempts_left:
                    continue
                if behaviour != "catch":
                    self._log.append(f"{label}:error")
                    raise
                yield ToolMessage("failed", is_error=True)
            break
        self._log.append(f"{label}:exit")


def in_form(form, *args):
    recorder = Recorder(*args)
    for name in ("wrap_model_call", "wrap_tool_call"):
        flow = partial(recorder._flow, name)
        setattr(recorder, name, Hook(recorder, name, flow).as_handler() if form == "h" else flow)
    return recorder


@pytest.mark.parametrize("thread_id", [None, "t"])
@pytest.mark.parametrize("forms", ["ggg", "hhh", "ghg"])
async def test_every_recorded_scenario(shared, forms, thread_id):
    scenarios = json.loads((shared / "hook-order.json").read_text())["scenarios"]
    assert len(scenarios) > 10
    for scenario in scenarios:
        assert await play(scenario, forms, thread_id) == (scenario["events"], scenario["raised"])


async def play(scenario, forms, thread_id):
    log, script = [], iter(scenario["model_script"])

    async def model(request):
        log.append("model")
        assert_valid(request.messages)
        step = next(script)
        if "raise" in step:
            raise RuntimeError
        return call(step["tool"], **step["args"]) if "tool" in step else step["text"]

    def get_weather(city: str):
        log.append("tool:get_weather")

    async def boom():
        log.append("tool:boom")
        raise ValueError

    @tool(return_direct=True)
    async def direct(n: int = 0):
        log.append("tool:direct")

    layers = [in_form(f, n, log, scenario["behaviour"]) for f, n in zip(forms, "ABC", strict=True)]
    agent = Agent(FunctionModel(model), tools=[get_weather, boom, direct], middleware=layers)
    try:
        assert_valid((await agent.run("go", thread_id=thread_id)).messages)
    except ValueError:
        return log, "ValueError"
    return log, None


def jump_once(decorator, target, **more):
    pending = [{"jump_to": target, **more}]
    return decorator(lambda state, run: pending.pop() if pending else None)


@pytest.mark.parametrize("target", ["end", "__end__"])
async def test_ending_before_the_model_gives_no_earlier_answer(target):
    agent = scripted("first")
    await agent.run("one", thread_id="t")
    result = await agent.run("two", thread_id="t", middleware=[jump_once(before_agent, target)])
    assert (result.output, texts(result.messages)) == ("", ["one", "first", "two"])


async def test_an_unknown_target_is_an_error_that_names_the_hook():
    @before_model
    def lost(state, run):
        return {"jump_to": "start"}

    with pytest.raises(MiddlewareError, match=r"lost\.before_model .*test_hook_order.py.*'start'"):
        await scripted("hi", middleware=[lost]).run("go")


async def test_a_jump_closes_the_calls_that_it_skips():
    agent = scripted(call("echo", text="a"), "ok", tools=[echo])
    result = await agent.run("go", middleware=[jump_once(after_model, "model")])
    assert [(r.text, r.is_error) for r in results(result.messages)] == [
        ("This call was not run.", True)
    ]


async def test_after_agent_reopens_the_loop():
    again = jump_once(after_agent, "model", append=[UserMessage("more")])
    result = await scripted("a", "b", middleware=[again]).run("go")
    assert texts(result.messages) == ["go", "a", "more", "b"]


@pytest.mark.parametrize("hook", [before_agent, before_model])
async def test_a_hook_can_send_its_own_call_to_the_tools(hook):
    own = jump_once(hook, "tools", append=[AssistantMessage("", [call("echo", text="a")])])
    result = await scripted("ok", tools=[echo], middleware=[own]).run("go", thread_id="t")
    assert texts(result.messages) == ["go", "", "a", "ok"]


@pytest.mark.parametrize("hook", [before_model, after_model, after_agent])
async def test_endless_jumps_meet_the_step_limit(hook):
    forever = hook(lambda state, run: {"jump_to": "model"})
    agent = Agent(FunctionModel(lambda request: "hi"), middleware=[forever], max_steps=5)
    with pytest.raises(StepLimitError, match="5 rounds"):
        await agent.run("go")


async def test_the_step_limit_counts_model_rounds():
    agent = scripted(*[call("echo", text="a")] * 9, tools=[echo], max_steps=3)
    with pytest.raises(StepLimitError):
        await agent.run("go")
    assert len(agent.model.requests) == 3


async def test_a_jump_never_skips_a_guard():
    @after_model(guard=True)
    def scrub(state, run):
        return {"messages": [*state["messages"][:-1], AssistantMessage("clean")]}

    agent = scripted("secret", middleware=[scrub, jump_once(after_model, "end")])
    assert (await agent.run("go")).output == "clean"


async def test_a_call_that_a_hook_answered_is_not_run():
    @after_model
    def refuse(state, run):
        if state["messages"][-1].tool_calls:
            return {"append": [ToolMessage("no", "2", is_error=True)]}
        return None

    calls = [call("echo", "1", text="a"), call("echo", "2", text="b")]
    result = await scripted(calls, "ok", tools=[echo], middleware=[refuse]).run("go")
    assert texts(results(result.messages)) == ["a", "no"]


async def test_attempt_hooks_are_innermost_and_see_side_calls():
    seen = []

    @wrap_model_attempt
    async def watch(request):
        seen.append(request.purpose)
        yield request

    @wrap_model_call
    async def twice(request):
        await request.model.ask("aside")
        yield request
        yield request

    await scripted("a", "b", "c", middleware=[watch, twice]).run("go")
    assert seen == ["aside", "reply", "reply"]


async def test_input_is_transformed_before_any_hook_or_the_store():
    seen = []
    hide = transform_input(lambda messages, run: [UserMessage("hidden")])
    look = before_agent(lambda state, run: seen.extend(texts(state["messages"])))
    agent = scripted("ok", middleware=[look, hide])
    await agent.run("secret", thread_id="t")
    assert seen == ["hidden"]
    assert texts(await agent.threads.originals("t")) == ["hidden", "ok"]


async def test_a_turn_that_the_provider_paused_goes_on():
    result = await scripted(AssistantMessage("so far", finish_reason="paused"), "end").run("go")
    assert texts(result.messages) == ["go", "so far", "end"]
