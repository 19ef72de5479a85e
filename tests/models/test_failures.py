"""Every failure is a ModelError of the right kind. These bodies are written, not recorded."""

import pickle
import time
import traceback
from datetime import UTC, datetime
from email.utils import formatdate

import pytest

import enfold
from enfold import Agent
from enfold.models._common import http
from enfold.models._common.failures import error_from_body
from support.http_server import CUT, Answer, sse
from support.wire import KEY, aws_frame, aws_stream, model_for, reply

pytestmark = pytest.mark.anyio


def body(message="", **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "data", "kind"),
    [
        (429, body("Slow down", code="rate_limit_exceeded"), "RateLimitError"),
        (429, body("Check your plan", type="insufficient_quota"), "QuotaError"),
        (429, body(code="project_spend_limit_exceeded"), "QuotaError"),
        (429, body(details={"error_code": "enforced_spend_limit_reached"}), "QuotaError"),
        (429, body("See https://help.aliyun.com/x", code="insufficient_quota"), "RateLimitError"),
        (429, {"message": "Too many tokens, please wait"}, "RateLimitError"),
        (429, [body("You exceeded your current quota", code=429)], "RateLimitError"),
        (402, body("Insufficient Balance"), "QuotaError"),
        (400, body("Your credit balance is too low"), "QuotaError"),
        (400, body("You have reached your specified workspace API usage limits"), "QuotaError"),
        (400, [body("API key not valid. Please pass a valid API key.")], "AuthError"),
        (400, body(code="context_length_exceeded"), "ContextOverflowError"),
        (400, body("Your input exceeds the context window of this model"), "ContextOverflowError"),
        (400, body("prompt is too long: 210000 tokens > 200000"), "ContextOverflowError"),
        (413, body(type="request_too_large"), "ContextOverflowError"),
        (400, {"message": "Input is too long for requested model."}, "ContextOverflowError"),
        (400, {"message": "This model's maximum context length is 8192"}, "ContextOverflowError"),
        (400, body(type="exceed_context_size_error"), "ContextOverflowError"),
        (400, body("Please reduce the length of the messages"), "ContextOverflowError"),
        (
            400,
            {"message": "Prompt has 9 tokens, too large for model with 8"},
            "ContextOverflowError",
        ),
        (400, body("The input token count (9) exceeds the maximum number"), "ContextOverflowError"),
        (400, body("Range of input length should be [1, 30720]"), "ContextOverflowError"),
        (400, {"error": "prompt too long"}, "ContextOverflowError"),
        (400, body("The response was filtered", code="content_filter"), "RefusalError"),
        (424, {"message": "The model failed"}, "ServerError"),
        (408, {}, "ServerError"),
        (422, {"detail": [{"msg": "Extra inputs"}]}, "BadRequestError"),
        (None, body(type="overloaded_error"), "ServerError"),
        (None, body(code=429), "RateLimitError"),
    ],
)
def test_bodies_are_sorted(status, data, kind):
    assert type(error_from_body(data, status)).__name__ == kind


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (413, "<h1>Request Entity Too Large</h1>"),
        (400, "Invalid 'messages[3].content': string too long. Expected at most 1048576."),
        (400, "Invalid 'input[2].output': string too long."),
        (400, "Invalid 'messages': array too long."),
        (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum"),
        (400, "At least one of the image dimensions exceed max allowed size: 8000 pixels"),
        (400, "Request payload size exceeds the limit: 20971520 bytes."),
        (
            429,
            "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 34238.",
        ),
    ],
)
def test_a_refusal_for_sheer_size_is_an_overflow(status, message):
    error = error_from_body(body(message), status)
    assert (type(error), error.retryable) == (enfold.ContextOverflowError, False)


@pytest.mark.parametrize("field", ["tools[0].function.description", "input[1].call_id", "user"])
def test_a_long_field_that_is_not_content_is_no_overflow(field):
    data = body(f"Invalid '{field}': string too long.", code="string_above_max_length")
    assert type(error_from_body(data, 400)) is enfold.BadRequestError


def test_the_advised_delay_in_each_form(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.8e9)
    later = 1.8e9 + 90
    groq = {
        "x-ratelimit-remaining-requests": "7",
        "x-ratelimit-reset-requests": "6h",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m30s",
    }
    for headers, data, delay in [
        ({"Retry-After": "2.5"}, {}, 2.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, {}, 0.25),
        ({"retry-after": formatdate(later, usegmt=True)}, {}, 90),
        ({"retry-after": formatdate(1e9, usegmt=True)}, {}, 0),
        ({"retry-after": "soon"}, {}, None),
        ({"retry-after": "inf"}, {}, None),
        (groq, {}, 90),
        (
            {"anthropic-ratelimit-tokens-reset": datetime.fromtimestamp(later, UTC).isoformat()},
            {},
            90,
        ),
        ({}, body(metadata={"headers": {"X-RateLimit-Reset": int(later * 1000)}}), 90),
        ({}, body("Please try again in 1.5s."), 1.5),
        ({}, body(details=[{"retryDelay": "37s"}]), 37),
    ]:
        assert error_from_body(data, 429, headers).retry_after == delay, headers or data


@pytest.mark.parametrize(
    ("answer", "kind", "retryable"),
    [
        (Answer(body(f"Incorrect API key provided: {KEY}"), 401), enfold.AuthError, False),
        (Answer(body("Overloaded"), 529), enfold.ServerError, True),
        (Answer(body("No"), 500, {"x-should-retry": "false"}), enfold.ServerError, False),
        (Answer(b"<h1>Bad \xff gateway</h1>" * 999, 502), enfold.ServerError, True),
        (Answer((b"{", CUT), 503), enfold.ServerError, True),
        (Answer(b"", 301, {"location": "/else"}), enfold.BadRequestError, False),
        (Answer(b"<html>", 200, {"content-type": "text/html"}), enfold.BadReplyError, True),
        (Answer(b""), enfold.BadReplyError, True),
        (Answer({}), enfold.BadReplyError, True),
        (Answer([1]), enfold.BadReplyError, True),
        (Answer({"choices": 1, "output": 1, "content": 1}), enfold.BadReplyError, True),
        (CUT, enfold.TransportError, True),
    ],
)
async def test_http_failures(api, server, answer, kind, retryable):
    server.answer(answer)
    model = model_for(api, server.url)
    with pytest.raises(kind) as caught:
        await Agent(model).run("Hi")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.retryable, error.model) == (retryable, model.id)
    assert len(str(error)) < 2100
    assert KEY not in repr(model) + "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == 1


def chat(reason, **message):
    return {"choices": [{"message": message, "finish_reason": reason}]}


def incomplete(reason):
    return {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": []}


def converse(reason):
    return reply("bedrock", "Hm") | {"stopReason": reason}


REFUSING = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
TEXT = {
    "openai-chat": {"choices": [{"delta": {"content": "Hm"}}]},
    "openai-responses": {"type": "response.output_text.delta", "delta": "Hm"},
    "anthropic": {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hm"}},
    "bedrock": aws_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hm"}}),
}


@pytest.mark.parametrize(
    ("api", "data", "kind"),
    [
        ("openai-chat", chat("stop", refusal="No."), "RefusalError"),
        ("openai-chat", chat("content_filter", content="Hm"), "RefusalError"),
        ("openai-chat", chat("function_call_filter: MALFORMED_FUNCTION_CALL"), "BadReplyError"),
        ("openai-chat", chat("OTHER"), "BadReplyError"),
        ("openai-chat", chat("insufficient_system_resource", content="Hm"), "ServerError"),
        ("openai-chat", body("Rate limit exceeded", code=429), "RateLimitError"),
        ("openai-chat", {"choices": [body("Upstream died", code=502)]}, "ServerError"),
        ("openai-responses", {"output": [REFUSING]}, "RefusalError"),
        ("openai-responses", incomplete("content_filter"), "RefusalError"),
        ("openai-responses", {"status": "failed", "error": None}, "ServerError"),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "RefusalError"),
        ("anthropic", {"content": [], "stop_reason": "schema_enforcement_failed"}, "BadReplyError"),
        ("bedrock", converse("guardrail_intervened"), "RefusalError"),
        ("bedrock", converse("malformed_tool_use"), "BadReplyError"),
    ],
)
async def test_failures_inside_a_200(api, server, data, kind):
    server.answer(data)
    with pytest.raises(getattr(enfold, kind)):
        await Agent(model_for(api, server.url)).run("Hi")


def failed(code):
    return {"type": "response.failed", "response": {"status": "failed", **body(code=code)}}


def aws_error(name):
    return aws_frame(name, {"message": "Too many tokens"}, "exception")


@pytest.mark.parametrize(
    ("api", "event", "kind"),
    [
        ("openai-chat", body(code="context_length_exceeded"), "ContextOverflowError"),
        ("openai-chat", b"event: error\ndata: Gone wrong\n\n", "ServerError"),
        ("openai-chat", b'error: {"code":400,"message":"No"}\n\n', "BadRequestError"),
        ("openai-chat", "{not json", "BadReplyError"),
        ("openai-chat", CUT, "TransportError"),
        ("openai-responses", {"type": "error", "code": "rate_limit_exceeded"}, "RateLimitError"),
        ("openai-responses", failed("context_length_exceeded"), "ContextOverflowError"),
        ("openai-responses", failed("server_error"), "ServerError"),
        ("openai-responses", "[DONE]", "TransportError"),
        ("anthropic", {"type": "error", **body(type="overloaded_error")}, "ServerError"),
        ("anthropic", {"type": "error", **body(type="rate_limit_error")}, "RateLimitError"),
        ("bedrock", aws_error("throttlingException"), "RateLimitError"),
        ("bedrock", aws_error("modelStreamErrorException"), "ServerError"),
        ("bedrock", aws_error("validationException"), "BadRequestError"),
        ("bedrock", TEXT["bedrock"][:-1], "TransportError"),
        ("bedrock", TEXT["bedrock"].replace(b"Hm", b"Ha"), "BadReplyError"),
        ("bedrock", b"this is not a frame", "BadReplyError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_failures_inside_a_stream(api, server, event, kind):
    server.answer((aws_stream if api == "bedrock" else sse)(TEXT[api], event))
    with pytest.raises(getattr(enfold, kind)):
        async with Agent(model_for(api, server.url)).stream("Hi") as events:
            async for _ in events:
                pass


async def test_an_endless_reply_is_refused(server, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1000)
    for answer in (sse(*[TEXT["openai-chat"]] * 100), Answer(b" " * 2000)):
        server.answer(answer)
        with pytest.raises(enfold.BadReplyError, match="over 1000 bytes"):
            await model_for("openai-chat", server.url).ask("Hi")


async def test_a_setting_that_is_not_json(api, server):
    with pytest.raises(enfold.BadRequestError, match="JSON"):
        await model_for(api, server.url, seed=object()).ask("Hi")
