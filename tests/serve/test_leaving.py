"""Runs without a thread end when their clients leave, and only so many run at once."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from fastapi import FastAPI, Header

from enfold import Agent
from enfold.models import OpenAIChat
from enfold.serve import EventResponse, Limits, _outbox, add_routes
from enfold.testing import FunctionModel
from support.http_server import HANG, Server, sse

CHAT = {"messages": [{"role": "user", "content": "x"}]}
REQUESTS = [
    ("/invoke", {"input": "x"}),
    ("/batch", {"inputs": ["x"]}),
    ("/stream", {"input": "x"}),
    ("/stream_events", {"input": "x"}),
    ("/threads/t/messages", {"input": "x"}),
    ("/threads/t/messages", {"input": "x", "stream": True}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"stream": True}),
]


def send(client, route, body):
    """A connection that has sent a request, and that the test can drop."""
    url, data = client.base_url, json.dumps(body)
    connection = socket.create_connection((url.host, url.port))
    head = f"POST /a{route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return connection


class Stuck:
    """A model that waits until it is cancelled, or let go."""

    def __init__(self):
        self.running, self.free = 0, False
        self.agent = Agent(FunctionModel(self.answer))

    async def answer(self, request):
        self.running += 1
        try:
            while not self.free:
                await anyio.sleep(0.01)
            return "done"
        finally:
            self.running -= 1


def test_leaving_closes_the_providers_connection(serve, both_servers, caplog):
    with Server() as provider:
        delta = {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}
        provider.answer(lambda seen: sse(delta, HANG) if seen.json.get("stream") else HANG)
        client = serve(Agent(OpenAIChat("m", base_url=provider.url, api_key="k")))
        for route, body in (one for one in REQUESTS if "threads" not in one[0]):
            provider.hanging.clear()
            with send(client, route, body):
                assert provider.hanging.wait(30), route
            assert provider.wait_until_open(0), route
    assert not [one for one in caplog.records if one.levelname == "ERROR"]


def test_runs_past_the_limit_are_refused_until_one_ends(serve, eventually, both_servers):
    stuck = Stuck()
    client = serve(stuck.agent, limits=Limits(max_runs=2))
    with send(client, *REQUESTS[0]), send(client, *REQUESTS[2]):
        eventually(lambda: stuck.running == 2)
        for route, body in REQUESTS:
            refused = client.post(route, json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: stuck.running == 0)
    stuck.free = True
    eventually(lambda: client.post("/batch", json={"inputs": [*"ab"]}).status_code == 200)


def test_only_its_owner_cancels_a_run_which_can_then_go_on(serve, eventually, both_servers):
    async def user(x_user: str = Header("a")):
        return x_user

    stuck = Stuck()
    client = serve(stuck.agent, identity=user)
    body = {"input": "x", "config": {"configurable": {"thread_id": "t"}}}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.post, "/invoke", json=body)
        eventually(lambda: stuck.running)
        other = client.post("/threads/t/cancel", headers={"x-user": "b"})
        assert (other.json(), stuck.running) == ({"cancelled": False}, 1)
        assert (client.post("/threads/t/cancel").json(), stuck.running) == ({"cancelled": True}, 0)
        assert first.result().status_code == 409
    stuck.free = True
    assert client.post("/threads/t/resume").json()["content"] == "done"


def test_deleting_stops_the_run(serve, eventually):
    stuck = Stuck()
    client = serve(stuck.agent)
    with send(client, *REQUESTS[5]):
        eventually(lambda: stuck.running)
        assert (client.delete("/threads/t").status_code, stuck.running) == (200, 0)
    assert client.get("/threads/t").status_code == 404


def test_a_failed_input_cancels_the_rest_of_its_batch(serve):
    stuck = Stuck()

    async def answer(request):
        return 1 / 0 if request.messages[0].text == "bad" else await stuck.answer(request)

    response = serve(Agent(FunctionModel(answer))).post("/batch", json={"inputs": ["x", "bad"]})
    assert (response.status_code, stuck.running) == (500, 0)


@pytest.mark.parametrize("agent_is_open", [False, True])
def test_event_response_in_ones_own_route(serve, eventually, both_servers, agent_is_open):
    stuck = Stuck()

    async def lifespan(app):
        async with stuck.agent:
            yield

    app = FastAPI(lifespan=lifespan if agent_is_open else None)

    @app.post("/a/own")
    async def own():
        return EventResponse(stuck.agent.stream("x"))

    client = serve(app)
    with send(client, "/own", {}):
        eventually(lambda: stuck.running)
    eventually(lambda: not stuck.running)
    stuck.free = True
    assert client.post("/own").text.startswith('event: text\ndata: {"type":"text","text":"done"}')


def test_leaving_is_noticed_through_the_apps_http_middleware(serve, eventually, both_servers):
    stuck, app = Stuck(), FastAPI()
    add_routes(app, stuck.agent, "/a")
    app.middleware("http")(lambda request, call_next: call_next(request))
    client = serve(app)
    for request in REQUESTS[0], REQUESTS[2]:
        with send(client, *request):
            eventually(lambda: stuck.running)
        eventually(lambda: not stuck.running)
    stuck.free = True
    assert client.post("/invoke", json={"input": "x"}).json()["output"]["content"] == "done"


def test_a_quiet_stream_gets_pings(serve, monkeypatch):
    monkeypatch.setattr(_outbox, "PING_SECONDS", 0.01)
    with serve(Stuck().agent).stream("POST", "/stream", json={"input": "x"}) as response:
        assert ": ping" in response.iter_lines()


def test_a_client_that_reads_nothing_is_dropped(serve, eventually, monkeypatch, both_servers):
    monkeypatch.setattr(_outbox, "STALL_SECONDS", 0.2)
    sent = []

    async def flood(request):
        count = 0
        try:
            for count in range(2000):  # noqa: B007
                yield "x" * 100_000
        finally:
            sent.append(count)

    with send(serve(Agent(FunctionModel(flood))), *REQUESTS[2]):
        eventually(lambda: sent)
    assert sent[0] < 1000
