"""The HTTP routes: what dropped streams leave behind, and `/invoke` beside LangServe.

Each server is a child process on 127.0.0.1, and only its own CPU time is counted. Both sides
run on uvicorn at its best, with uvloop and httptools.
"""

import argparse
import asyncio
import gc
import socket
import statistics
import sys
import time

from _common import report
from _common import server as child_server

PROMPT, ANSWER = "Weather in Oslo?", "It is raining in Oslo."


async def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}"


def enfold_app(app, with_tool):
    from enfold import Agent, ToolCall
    from enfold.serve import add_routes
    from enfold.testing import FunctionModel

    async def reply(request):
        if with_tool and request.messages[-1].role == "user":
            return ToolCall("1", "weather", {"city": "Oslo"})
        return ANSWER

    add_routes(app, Agent(FunctionModel(reply), tools=[weather]), "/a")


def langserve_app(app, with_tool):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langserve import add_routes

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **given):
            return self

        def _generate(self, *args, **given):
            raise NotImplementedError

        async def _agenerate(self, messages, *args, **given):
            message = AIMessage(ANSWER)
            if with_tool and messages[-1].type == "human":
                call = {"id": "1", "name": "weather", "args": {"city": "Oslo"}}
                message = AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=message)])

    # Plain types spare LangServe its validation of the whole state.
    agent = create_agent(Scripted(), [weather])
    add_routes(app, agent, path="/a", input_type=dict, output_type=dict)


def streams_app(app, with_tool):
    """Streams that stay open, after their first words, until `/release` is called."""
    import anyio
    import psutil

    from enfold import Agent
    from enfold.serve import Limits, add_routes
    from enfold.testing import FunctionModel

    running, released = set(), anyio.Event()

    async def reply(request):
        running.add(request.run.id)
        try:
            yield "first"
            await released.wait()
            for _ in range(20):
                yield " word"
            yield " last"
        finally:
            running.remove(request.run.id)

    add_routes(app, Agent(FunctionModel(reply)), "/a", limits=Limits(max_runs=10_000))

    @app.get("/release")
    async def release():
        released.set()

    @app.get("/held")
    async def held():
        files = psutil.Process().num_fds()
        return {"tasks": len(anyio.get_running_tasks()), "files": files, "runs": len(running)}


def serve(which, option, descriptor):
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()
    {"enfold": enfold_app, "langserve": langserve_app, "streams": streams_app}[which](
        app, option == "one tool call"
    )

    @app.get("/cpu")
    async def cpu():
        return time.process_time()

    gc.collect()
    if option == "hypercorn on trio":
        import trio
        from hypercorn.config import Config
        from hypercorn.trio import serve

        config = Config.from_mapping(bind=[f"fd://{descriptor}"], backlog=4096, errorlog=None)
        trio.run(serve, app, config)
    else:
        settings = {"loop": "uvloop", "http": "httptools", "log_level": "warning", "backlog": 4096}
        uvicorn.Server(uvicorn.Config(app, **settings)).run([socket.socket(fileno=descriptor)])


def server(which, option):
    return child_server(sys.executable, __file__, "--child", which, option)


def session(url, **connector):
    import aiohttp

    connector = aiohttp.TCPConnector(limit=0, **connector)
    timeout = aiohttp.ClientTimeout(total=90)
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True)


async def get(http, path):
    async with http.get(path) as response:
        return await response.json()


async def requests_per_cpu_second(url, count):
    body = {"input": {"messages": [{"role": "user", "content": PROMPT}]}}

    async def caller(calls):
        for _ in range(calls):
            async with http.post("/a/invoke", json=body) as response:
                assert ANSWER in await response.text()

    rates, each = [], max(1, count // 16)
    async with session(url) as http:
        await caller(20)
        for _ in range(3):
            before = await get(http, "/cpu")
            await asyncio.gather(*(caller(each) for _ in range(16)))
            rates.append(16 * each / (await get(http, "/cpu") - before))
    return statistics.median(rates)


async def settled(http, done):
    """What the server holds once `done` says so, or after 20 seconds."""
    deadline = time.monotonic() + 20
    while not done(held := await get(http, "/held")) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return held


async def drop_streams(url, count, name):
    async def begin(number):
        # Half of each half are on threads, and so go through the actors.
        thread = {"configurable": {"thread_id": str(number)}} if number % 4 < 2 else {}
        response = await http.post("/a/stream", json={"input": "x", "config": thread})
        await response.content.readuntil(b"first")
        return response

    async with session(url, force_close=True) as http, session(url) as probe:
        before = await get(probe, "/held")
        responses = await asyncio.gather(*map(begin, range(count)))
        peak = await get(probe, "/held")
        kept = responses[1::2]
        for response in responses[::2]:
            response.close()
        going_on = len(kept) + len(range(0, count, 4))  # A thread's run outlives its client.
        midway = await settled(probe, lambda held: held["runs"] == going_on)
        await get(probe, "/release")
        whole = sum([(await one.content.read()).endswith(b"event: end\n\n") for one in kept])
        after = await settled(probe, lambda held: held == before)
    print(f"{name}: before {before}, at the peak {peak}, after {after}")
    left = {key: after[key] - before[key] for key in before}
    return report(
        f"{name}: {peak['runs']} streams at once, {peak['runs'] - midway['runs']} cancelled by "
        f"leaving, {whole} whole; "
        f"{left['tasks']} tasks and {left['files']} sockets left (target 0)",
        after == before and (peak["runs"], midway["runs"], whole) == (count, going_on, len(kept)),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=800, help="in each of three rounds")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return serve(*args.child[:2], int(args.child[2]))

    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, args.streams + 256), hard))
    met = []
    for name in "uvicorn", "hypercorn on trio":
        with server("streams", name) as url:
            met.append(asyncio.run(drop_streams(url, args.streams, name)))
    for work in "one reply", "one tool call":
        with server("enfold", work) as url:
            ours = asyncio.run(requests_per_cpu_second(url, args.requests))
        claim = f"/invoke, {work}: {ours:,.0f} requests per CPU-second"
        with server("langserve", work) as url:
            theirs = asyncio.run(requests_per_cpu_second(url, args.requests))
        ratio = ours / theirs
        met.append(
            report(f"{claim}, {ratio:.1f}x LangServe's {theirs:,.0f} (target 5x)", ratio >= 5)
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
