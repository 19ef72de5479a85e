"""A reply that ran out of room says so, whatever the API calls that."""

import pytest

from enfold import AssistantMessage, ContextOverflowError, UserMessage
from support.http_server import sse
from support.wire import aws_frame, aws_stream, model_for, reply, sdk_complaints

pytestmark = pytest.mark.anyio

REASONS = [
    ("openai-chat", {"finish_reason": "length"}),
    ("openai-chat", {"finish_reason": "model_length"}),
    ("openai-chat", {"finish_reason": "model_context_window_exceeded"}),
    ("openai-chat", {"finish_reason": "tool_calls", "native_finish_reason": "MAX_TOKENS"}),
    ("openai-responses", {"incomplete_details": {"reason": "max_output_tokens"}}),
    ("openai-responses", {"incomplete_details": {"reason": "max_messages"}}),
    ("openai-responses", {"incomplete_details": None}),
    ("anthropic", {"stop_reason": "max_tokens"}),
    ("anthropic", {"stop_reason": "model_context_window_exceeded"}),
    ("bedrock", {"stopReason": "max_tokens"}),
    ("bedrock", {"stopReason": "model_context_window_exceeded"}),
]


def cut_off(api, ending, calls, streamed):
    whole = reply(api, "Half", calls)
    if api == "openai-chat":
        whole["choices"][0] |= ending
        chunk = {"choices": [{"delta": whole["choices"][0]["message"], **ending}]}
        stream = sse(chunk, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")
    elif api == "openai-responses":
        whole |= {"status": "incomplete", **ending}
        stream = sse({"type": "response.incomplete", "response": whole})
    elif api == "anthropic":
        start = {"type": "message_start", "message": {"content": whole["content"]}}
        deltas = [{"type": "message_delta", "delta": d} for d in (ending, {"stop_reason": None})]
        stream = sse(start, *deltas, {"type": "message_stop"})
        whole |= ending
    else:
        events = [{"contentBlockIndex": 0, "delta": {"text": "Half"}}]
        events += [{"contentBlockIndex": 1, "start": {"toolUse": {"name": c[1]}}} for c in calls]
        stream = aws_stream(*(aws_frame("event", e) for e in (*events, ending, {"usage": {}})))
        whole |= ending
    return stream if streamed else whole


@pytest.mark.parametrize(("api", "ending"), REASONS)
async def test_a_cut_off_reply_is_marked(api, server, ending):
    for calls in ([], [("1", "delete_rows", {"table": "users"})]):
        for streamed in (False, True):
            server.answer(cut_off(api, ending, calls, streamed))
            got = await model_for(api, server.url).ask("Hi")
            assert (got.finish_reason, got.text, len(got.tool_calls)) == (
                "length",
                "Half",
                len(calls),
            )


async def test_a_window_with_no_room_for_any_reply_is_an_overflow(server):
    server.answer({"content": [], "stop_reason": "model_context_window_exceeded"})
    with pytest.raises(ContextOverflowError):
        await model_for("anthropic", server.url).ask("Hi")


async def test_a_history_may_hold_incomplete_replies(api, server):
    server.answer(reply(api, "Yes"))
    history = [UserMessage("Hi")]
    for reason in ("length", "limit", "moderation"):
        history += [
            AssistantMessage(f"Ended by {reason}", finish_reason=reason),
            UserMessage("And?"),
        ]
    await model_for(api, server.url).ask(history)
    assert sdk_complaints(api, server.sent) is None
    assert server.requests[-1].data.count(b"Ended by") == 3
