"""Streams that the recordings lack: the servers' quirks, and Bedrock's binary events."""

import base64
import json
import threading

import pytest
from botocore.eventstream import EventStreamBuffer

from enfold import (
    Agent,
    ModelRequest,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    TransportError,
    Usage,
    UserMessage,
)
from enfold.models._common.sse import SSEParser
from enfold.models._openai.chat_reply import ChatDecoder
from support.http_server import CUT, HANG, sse
from support.wire import (
    Chunks,
    aws_frame,
    aws_stream,
    joined_calls,
    model_for,
    reply,
    sdk_complaints,
)

pytestmark = pytest.mark.anyio


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def decode(*deltas):
    decoder = ChatDecoder("m", "m")
    seen = [d for fields in deltas for d in decoder.feed(json.dumps(delta(**fields)).encode())]
    seen += decoder.flush()
    message = decoder.message()
    assert "".join(d.text for d in seen if isinstance(d, TextDelta)) == message.text
    return message


def test_sse_fields():
    data = b"\xef\xbb\xbfdata: a\ndata:b\nid: 1\n\n: note\n\n"
    data += b"event: x\ndata:  c\xe2\x80\xa8d\r\n\r\ndata: e"
    for size in (1, 2, 3, len(data)):
        parser = SSEParser()
        events = [e for at in range(0, len(data), size) for e in parser.feed(data[at : at + size])]
        assert [*events, *parser.close()] == [b"a\nb", b" c\xe2\x80\xa8d", b"e"]


@pytest.mark.parametrize(
    ("content", "reasoning", "text"),
    [
        ("\n<think>a < b</think>\n\n4 ", "a < b", "4 "),
        ("<think>cut </thi", "cut </thi", ""),
        ("<thin", "", "<thin"),
        (" \n", "", " \n"),
        ("Use <think> and </think>.", "", "Use <think> and </think>."),
    ],
)
def test_think_tags_split_anywhere(content, reasoning, text):
    for size in range(1, len(content) + 1):
        pieces = [{"content": content[at : at + size]} for at in range(0, len(content), size)]
        message = decode(*pieces)
        assert (message.reasoning, message.text) == (reasoning, text)


def piece(index=None, id=None, name=None, arguments=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return {"tool_calls": [call]}


A, B = '{"n": 1}', '{"n": 2}'


@pytest.mark.parametrize(
    "pieces",
    [
        [piece(0, "a", "f"), piece(1, "b", "g"), piece(1, None, None, B), piece(0, None, None, A)],
        [piece(0, "same", "f", A), piece(1, "same", "g", B)],
        [piece(0, "a", "f", A), piece(0, "b", "g", B)],
        [piece(0, "", "f", A), piece(0, "", "g"), piece(0, "", "", B)],
        [piece(None, None, "f", {"n": 1}), piece(None, None, "g", {"n": 2})],
        [piece(None, "a", "f"), piece(None, "b", "g", B), piece(None, "a", None, A)],
        [piece(0, "a", "f", A[:3]), piece(0, "a", "f", A[3:]), piece(1, "b", "g", B)],
        [piece(0, "a", "f", A[:3]), piece(0, "other", None, A[3:]), piece(1, "b", "g", B)],
    ],
    ids=[
        "interleaved",
        "one id",
        "one index",
        "one index, no id",
        "objects",
        "no index",
        "repeated name",
        "an id for each piece",
    ],
)
def test_parallel_calls_are_kept_apart(pieces):
    calls = decode(*pieces).tool_calls
    assert [(call.name, call.args) for call in calls] == [("f", {"n": 1}), ("g", {"n": 2})]
    assert all(call.id for call in calls)
    decoder = ChatDecoder("m", "m")
    deltas = [d for fields in pieces for d in decoder.feed(json.dumps(delta(**fields)).encode())]
    assert joined_calls(deltas) == [("f", {"n": 1}), ("g", {"n": 2})]


@pytest.mark.parametrize(
    ("text", "broken"), [("", None), ("null", None), ("[1]", "[1]"), ("{", "{")]
)
def test_arguments_that_are_not_an_object(text, broken):
    assert decode(piece(0, "a", "f", text)).tool_calls == (ToolCall("a", "f", {}, broken),)


async def test_deltas_arrive_before_the_stream_ends(server):
    seen = threading.Event()
    server.answer(sse(delta(content="a"), lambda: seen.wait(60), delta(content="b"), "[DONE]"))
    async with Agent(model_for("openai-chat", server.url, timeout=20)) as agent:
        for _ in range(2):
            async with agent.stream("Hi") as events:
                async for event in events:
                    if event == TextDelta("a"):
                        seen.set()
            assert events.result.output == "ab"


@pytest.mark.parametrize("ending", [CUT, HANG], ids=["cut", "hang"])
async def test_what_follows_the_last_event_does_not_matter(server, ending):
    server.answer(sse(delta(content="a"), "[DONE]", ending))
    assert (await model_for("openai-chat", server.url).ask("Hi")).text == "a"


async def test_leaving_a_stream_closes_its_connection(server):
    server.answer(sse(delta(content="a"), HANG))
    async with Agent(model_for("openai-chat", server.url)).stream("Hi") as events:
        async for _ in events:
            break
    assert server.wait_until_open(0)


def block(index, **delta):
    return aws_frame("contentBlockDelta", {"contentBlockIndex": index, "delta": delta, "p": "abc"})


def start(index, name):
    use = {"toolUse": {"toolUseId": name, "name": name}}
    return aws_frame("contentBlockStart", {"contentBlockIndex": index, "start": use})


CONVERSE = [
    aws_frame("messageStart", {"role": "assistant"}),
    block(0, reasoningContent={"text": "Let me "}),
    block(0, reasoningContent={"text": "see."}),
    block(0, reasoningContent={"signature": "SIGNED"}),
    aws_frame("contentBlockStop", {"contentBlockIndex": 0}),
    block(1, reasoningContent={"redactedContent": base64.b64encode(b"a").decode()}),
    block(1, reasoningContent={"redactedContent": base64.b64encode(b"b").decode()}),
    block(2, text="Tromsø "),
    block(2, text="it is."),
    start(3, "f"),
    start(4, "g"),
    block(3, toolUse={"input": A[:4]}),
    block(3, toolUse={"input": A[4:]}),
    aws_frame("messageStop", {"stopReason": "tool_use"}),
    aws_frame(
        "metadata", {"usage": {"inputTokens": 3, "outputTokens": 5, "cacheReadInputTokens": 7}}
    ),
]


async def converse(chunks):
    model = model_for("bedrock", "http://127.0.0.1:1")
    run = Chunks(chunks, aws_stream().headers)
    return await model.generate(ModelRequest(run, model, [UserMessage("Hi")]), None)


async def emitted(api, chunks, headers):
    model, deltas = model_for(api, "http://127.0.0.1:1"), []

    async def emit(delta):
        deltas.append(delta)

    await model.generate(ModelRequest(Chunks(chunks, headers), model, [UserMessage("Hi")]), emit)
    return deltas


async def test_bedrock_streams_arguments_as_they_come():
    deltas = await emitted("bedrock", CONVERSE, aws_stream().headers)
    assert [d for d in deltas if isinstance(d, ToolCallDelta) and d.text] == [
        ToolCallDelta(0, "f", "f", A[:4]),
        ToolCallDelta(0, "f", "f", A[4:]),
        ToolCallDelta(1, "g", "g", "{}"),
    ]


async def test_a_server_that_does_not_stream_gives_each_calls_arguments_whole(api):
    body = json.dumps(reply(api, calls=[("a", "f", {"n": 1}), ("b", "g", {})])).encode()
    deltas = await emitted(api, [body], {"content-type": "application/json"})
    assert deltas == [ToolCallDelta(0, "a", "f", '{"n":1}'), ToolCallDelta(1, "b", "g", "{}")]


def test_botocore_reads_these_frames():
    buffer = EventStreamBuffer()
    buffer.add_data(b"".join(CONVERSE))
    assert [event.headers[":event-type"] for event in buffer][-2:] == ["messageStop", "metadata"]


async def test_a_bedrock_stream_split_or_cut_anywhere():
    data = b"".join(CONVERSE)
    message = await converse([data])
    assert (message.text, message.reasoning) == ("Tromsø it is.", "Let me see.")
    assert message.tool_calls == (ToolCall("f", "f", {"n": 1}), ToolCall("g", "g"))
    assert message.usage == Usage(10, 5, 7)
    assert await converse([data[at : at + 1] for at in range(len(data))]) == message
    for end in [*range(0, len(data), 13), len(data) - len(CONVERSE[-1])]:
        with pytest.raises(TransportError):
            await converse([data[:end]])


async def test_a_bedrock_streams_reasoning_goes_back(server):
    server.answer(aws_stream(*CONVERSE[:9], *CONVERSE[-2:]))
    model = model_for("bedrock", server.url)
    await model.ask([UserMessage("Hi"), await model.ask("Hi"), UserMessage("More")])
    assert server.sent["messages"][1]["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "Let me see.", "signature": "SIGNED"}}},
        {"reasoningContent": {"redactedContent": base64.b64encode(b"ab").decode()}},
        {"text": "Tromsø it is."},
    ]
    assert sdk_complaints("bedrock", server.sent) is None


async def test_a_message_that_starts_again_keeps_nothing_of_the_first(server):
    def attempt(arguments):
        block = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": arguments}
        return (
            {"type": "message_start", "message": {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
        )

    server.answer(sse(*attempt('{"x": "a'), *attempt('{"x": "b"}'), {"type": "message_stop"}))
    message = await model_for("anthropic", server.url).ask("Hi")
    assert [call.args for call in message.tool_calls] == [{"x": "b"}]


async def test_output_tokens_include_the_reasoning_at_xai(server):
    usage = {"prompt_tokens": 12, "completion_tokens": 2, "total_tokens": 44}
    usage["completion_tokens_details"] = {"reasoning_tokens": 30}
    server.answer(sse({"choices": [{"delta": {"content": "Hi"}}], "usage": usage}, "[DONE]"))
    message = await model_for("openai-chat", server.url, "grok", provider="xai").ask("Hi")
    assert (message.usage.output_tokens, message.usage.total_tokens) == (32, 44)
