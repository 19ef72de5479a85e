"""Ten times the stream costs about ten times as much."""

import json
import time

import pytest

from enfold.models._bedrock.aws import EventStreamParser
from enfold.models._common.sse import SSEParser
from enfold.models._openai.chat_reply import ChatDecoder
from support.wire import aws_frame

PIECE = "x" * 200


def cut(data):
    return [data[at : at + 200] for at in range(0, len(data), 200)]


def deltas(n, **fields):
    return [json.dumps({"choices": [{"delta": fields}]}).encode()] * n


def chat():
    return ChatDecoder("m", "m")


def named_call(arguments):
    return [{"index": 0, "function": {"name": "f", "arguments": arguments}}]


STREAMS = {
    "no blank lines": (SSEParser, lambda n: [f"data: {PIECE}\n".encode()] * n),
    "one long line": (SSEParser, lambda n: cut(f"data: {PIECE * n}\n\n".encode())),
    "one long frame": (EventStreamParser, lambda n: cut(aws_frame("e", PIECE * n))),
    "frames in one chunk": (EventStreamParser, lambda n: [aws_frame("e", PIECE) * n]),
    "leading white space": (chat, lambda n: deltas(n, content=" " * 200)),
    "thinking": (chat, lambda n: deltas(1, content="<think>") + deltas(n, content=f"{PIECE}<")),
    "details": (chat, lambda n: deltas(n, reasoning_details=[{"text": PIECE}])),
    "a refusal": (chat, lambda n: deltas(n, refusal=PIECE)),
    "braces in a string": (
        chat,
        lambda n: (
            deltas(1, tool_calls=named_call('{"a":"'))
            + deltas(n, tool_calls=named_call(f"{{{PIECE}}}"))
        ),
    ),
    "a repeated name": (
        chat,
        lambda n: (
            deltas(1, tool_calls=named_call('{"a":[{}'))
            + deltas(n, tool_calls=named_call(f',{{"b":"{PIECE}"}}'))
        ),
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_parsing_is_linear(name):
    make, chunks = STREAMS[name]

    def cost(n):
        parser, given, start = make(), chunks(n), time.thread_time()
        for chunk in given:
            [*parser.feed(chunk)]
        return time.thread_time() - start

    small, large = (min(cost(n) for _ in range(3)) for n in (1000, 10_000))
    assert large < 40 * small  # quadratic work would give 100
