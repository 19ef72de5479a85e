"""Only the reply itself resets a model's timeout."""

import json
import socket
import time

import anyio
import pytest

from enfold import Agent, ServerError, TransportError
from support.http_server import Answer, sse
from support.wire import aws_frame, aws_stream, model_for, reply

pytestmark = pytest.mark.anyio


def slowly(pieces, gap=0.02):
    return tuple(step for piece in pieces for step in (piece, lambda: time.sleep(gap)))


@pytest.mark.parametrize(
    ("api", "ping"),
    [
        ("openai-chat", b": keep-alive\n\n"),
        ("openai-chat", b"\n"),
        ("openai-chat", b"event: ping\ndata: {}\n\n"),
        ("openai-chat", {"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
        ("openai-responses", {"type": "keepalive"}),
        ("openai-responses", {"type": "response.in_progress"}),
        ("anthropic", {"type": "ping"}),
        ("bedrock", aws_frame("ping", {"p": "abc"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_pings_in_a_stream_time_out(api, server, ping):
    server.answer((aws_stream if api == "bedrock" else sse)(*slowly([ping] * 200)))
    with pytest.raises(TransportError, match="timed out"):
        async with Agent(model_for(api, server.url, timeout=0.1)).stream("Hi") as events:
            async for _ in events:
                pass


@pytest.mark.parametrize(("status", "kind"), [(200, TransportError), (503, ServerError)])
async def test_white_space_in_a_whole_reply_times_out(server, status, kind):
    late = json.dumps({"message": "late"}).encode()
    server.answer(Answer((*slowly([b" \n"] * 200), late), status))
    with pytest.raises(kind, match=r"timed out|no reason"):
        await model_for("openai-chat", server.url, timeout=0.1).ask("Hi")


async def test_a_head_that_trickles_in_times_out():
    def trickle():
        with listener.accept()[0] as connection, pytest.raises(OSError):
            for _ in range(200):
                connection.sendall(b"HTTP/1.1 102 Processing\r\n\r\n")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, trickle)
            with pytest.raises(TransportError, match="timed out"):
                await model_for("openai-chat", url, timeout=0.3).ask("Hi")


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_reply_that_advances_may_outlast_the_timeout(server, streamed):
    if streamed:
        word = {"choices": [{"delta": {"content": "a"}}]}
        server.answer(sse(*slowly([word, b": wait\n\n"] * 30), "[DONE]"))
    else:
        data = json.dumps(reply("openai-chat", "a" * 30)).encode()
        server.answer(Answer(slowly(data[at : at + 2] for at in range(0, len(data), 2))))
    assert (await model_for("openai-chat", server.url, timeout=1).ask("Hi")).text == "a" * 30
