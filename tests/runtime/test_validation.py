"""Middleware that cannot work are refused when the agent is built."""

import pytest

from enfold import (
    Middleware,
    MiddlewareError,
    after_model,
    before_model,
    dynamic_prompt,
    tool,
    transform_stream,
    wrap_model_call,
    wrap_tool_call,
)
from support.agents import echo, scripted

HERE = r"test_validation\.py:\d+"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("befor_model", "before_model"),
        ("beforeModel", "before_model"),
        ("abefore_model", "before_model"),
        ("awrap_tool_call", "wrap_tool_call"),
        ("wrap_model", "wrap_model_call"),
        ("after_tool", "after_"),
        ("modify_model_request", "wrap_model_call"),
    ],
)
def test_a_misspelt_hook(name, meant):
    mine = type("Mine", (Middleware,), {name: lambda self, state, run: None})
    with pytest.raises(MiddlewareError, match=rf"Mine\.{name} .*{HERE}.*Did you mean {meant}"):
        scripted(middleware=[mine()])


def sync_wrap(request, handler): ...
def sync_generator(request):
    yield request


async def no_yield(request): ...
async def both_forms(request, handler):
    yield request


def one_argument(state): ...
async def yielding_node(state, run):
    yield


@pytest.mark.parametrize(
    ("middleware", "remedy"),
    [
        (wrap_model_call(sync_wrap), "async def"),
        (wrap_tool_call(sync_generator), "async def"),
        (wrap_model_call(no_yield), r"\(request, handler\), or `yield request`"),
        (wrap_model_call(both_forms), r"Make it take \(request\)"),
        (before_model(one_argument), r"Make it take \(state, run\)"),
        (after_model(yielding_node), "Use `return`"),
        (transform_stream(sync_wrap), "async generator"),
        (no_yield, "Decorate it"),
    ],
)
def test_a_hook_of_the_wrong_shape(middleware, remedy):
    with pytest.raises(MiddlewareError, match=f"{HERE}.*{remedy}"):
        scripted(middleware=[middleware])


def test_a_prompt_function_of_the_wrong_shape():
    with pytest.raises(MiddlewareError, match=rf"{HERE}.*Make it take \(request\)"):
        dynamic_prompt(sync_wrap)


class Helpful(Middleware):
    def before_model(self, state, run): ...
    def report(self): ...
    def _before_anything(self): ...


def test_a_class_an_empty_middleware_and_a_missing_list():
    with pytest.raises(MiddlewareError, match=r"Pass Helpful\(\)"):
        scripted(middleware=[Helpful])
    with pytest.raises(MiddlewareError, match="would do nothing"):
        scripted(middleware=[Middleware()])
    with pytest.raises(MiddlewareError, match="is a list"):
        scripted(middleware=Helpful())


def test_a_clash_of_tool_names():
    class Brings(Middleware):
        tools = [tool(one_argument, name="echo")]

    with pytest.raises(MiddlewareError, match=rf"'echo'.*agents.py.*Brings .*{HERE}.*Rename"):
        scripted(tools=[echo], middleware=[Brings()])


def test_hooks_that_a_model_would_never_run():
    for middleware in (Helpful(), wrap_tool_call(passing)):
        with pytest.raises(MiddlewareError, match="on the agent"):
            scripted().model.with_middleware(middleware)


async def passing(request):
    yield request


def test_explain_shows_the_order():
    first, second = (after_model(lambda state, run: None, name=name) for name in "AB")
    text = scripted(tools=[echo], middleware=[first, wrap_model_call(passing), second]).explain()
    words = [w for w in text.split() if w in ("A", "B", "passing", "after_model", "echo")]
    assert words == ["echo", "passing", "after_model", "B", "A"]


def test_an_agent_is_immutable():
    agent = scripted(middleware=[Helpful(), Helpful()])
    with pytest.raises(AttributeError, match="replace"):
        agent.max_steps = 3
    assert (agent.replace(max_steps=3).max_steps, agent.max_steps) == (3, 100)
