"""LangServe's own client, against a real server."""

import asyncio
import warnings
from dataclasses import dataclass
from functools import reduce
from operator import add

import httpx
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from enfold import Agent, ServerError, wrap_model_call
from enfold.testing import FunctionModel, ScriptedModel

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from langserve import RemoteRunnable


@pytest.fixture
def remote(serve):
    made = []

    def connect(served, **options):
        settings = {"verify": False, "client_kwargs": {"trust_env": False}}
        made.append(RemoteRunnable(str(serve(served, **options).base_url), **settings))
        return made[-1]

    yield connect
    for one in made:
        one.sync_client.close()


def in_loop(runnable, work):
    async def main():
        async with runnable.async_client:
            return await work()

    return asyncio.run(main())


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def test_invoke_batch_and_stream(remote, agent, both_servers):
    chain = remote(agent)
    answer = chain.invoke("weather")
    assert isinstance(answer, AIMessage)
    assert (answer.content, answer.usage_metadata["total_tokens"]) == ("Result: Rain in Oslo", 26)
    history = [HumanMessage("a"), AIMessage("b"), HumanMessage("c")]
    assert chain.invoke(history).content == chain.invoke({"messages": history}).content == "3: c"
    assert [one.content for one in chain.batch(["x", "y"])] == ["1: x", "1: y"]
    chunks = [*chain.stream("one\u2028two\x85 three")]
    whole = reduce(add, chunks)
    assert len(chunks) > 3
    assert whole.content == "1: one\u2028two\x85 three"
    assert (whole.usage_metadata["input_tokens"], whole.response_metadata["status"]) == (10, "done")


def test_async_forms_and_events(remote, agent, both_servers):
    chain = remote(agent)

    async def work():
        assert (await chain.ainvoke("x")).content == "1: x"
        assert [one.content for one in await chain.abatch(["x", "y"])] == ["1: x", "1: y"]
        assert "".join([one.content async for one in chain.astream("x")]) == "1: x"
        tools = chain.astream_events("weather", version="v2", include_types=["tool"])
        assert [one["event"] async for one in tools] == ["on_tool_start", "on_tool_end"]
        return [one async for one in chain.astream_events("weather", version="v2")]

    events = in_loop(chain, work)
    steps = [(one["event"], one["name"]) for one in events if "stream" not in one["event"]]
    model = [("on_chat_model_start", "model"), ("on_chat_model_end", "model")]
    tool = [("on_tool_start", "weather"), ("on_tool_end", "weather")]
    assert steps == [("on_chain_start", "/a"), *model, *tool, *model, ("on_chain_end", "/a")]
    result = next(one for one in events if one["event"] == "on_tool_end")
    assert isinstance(result["data"]["output"], ToolMessage)
    assert result["parent_ids"] == [events[0]["run_id"]]
    pieces = [one["data"]["chunk"] for one in events if one["event"] == "on_chat_model_stream"]
    assert reduce(add, pieces).content == events[-1]["data"]["output"].content


def test_threads_and_pauses(remote, agent):
    chain = remote(agent)
    assert [one.content for one in chain.batch([*"abc"], on("t"))] == ["1: a", "3: b", "5: c"]
    assert [one.content for one in chain.batch([*"de"], [on("t"), on(7)])] == ["7: d", "1: e"]
    for paused in chain.invoke("pay", on("p")), reduce(add, chain.stream("pay", on("q"))):
        assert paused.response_metadata["status"] == "paused"
        assert paused.additional_kwargs["interrupts"][0]["payload"]["args"] == {"amount": 5}


def test_a_failed_stream_raises(remote, agent, both_servers):
    with pytest.raises(httpx.HTTPStatusError, match=r"^Internal Server Error$"):
        [*remote(agent).stream("fail")]


def test_structured_output(remote):
    @dataclass
    class City:
        name: str

    chain = remote(Agent(FunctionModel(lambda request: '{"name": "Oslo"}'), output_type=City))
    for answer in chain.invoke("x"), reduce(add, chain.stream("x")):
        assert answer.additional_kwargs["parsed"] == {"name": "Oslo"}
        assert answer.content == '{"name":"Oslo"}'


def test_text_that_a_retry_takes_back_is_marked(remote):
    script = ScriptedModel([ServerError(), "Right"])

    async def model(request):
        yield "Wrong" if not script.requests else ""
        yield script.function(request)

    @wrap_model_call
    async def retry(request):
        try:
            yield request
        except ServerError:
            yield request

    whole = reduce(add, remote(Agent(FunctionModel(model), middleware=[retry])).stream("x"))
    assert whole.content == "Wrong\n\n[The text above was withdrawn.]\n\nRight"


def test_a_function(remote, both_servers):
    async def total(a: int, b: int = 1) -> dict[str, int]:
        return {"sum": a + b}

    chain = remote(total)
    assert chain.invoke({"a": 1, "b": 2}) == {"sum": 3}
    assert chain.batch([{"a": 1}, {"a": 2}]) == [{"sum": 2}, {"sum": 3}]
    assert [*chain.stream({"a": 4})] == [{"sum": 5}]
    with pytest.raises(httpx.HTTPStatusError, match="422"):
        chain.invoke({"a": "one"})
