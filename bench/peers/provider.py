"""An OpenAI-compatible server that plays the reference run, cheaply enough to leave a core free.

The base URL is /LATENCY_MS/DELTAS/HISTORY; or /paced, for deltas that arrive one by one, as the
prompt asks. It prints its port, and ends when its stdin does.
"""

import asyncio
import sys
import time
from itertools import cycle, islice

import msgspec
import uvloop
from aiohttp import web

from .work import ANSWER, EMAIL, GAP, TOKENS, WORD

HEAD = {"id": "reply", "created": 1, "model": "model"}
USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}
FUNCTION = {"name": "weather", "arguments": '{"city":"Oslo"}'}


def whole(finish, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", **message}}
    body = {**HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE}
    return msgspec.json.encode(body)


def chunk(finish=None, **delta):
    choice = {"index": 0, "finish_reason": finish, "delta": delta}
    body = {**HEAD, "object": "chat.completion.chunk", "choices": [choice]}
    return b"data: %s\n\n" % msgspec.json.encode(body | {"usage": USAGE} if finish else body)


CALL = whole(
    "tool_calls", content=None, tool_calls=[{"id": "c", "type": "function", "function": FUNCTION}]
)
TEXT = whole("stop", content=ANSWER)
FIRST, NEXT, LAST = chunk(role="assistant", content=""), chunk(content=WORD), chunk("stop")
DONE = b"data: [DONE]\n\n"


async def complete(request):
    latency, deltas, history = (int(request.match_info[key]) for key in "ldh")
    body = msgspec.json.decode(await request.read())
    answered = body["messages"][-1]["role"] == "tool"
    if len(body["messages"]) != history + (3 if answered else 1) or not body.get("tools"):
        raise web.HTTPBadRequest(text="This is not the work that was asked for.")
    await asyncio.sleep(latency / 1000)
    if not body.get("stream"):
        return web.Response(body=TEXT if answered else CALL, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in (FIRST, *[NEXT] * deltas, LAST):
        await response.write(data)
    await response.write_eof(DONE)
    return response


STREAMED_CALL = chunk(
    tool_calls=[{"index": 0, "id": "c", "type": "function", "function": FUNCTION}]
)
PROSE, STAMPED = [chunk(content=token) for token in TOKENS], chunk(content="at%d ")


async def paced(request):
    """Stream what a prompt of `work.paced_prompt` asks for."""
    messages = msgspec.json.decode(await request.read())["messages"]
    prompts = [message["content"] for message in messages if message["role"] == "user"]
    kind, deltas, earlier = prompts[-1].split()[:3]
    if len(prompts) != int(earlier) + 1 or EMAIL.search("".join(prompts)):
        raise web.HTTPBadRequest(text="The thread has lost a turn, or an address got through.")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    if kind == "tool" and messages[-1]["role"] == "user":
        await response.write_eof(FIRST + STREAMED_CALL + chunk("tool_calls") + DONE)
        return response
    await response.write(FIRST)
    due = time.monotonic()
    for data in islice(cycle(PROSE), int(deltas)):
        due += GAP
        await asyncio.sleep(due - time.monotonic())
        # A stamp is the time when the delta was due, so a provider that lags hides no delay.
        await response.write(STAMPED % (due * 1e6) if kind == "stamps" else data)
    await response.write_eof(LAST + DONE)
    return response


async def main():
    app = web.Application()
    app.router.add_post("/{l}/{d}/{h}/chat/completions", complete)
    app.router.add_post("/paced/chat/completions", paced)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    uvloop.run(main())
