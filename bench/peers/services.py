"""The same service on enfold and on LangChain: `/a/stream`, a guard, and threads in SQLite."""

import gc
import os
import socket
import time

import uvicorn
from fastapi import FastAPI

from .work import Work, openai_client


async def enfold(app, url, path):
    from enfold import Agent
    from enfold.models import OpenAIChat
    from enfold.serve import Limits, add_routes
    from enfold.stores import SQLiteStore
    from enfold_middleware import PII

    model = OpenAIChat("model", base_url=url, api_key="key")
    guard = PII("email", apply_to_output=True, apply_to_tool_results=True)
    agent = Agent(model, tools=[Work().weather], middleware=[guard], store=SQLiteStore(path))
    add_routes(app, agent, "/a", limits=Limits(max_runs=10_000))


async def langchain(app, url, path):
    import aiosqlite
    from langchain.agents import create_agent
    from langchain.agents.middleware import PIIMiddleware
    from langchain_core.runnables import ConfigurableFieldSpec, Runnable
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langserve import add_routes

    http = openai_client(url)
    clients = {"root_async_client": http, "async_client": http.chat.completions}
    agent = create_agent(
        ChatOpenAI(model="model", base_url=url, api_key="key", **clients),
        [Work().weather],
        # With apply_to_output, this stream would bring the reply in one piece.
        middleware=[PIIMiddleware("email", apply_to_tool_results=True)],
        checkpointer=AsyncSqliteSaver(await aiosqlite.connect(path)),
    )

    class Chunks(Runnable):
        """The reply's chunks and no more, which is far cheaper than `/stream_events`."""

        config_specs = (ConfigurableFieldSpec("thread_id", str, default=""),)

        def invoke(self, input, config=None):
            raise NotImplementedError

        async def astream(self, input, config=None):
            async for chunk, _ in agent.astream(input, config, stream_mode="messages"):
                if chunk.type == "AIMessageChunk":
                    yield chunk

    # Plain types spare LangServe its validation of the whole state.
    add_routes(app, Chunks(), path="/a", input_type=dict, output_type=dict)


async def relay(app, url, path):
    """The floor: the same requests and writes by hand, with no agent, guard or store."""
    import aiohttp
    import msgspec
    from fastapi import Request
    from fastapi.responses import StreamingResponse

    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)

    async def chunks(kind, deltas, *rest):
        messages = [{"role": "user", "content": f"{kind} {deltas} 0"}]
        for _ in range(2 if kind == "tool" else 1):
            async with http.post(f"{url}/chat/completions", json={"messages": messages}) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        delta = msgspec.json.decode(line[6:])["choices"][0]["delta"]
                        if delta.get("content"):
                            yield b"event: data\ndata: %b\n\n" % msgspec.json.encode(delta)
            messages.append({"role": "tool", "content": "sunny"})

    @app.post("/a/stream")
    async def stream(request: Request):
        (message,) = (await request.json())["input"]["messages"]
        return StreamingResponse(chunks(*message["content"].split()))


SERVICES = {"enfold": enfold, "langchain": langchain, "relay": relay}


async def serve(name, url, path, descriptor):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # one core, for its threads too
    app = FastAPI()
    await SERVICES[name](app, url, path)

    @app.get("/cpu")
    async def cpu():
        return time.process_time()

    gc.collect()
    gc.freeze()  # Neither side pays for walking its imports again and again.
    settings = {"log_level": "warning", "backlog": 4096, "timeout_keep_alive": 600}
    config = uvicorn.Config(app, http="httptools", **settings)
    await uvicorn.Server(config).serve([socket.socket(fileno=int(descriptor))])
