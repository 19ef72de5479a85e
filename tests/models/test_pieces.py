"""Streams as servers cut them: halves of characters, arguments sent twice, and think tags."""

import json
import random

import pytest

from enfold import (
    Agent,
    ModelRequest,
    ReasoningDelta,
    TextDelta,
    UserMessage,
    Withdrawn,
    transform_stream,
)
from support.http_server import sse
from support.wire import Chunks, aws_frame, aws_stream, joined_calls, model_for, reply

pytestmark = pytest.mark.anyio


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


def piece(arguments, index=0, id=None, name=None):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": id, "function": function}])


async def read(api, events, name="m"):
    """The reply that a stream makes, and its deltas."""
    answer = aws_stream(*events) if api == "bedrock" else sse(*events, "[DONE]")
    model, deltas = model_for(api, "http://127.0.0.1:1", name), []

    async def emit(delta):
        deltas.append(delta)

    request = ModelRequest(Chunks(answer.body, answer.headers), model, [UserMessage("Hi")])
    return await model.generate(request, emit), deltas


def shown(deltas, kind=TextDelta):
    return "".join(delta.text for delta in deltas if type(delta) is kind)


def text_stream(api, pieces, whole):
    if api == "openai-chat":
        return [delta(content=text) for text in pieces]
    if api == "openai-responses":
        events = [{"type": "response.output_text.delta", "delta": text} for text in pieces]
        return [*events, {"type": "response.completed", "response": reply(api, whole)}]
    if api == "anthropic":
        start = {"type": "content_block_start", "content_block": {"type": "text", "text": ""}}
        deltas = [{"type": "text_delta", "text": text} for text in pieces]
        events = [{"type": "content_block_delta", "delta": one} for one in deltas]
        return [start, *events, {"type": "message_stop"}]
    blocks = [{"contentBlockIndex": 0, "delta": {"text": text}} for text in pieces]
    end = {"stopReason": "end_turn", "usage": {}}
    return [aws_frame("event", payload) for payload in (*blocks, end)]


def utf16_pieces(text, size):
    data = text.encode("utf-16-le")
    cuts = range(0, len(data), 2 * size)
    return [data[at : at + 2 * size].decode("utf-16-le", "surrogatepass") for at in cuts]


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_text_cut_between_surrogates_arrives_whole(api, size):
    text = 'a😀😀 "𠮷" \\ud83d \\😀'
    message, deltas = await read(api, text_stream(api, utf16_pieces(text, size), text))
    assert message.text == shown(deltas) == text


async def test_interleaved_arguments_cut_between_surrogates_arrive_whole():
    events = [piece("", 0, "a", "f"), piece("", 1, "b", "f")]
    for first, second in zip(*(utf16_pieces(f'{{"x":"{c}"}}', 1) for c in "😀𠮷"), strict=True):
        events += [piece(first, 0), piece(second, 1)]
    message, _ = await read("openai-chat", events)
    assert [call.args for call in message.tool_calls] == [{"x": "😀"}, {"x": "𠮷"}]


async def test_a_half_that_stands_alone_does_not_fail_the_reply(api, server):
    server.answer(reply(api, "a\ud83db\ude00"))
    assert (await model_for(api, server.url).ask("Hi")).text == "a\ufffdb\ufffd"


ARGS = {"path": "a}{b", "options": {}, "n": 12}
WHOLE = json.dumps(ARGS)
PARTS = [WHOLE[:9], WHOLE[9:20], WHOLE[20:]]
START = piece("", 0, "a", "f")


def named(texts, id="a"):
    return [piece(text, 0, id, "f") for text in texts]


WAYS = {
    "all so far": [START, *(piece(WHOLE[:end]) for end in (1, 9, 20, None))],
    "all so far, named": named(WHOLE[:end] for end in (9, 20, None, None)),
    "again at the end": [START, *map(piece, [*PARTS, WHOLE])],
    "again, named": named([*PARTS, WHOLE]),
    "again, without spaces": [START, *map(piece, [*PARTS, WHOLE.replace(" ", "")])],
    "again, encoded twice": named([*PARTS, json.dumps(WHOLE)]),
    "again, in pieces": named([*PARTS, *PARTS]),
    "encoded twice": named([json.dumps(WHOLE)]),
    "empty first": [*named(["{}"]), *map(piece, PARTS)],
    "empty first, named": named(["{}", WHOLE]),
    "empty last": [START, *map(piece, [*PARTS, "{}"])],
    "closed each time": named(['{"path": "a"}', '{"path": "a}{b"}', WHOLE]),
    "a new id each time": [piece(text, 0, f"id{n}", "f") for n, text in enumerate(PARTS)],
    "a new index each time": [START, *(piece(text, n) for n, text in enumerate(PARTS, 1))],
    "an index only once": [START, *(piece(text, None) for text in PARTS)],
    "the name last": [*map(piece, PARTS), START],
    "a message, not a delta": [reply("openai-chat", calls=[("a", "f", ARGS)])],
}


@pytest.mark.parametrize("way", WAYS)
async def test_arguments_make_one_call(way):
    message, deltas = await read("openai-chat", WAYS[way])
    assert [(call.name, call.args) for call in message.tool_calls] == [("f", ARGS)]
    if "twice" not in way and way != "closed each time":
        assert joined_calls(deltas) == [("f", ARGS)]


async def test_ordinary_pieces_are_never_taken_for_a_repeat():
    rng = random.Random(0)
    for args in ({"a": {"a": {"a": {}}}}, {"a": [{}, {}], "b": '{}{"a":"\\'}, {}):
        text = json.dumps(args, separators=(",", ":"))
        for _ in range(30):
            cuts = sorted({0, *rng.choices(range(len(text)), k=rng.randrange(8))})
            texts = [text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
            message, deltas = await read("openai-chat", named(texts))
            assert [call.args for call in message.tool_calls] == [args], texts
            assert joined_calls(deltas) == [("f", args)], texts


async def test_what_is_ambiguous_stays_so():
    two = ['{"n": 1}', '{"n": 2}']
    [call] = (await read("openai-chat", [START, *map(piece, two)]))[0].tool_calls
    assert call.broken_args == "".join(two)
    for texts, id in [(two, "same"), ([two[0]] * 2, None)]:
        calls = (await read("openai-chat", named(texts, id)))[0].tool_calls
        assert [json.dumps(call.args) for call in calls] == texts


@pytest.mark.parametrize("kind", ["delta", "done"])
async def test_arguments_that_a_response_leaves_out_of_its_item(kind):
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": ""}
    field = "delta" if kind == "delta" else "arguments"
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": f"response.function_call_arguments.{kind}", "output_index": 0, field: WHOLE},
        {"type": "response.completed", "response": {"status": "completed", "output": [item]}},
    ]
    message, deltas = await read("openai-responses", events)
    assert [call.args for call in message.tool_calls] == [ARGS]
    assert joined_calls(deltas) == [("f", ARGS)]


def letters(text, reason="stop"):
    return [*(delta(content=letter) for letter in text), delta(reason)]


@pytest.mark.parametrize("name", ["m", "Qwen/QwQ-32B"])
@pytest.mark.parametrize("gap", ["\n</think>\n\n", "</think>", " </think>\n"])
async def test_reasoning_with_no_opening_tag(name, gap):
    message, deltas = await read("openai-chat", letters(f"a < b.{gap}Yes."), name)
    assert (message.reasoning.strip(), message.text) == ("a < b.", "Yes.")
    if name != "m":  # this model is known to begin by thinking, so none of that is shown as text
        assert (shown(deltas, ReasoningDelta), shown(deltas)) == (message.reasoning, "Yes.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m", "It ends with `</think>`, as a rule."),
        ("m", "The tag </think> ends it."),
        ("m", "Like so:\n```\nHm.\n</think>\nYes.\n```"),
        ("m", '{"sample": "Hm.</think>Yes."}'),
        ("m", "The answer.</think>"),
        ("gpt-5.2", "Hm.\n</think>\nYes."),
        ("deepseek-r1", "A server that hides the reasoning."),
    ],
)
async def test_other_text_stays_in_the_answer(name, text):
    message, deltas = await read("openai-chat", letters(text), name)
    assert (message.reasoning, message.text, shown(deltas)) == ("", text, text)


async def test_reasoning_that_is_cut_off_is_no_answer():
    message, deltas = await read("openai-chat", letters("Let me see", "length"), "deepseek-r1")
    assert (message.reasoning, message.text) == ("Let me see", "")
    assert TextDelta("") in deltas  # a sign of life, while it was held


async def test_nothing_is_held_if_the_server_splits_the_reasoning_off():
    events = [delta(reasoning_content="Hm."), *letters("Yes")]
    _, deltas = await read("openai-chat", events, "deepseek-r1")
    assert deltas == [ReasoningDelta("Hm."), *map(TextDelta, "Yes")]


@transform_stream
async def passing(deltas, run):
    async for one in deltas:
        yield one


@pytest.mark.parametrize("middleware", [[], [passing]])
async def test_reasoning_that_was_streamed_as_text_is_withdrawn(server, middleware):
    server.answer(sse(*letters("Hm.</think>Yes."), "[DONE]"))
    agent = Agent(model_for("openai-chat", server.url, "m"), middleware=middleware)
    async with agent.stream("Hi") as stream:
        events = [event async for event in stream]
    assert shown(events[events.index(Withdrawn()) :]) == stream.result.output == "Yes."
