"""Real LangChain integrations, against a scripted server."""

import pickle

import anyio
import msgspec
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    ContextOverflowError,
    EnfoldError,
    File,
    Image,
    QuotaError,
    RateLimitError,
    ReasoningDelta,
    RefusalError,
    RejectedError,
    ServerError,
    ToolCallDelta,
    TransportError,
    Usage,
    UserMessage,
    task_group,
    tool,
)
from enfold.models import LangChainModel
from support.http_server import CUT, HANG, Answer, Server, sse
from support.wire import joined_calls, reply, sdk_complaints

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend(asyncio_backend):
    return asyncio_backend


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with Server() as server:
        yield server


@pytest.fixture
async def openai(server):
    model = ChatOpenAI(model="gpt-4o", base_url=server.url, api_key="key", max_retries=0)
    yield model
    await model.root_async_client.close()


@pytest.fixture
async def claude(server):
    model = ChatAnthropic(model="claude-sonnet-4-5", base_url=server.url, api_key="key")
    yield model
    await model._async_client.close()


@tool
async def weather(city: str) -> str:
    """Today's weather."""
    return f"fog in {city}"


def whole(reason="stop", **message):
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", **message}}
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    return {"choices": [choice], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 4}}}


def chunk(reason=None, **delta):
    delta = {"role": "assistant", **delta}
    return {"choices": [{"index": 0, "finish_reason": reason, "delta": delta}]}


def calling(name, arguments):
    function = {"name": name, "arguments": arguments}
    return [{"index": 0, "id": "c1", "type": "function", "function": function}]


async def streamed(agent, prompt, **options):
    async with agent.stream(prompt, **options) as events:
        return [event async for event in events], events.result


async def test_a_tool_calling_run(server, openai):
    server.answer(whole(tool_calls=calling("weather", '{"city":"Oslo"}')), whole(content="Fog."))
    agent = Agent(openai, tools=[weather], system_prompt="Be brief.")
    result = await agent.run([UserMessage(["Here?", Image.from_bytes(b"x", "image/png")])])
    assert (result.output, result.usage) == ("Fog.", Usage(20, 4, 8))
    assert result.messages[-1].model == "langchain:gpt-4o"
    system, user, assistant, answer = server.sent["messages"]
    assert system["content"] == "Be brief."
    assert user["content"][1]["image_url"]["url"] == "data:image/png;base64,eA=="
    assert assistant["tool_calls"][0]["id"] == answer["tool_call_id"] == "c1"
    assert answer["content"] == "fog in Oslo"
    assert server.sent["tools"][0]["function"]["parameters"] == weather.parameters


async def test_a_cut_off_reply_is_marked(server, openai, claude):
    calls = calling("weather", '{"city":"Os')
    server.answer(whole("length", tool_calls=calls))
    assert (await LangChainModel(openai).ask("Oslo?")).finish_reason == "length"
    server.answer(sse(chunk(content="Fo"), chunk("length"), chunk("length"), "[DONE]"))
    assert (await streamed(Agent(openai), "Oslo?"))[1].stop_reason == "length"

    text = [{"type": "output_text", "text": "Fo", "annotations": []}]
    item = {"type": "message", "id": "m", "role": "assistant", "content": text}
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    server.answer({"id": "r", "object": "response", "model": "m", "output": [item], **ending})
    responses = openai.model_copy(update={"use_responses_api": True})
    assert (await LangChainModel(responses).ask("Oslo?")).finish_reason == "length"

    message = {"id": "m", "role": "assistant", "content": [{"type": "text", "text": "Fo"}]}
    usage = {"input_tokens": 1, "output_tokens": 1}
    server.answer(message | {"usage": usage, "stop_reason": "model_context_window_exceeded"})
    assert (await LangChainModel(claude).ask("Oslo?")).finish_reason == "length"


async def test_a_repeated_call_id_is_made_unique(server, openai):
    call = whole(tool_calls=calling("weather", '{"city":"Oslo"}'))
    server.answer(call, call, whole(content="Fog."))
    await Agent(openai, tools=[weather]).run("Oslo?")
    _, _, first, again, second = server.sent["messages"]
    assert first["tool_call_id"] != second["tool_call_id"] == again["tool_calls"][0]["id"]


async def test_arguments_cut_off_in_a_stream_are_not_guessed(server, openai):
    cut = chunk(tool_calls=calling("weather", '{"city":"Os'))
    server.answer(sse(cut, chunk("length"), "[DONE]"))
    _, result = await streamed(Agent(openai, tools=[weather]), "Oslo?")
    assert result.stop_reason == "length"
    assert result.messages[1].tool_calls[0].broken_args == '{"city":"Os'
    assert result.messages[2].is_error


async def test_structured_output_and_settings(server, openai):
    class Sum(msgspec.Struct):
        total: int

    server.answer(whole(tool_calls=calling("final_answer", '{"total":3}')))
    assert (await Agent(openai, output_type=Sum).run("1+2")).output == Sum(3)
    server.answer(whole(content="hi"))
    await LangChainModel(openai).ask("hi", settings={"temperature": 0.25})
    assert server.sent["temperature"] == 0.25


def failure(status, code, **headers):
    body = {"error": {"message": code, "code": code}}
    return Answer(body, status, {"content-type": "application/json", **headers})


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (failure(401, "invalid_api_key"), AuthError),
        (failure(429, "insufficient_quota"), QuotaError),
        (failure(429, "rate_limit_exceeded", **{"retry-after": "7"}), RateLimitError),
        (failure(400, "context_length_exceeded"), ContextOverflowError),
        (failure(503, "overloaded"), ServerError),
        (whole(refusal="No."), RefusalError),
        (CUT, TransportError),
    ],
)
async def test_failures_join_the_family(server, openai, answer, kind):
    server.answer(answer)
    with pytest.raises(kind) as caught:
        await Agent(openai).run("hi")
    assert caught.value.model == "langchain:gpt-4o"
    assert caught.value.retry_after == (7 if kind is RateLimitError else None)


async def test_a_stream_cut_short_is_a_transport_error(server, openai):
    server.answer(sse(chunk(content="So"), CUT))
    with pytest.raises(TransportError):
        await streamed(Agent(openai), "hi")


async def test_cancelling_a_stream_closes_its_connection(server, openai):
    server.answer(sse(chunk(content="So"), HANG))
    async with task_group() as group:
        group.start_soon(streamed, Agent(openai), "hi")
        await anyio.to_thread.run_sync(server.hanging.wait, 30)
        group.cancel_scope.cancel()
    assert await anyio.to_thread.run_sync(server.wait_until_open, 0)


def claude_stream(reason, *blocks):
    usage = {"input_tokens": 5, "output_tokens": 1}
    message = {"id": "m", "model": "claude", "role": "assistant", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
    events.append({"type": "message_stop"})
    lines = (
        b"event: %s\ndata: %s\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events
    )
    return sse(*lines)


async def test_a_signature_goes_back_to_its_own_provider_only(server, claude, openai):
    thinking = (
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Look it up."},
        {"type": "signature_delta", "signature": "SIGNED"},
    )
    use = (
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {}},
        {"type": "input_json_delta", "partial_json": '{"city":"Oslo"}'},
    )
    text = ({"type": "text", "text": ""}, {"type": "text_delta", "text": "Fog."})
    server.answer(claude_stream("tool_use", thinking, use), claude_stream("end_turn", text))
    agent = Agent(claude, tools=[weather])
    events, result = await streamed(agent, "Oslo?", thread_id="t")
    assert ReasoningDelta("Look it up.") in events
    assert result.output == "Fog."
    assert server.sent["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Look it up.", "signature": "SIGNED"},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    private = repr(result.messages[1].private)
    assert "Oslo" not in private  # or what a guard redacts would live on here
    assert "Look it up" not in private

    await streamed(agent, "Sure?", thread_id="t")
    assert b"SIGNED" in server.requests[-1].data
    server.answer(whole(content="Yes."))
    await agent.replace(model=openai).run("Sure?", thread_id="t")
    assert b"SIGNED" not in server.requests[-1].data


async def test_a_model_without_tools_pickles_and_says_what_it_lacks():
    model = pickle.loads(pickle.dumps(LangChainModel(FakeListChatModel(responses=["hello"]))))
    assert (await streamed(Agent(model), "hi"))[1].output == "hello"
    with pytest.raises(BadRequestError, match="bind_tools"):
        await Agent(model, tools=[weather]).run("hi")


def test_trio_gets_a_clear_error():
    with pytest.raises(EnfoldError, match="asyncio only"):
        Agent(FakeListChatModel(responses=["hello"])).run_sync("hi", backend="trio")


async def test_arguments_stream_in_pieces(server, openai):
    def piece(index, arguments, **head):
        function = {"arguments": arguments} | ({"name": "weather"} if head else {})
        return chunk(tool_calls=[{"index": index, "function": function, **head}])

    pieces = piece(0, '{"city":', id="a"), piece(1, "", id="b"), piece(0, '"Oslo"}')
    server.answer(
        sse(*pieces, chunk("tool_calls"), "[DONE]"), sse(chunk("stop", content="Fog."), "[DONE]")
    )
    async with Agent(openai, tools=[weather]).stream("Hi") as stream:
        deltas = [event async for event in stream if isinstance(event, ToolCallDelta)]
    assert joined_calls(deltas) == [("weather", {"city": "Oslo"}), ("weather", {})]
    assert [d.text for d in deltas if d.id == "a" and d.text] == ['{"city":', '"Oslo"}']


async def test_files_reach_the_provider(server, openai, claude):
    pdf = File.from_bytes(b"%PDF-1.7", "application/pdf", name="q3.pdf")

    @langchain_tool
    def fetch() -> list:
        """Get the report."""
        return [{"type": "file", "base64": pdf.base64, "mime_type": "application/pdf"}]

    server.answer(
        whole(
            "tool_calls",
            content="",
            tool_calls=[
                {"id": "a", "type": "function", "function": {"name": "fetch", "arguments": "{}"}}
            ],
        ),
        whole(content="Read."),
    )
    result = await Agent(openai, tools=[fetch]).run(["Compare.", pdf])
    assert result.messages[2].content == (pdf.replace(name=""),)
    assert sdk_complaints("openai-chat", server.sent) is None
    names = [m["content"][-1]["file"]["filename"] for m in server.sent["messages"][::3]]
    assert names == ["q3.pdf", "document.pdf"]

    usage = {"input_tokens": 1, "output_tokens": 1}
    server.answer(reply("anthropic", "Read.") | {"role": "assistant", "usage": usage})
    await Agent(claude).run(["Read.", pdf])
    assert server.sent["messages"][0]["content"][1]["source"]["data"] == pdf.base64
    openai.profile = {"image_inputs": False}
    with pytest.raises(RejectedError, match="application/pdf"):
        await Agent(openai).run(["Read.", pdf])
