"""`run.caller` is the identity of the request that started the run."""

import anyio
import httpx2
import pytest
from fastapi import FastAPI, Header

from enfold import Agent, Run, ToolCall, before_model, current_run, with_middleware
from enfold.actors import Actors
from enfold.serve import add_routes
from enfold.testing import FunctionModel


async def user(x_user: str = Header()) -> str:
    return x_user


def name_the_caller(request):
    return f"<{request.run.caller}>"


def in_process(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
REQUESTS = [
    ("/invoke", {"input": "Hi"}),
    ("/batch", {"inputs": ["Hi"]}),
    ("/stream", {"input": "Hi"}),
    ("/stream_events", {"input": "Hi"}),
    ("/threads/t/messages", {"input": "Hi"}),
    ("/threads/t/messages", {"input": "Hi", "stream": True}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"stream": True}),
]


def test_every_route_names_its_caller(serve, both_servers):
    client = serve(Agent(FunctionModel(name_the_caller)), identity=user)
    for path, body in REQUESTS:
        for who in "ada", "lin":
            assert f"<{who}>" in client.post(path, json=body, headers={"x-user": who}).text, path


@pytest.mark.parametrize("stream", [False, True])
def test_a_resumed_run_and_its_sync_tool_know_the_caller(serve, both_servers, stream):
    def whoami(run: Run) -> str:
        """Name the caller."""
        run.interrupt("Sure?")
        return f"<{run.caller}>"

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", "whoami")

    client = serve(Agent(FunctionModel(reply), tools=[whoami]), identity=user)
    client.headers["x-user"] = "ada"
    paused = client.post("/threads/t/messages", json={"input": "Hi"}).json()
    answers = {paused["additional_kwargs"]["interrupts"][0]["id"]: "yes"}
    done = client.post("/threads/t/resume", json={"answers": answers, "stream": stream})
    assert "<ada>" in done.text


def test_a_served_function_knows_its_caller(serve, both_servers):
    @with_middleware()
    async def whoami(text: str) -> str:
        return f"<{current_run().caller}>"

    client = serve(whoami, identity=user)
    for path, body in REQUESTS[:4]:
        assert "<ada>" in client.post(path, json=body, headers={"x-user": "ada"}).text, path


def test_a_run_keeps_its_caller_when_another_request_looks_at_it(serve, both_servers):
    runs = []

    def reply(request):
        runs.append(request.run)
        return runs[0].caller

    client = serve(Agent(FunctionModel(reply)), identity=user)
    for who in "ada", "lin":
        response = client.post("/invoke", json={"input": "Hi"}, headers={"x-user": who})
        assert response.json()["output"]["content"] == "ada"


@pytest.mark.anyio
async def test_the_caller_does_not_outlast_its_request():
    agent = Agent(FunctionModel(name_the_caller))
    add_routes(app := FastAPI(), agent, identity=user)
    async with in_process(app) as client:  # which runs the app in this very task
        for path, body in REQUESTS:
            await client.post(path, json=body, headers={"x-user": "ada"})
            assert (await agent.run("Hi")).output == "<None>"


@pytest.mark.anyio
async def test_told_messages_keep_their_callers_and_do_not_join_another_callers_turn():
    seen, both_sent = [], anyio.Event()

    @before_model
    async def note(state, run):
        await both_sent.wait()
        seen.append((run.caller, state["messages"][-1].text))

    def reply(request):
        return ToolCall("1", "noop") if len(request.messages) == 1 else "Done."

    async def noop() -> str:
        """Do nothing."""
        return "nothing"

    agent = Agent(FunctionModel(reply), tools=[noop], middleware=[note])
    async with Actors(agent, on_busy="steer") as actors:

        async def post(text: str) -> None:
            await actors.tell("room", text)

        add_routes(app := FastAPI(), post, identity=user)
        async with in_process(app) as client:
            for who in "ada", "lin":
                await client.post("/invoke", json={"input": f"I am {who}"}, headers={"x-user": who})
        both_sent.set()
    assert seen == [("ada", "I am ada"), ("ada", "nothing"), ("lin", "I am lin")]
