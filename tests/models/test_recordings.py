"""Recorded replies of real providers give what their SDKs make of them."""

import json
import random

import pytest

from enfold._api.requests import ModelRequest
from enfold.errors import BadReplyError, BadRequestError, ModelError, RateLimitError, TransportError
from enfold.events import ReasoningDelta, TextDelta, ToolCallDelta
from enfold.messages import Usage, UserMessage
from support.wire import Chunks, joined_calls, model_for, recording, replay

pytestmark = pytest.mark.anyio


def recordings(shared, api, *, streams=False):
    found = {path.stem: json.loads(path.read_text()) for path in (shared / "wire" / api).iterdir()}
    assert len(found) >= 7
    return {k: v for k, v in found.items() if not streams or (v["stream"] and v["status"] == 200)}


def summary(message):
    return {
        "text": message.text,
        "tool_calls": [{"name": call.name, "args": call.args} for call in message.tool_calls],
        "input_tokens": message.usage.input_tokens,
        "output_tokens": message.usage.output_tokens,
    }


async def streamed(recorded, chunks, deltas=None):
    model = model_for(recorded["api"], "http://127.0.0.1:1", "any")
    deltas = [] if deltas is None else deltas

    async def emit(delta):
        deltas.append(delta)

    run = Chunks(chunks, recorded["headers"], recorded["status"])
    message = await model.generate(ModelRequest(run, model, [UserMessage("Hi")]), emit)
    assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == message.text
    assert "".join(d.text for d in deltas if isinstance(d, ReasoningDelta)) == message.reasoning
    assert joined_calls(deltas) == [(call.name, call.args) for call in message.tool_calls]
    assert all(call.id for call in message.tool_calls)
    return message


async def outcome(call):
    try:
        return summary(await call)
    except ModelError:
        return {"error": True}


async def test_every_recording_over_http(shared, api, server):
    for name, recorded in recordings(shared, api).items():
        server.answer(replay(recorded))
        assert await outcome(model_for(api, server.url, "any").ask("Hi")) == recorded["expect"], (
            name
        )


async def test_every_recording_split_anywhere(shared, api):
    rng = random.Random(0)
    for name, recorded in recordings(shared, api).items():
        body = recorded["body"].encode()
        endings = (b"\n", b"\r\n", b"\r") if recorded["stream"] else (b"\n",)
        for data in (body.replace(b"\n", ending) for ending in endings):
            cuts = sorted(rng.sample(range(len(data)), len(data) // 40))
            for edges in ([0], range(len(data)), [0, *cuts]):
                chunks = [data[a:b] for a, b in zip(edges, [*edges[1:], None], strict=True)]
                assert await outcome(streamed(recorded, chunks)) == recorded["expect"], name


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_recorded_arguments_come_in_pieces(shared, api):
    pieces = calls = 0
    for recorded in recordings(shared, api, streams=True).values():
        if recorded["expect"].get("tool_calls"):
            deltas = []
            calls += len((await streamed(recorded, [recorded["body"].encode()], deltas)).tool_calls)
            pieces += sum(isinstance(d, ToolCallDelta) and bool(d.text) for d in deltas)
    assert pieces > calls > 0


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_truncated_stream_is_an_error_unless_nothing_was_lost(shared, api):
    rng = random.Random(1)
    for name, recorded in recordings(shared, api, streams=True).items():
        if "error" in recorded["expect"]:
            continue
        data = recorded["body"].encode()
        ends = [at + 2 for at in range(len(data)) if data[at : at + 2] == b"\n\n"]
        failures = 0
        for end in [0, *ends[-6:], *rng.sample(range(len(data)), 15)]:
            try:
                assert summary(await streamed(recorded, [data[:end]])) == recorded["expect"], name
            except TransportError:
                failures += 1
        assert failures > 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-chat/groq-error-400-tool-use-failed", BadReplyError),
        ("openai-chat/groq-stream-error-after-text", BadReplyError),
        ("openai-chat/openai-error-404-model", BadRequestError),
        ("openai-chat/openrouter-error-429", RateLimitError),
        ("openai-chat/openrouter-stream-error-chunk", BadRequestError),
        ("openai-responses/openai-error-400-stream-request", BadRequestError),
        ("anthropic/anthropic-error-400-effort", BadRequestError),
        ("bedrock/aws-error-400-model", BadRequestError),
    ],
)
async def test_recorded_errors_are_sorted(shared, name, kind):
    recorded = recording(shared, name)
    with pytest.raises(kind):
        await streamed(recorded, [recorded["body"].encode()])


@pytest.mark.parametrize(
    ("name", "usage", "finish"),
    [
        ("openai-chat/deepseek-reasoning-tool-cache", Usage(563, 116, 512, 0, 60), "tool_calls"),
        ("openai-chat/openrouter-cache-read-write", Usage(2572, 100, 2240, 329), "length"),
        ("openai-chat/mistral-text-after-tool", Usage(100, 29, 99), "stop"),
        ("openai-chat/snowflake-tool-empty-finish-reason", Usage(568, 55), "tool_calls"),
        (
            "openai-responses/deepseek-stream-reasoning-tool",
            Usage(366, 59, 256, 0, 14),
            "tool_calls",
        ),
        ("anthropic/anthropic-advisor-usage-iterations", Usage(2390, 121, 0, 0, 28), "stop"),
        ("bedrock/nova-cache-write-tool", Usage(2514, 13, 0, 2492), "tool_calls"),
        ("bedrock/nova-max-tokens", Usage(13, 5), "length"),
    ],
)
async def test_usage_and_finish_reason(shared, name, usage, finish):
    recorded = recording(shared, name)
    message = await streamed(recorded, [recorded["body"].encode()])
    assert (message.usage, message.finish_reason) == (usage, finish)


async def test_private_data_holds_none_of_the_text(shared, api):
    for name, recorded in recordings(shared, api).items():
        if "error" not in recorded["expect"]:
            message = await streamed(recorded, [recorded["body"].encode()])
            for text in (message.text, message.reasoning):
                piece = repr(text.strip()[:30])[1:-1]
                assert len(piece) < 10 or piece not in repr(message.private), name
