"""The routes as part of someone's app."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import httpx
import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.testclient import TestClient
from pydantic import BaseModel

from enfold import Agent, Middleware
from enfold.actors import Actors
from enfold.serve import Limits, add_routes, create_app
from enfold.testing import FunctionModel

X = {"input": "x"}


def local(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


@pytest.mark.anyio
async def test_the_agent_opens_once_inside_the_apps_lifespan():
    order = []

    class Resource(Middleware):
        async def lifespan(self):
            order.append("agent opens")
            yield
            order.append("agent closes")

    @asynccontextmanager
    async def lifespan(app):
        order.append("app opens")
        yield {"key": 1}
        order.append("app closes")

    app = FastAPI(lifespan=lifespan)
    add_routes(app, Agent(FunctionModel(lambda request: "ok"), middleware=[Resource()]))
    async with app.router.lifespan_context(app) as state, local(app) as client:
        for route in "/invoke", "/stream", "/threads/t/messages":
            assert (await client.post(route, json=X)).status_code == 200
    assert (state, order) == (
        {"key": 1},
        ["app opens", "agent opens", "agent closes", "app closes"],
    )


@pytest.mark.anyio
async def test_without_a_lifespan_threads_work(agent):
    add_routes(app := FastAPI(), agent)
    async with local(app) as client:
        paused = (await client.post("/threads/t/messages", json={"input": "pay"})).json()
        answers = {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}
        done = await client.post("/threads/t/resume", json={"answers": answers, "stream": True})
        assert "Paid 5" in done.text
        assert len(await agent.history("t")) == 4
        assert (await client.post("/threads/t/cancel")).json() == {"cancelled": False}
        assert (await client.delete("/threads/t")).status_code == 200


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("stream", [False, True])
def test_without_a_lifespan_a_run_can_be_cancelled(backend, stream, eventually):
    calls = []

    async def stuck_once(request):
        calls.append(request)
        if len(calls) == 1:
            await anyio.sleep_forever()
        return "done"

    add_routes(app := FastAPI(), Agent(FunctionModel(stuck_once)))
    client = TestClient(app, backend=backend)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(client.post, "/threads/t/messages", json=X | {"stream": stream})
        eventually(lambda: calls)
        assert client.post("/threads/t/cancel").json() == {"cancelled": True}
    assert "The run was cancelled." in sent.result().text
    assert client.post("/threads/t/resume").json()["content"] == "done"


def test_a_run_sees_its_own_requests_context_variables():
    variable = ContextVar("request", default="unset")

    async def remember(x_request: str = Header("")):
        if x_request:
            variable.set(x_request)

    agent = Agent(FunctionModel(lambda request: f"<{variable.get()}>"))
    add_routes(app := FastAPI(), agent, dependencies=[remember])
    with TestClient(app) as client:
        for route in "/invoke", "/stream":
            for config in {}, {"configurable": {"thread_id": "t"}}:
                body = X | {"config": config}
                assert "<7>" in client.post(route, json=body, headers={"x-request": "7"}).text
                assert "<unset>" in client.post(route, json=body).text


@pytest.mark.anyio
async def test_ones_own_actors_are_shared(agent):
    add_routes(app := FastAPI(), actors := Actors(agent))
    async with actors, app.router.lifespan_context(app), local(app) as client:
        await actors.tell("t", "first")
        assert (await client.post("/threads/t/messages", json=X)).json()["content"] == "3: x"


def test_dependencies_guard_the_routes_and_last_through_a_stream(serve, both_servers):
    async def key(x_key: str = Header("")):
        if x_key != "k":
            raise HTTPException(401)

    async def session(request: Request):
        value = {"open": True}
        yield value
        value["open"] = False

    agent = Agent(FunctionModel(lambda request: f"open={request.run.context['open']}"))
    router, app = APIRouter(prefix="/api"), FastAPI()
    add_routes(router, agent, "/a", dependencies=[Depends(key)], context=session)
    app.include_router(router)
    client = serve(app, "/api/a")
    for path, methods in app.openapi()["paths"].items():
        for method in methods:
            route = path.removeprefix("/api/a").format(thread_id="t", turn="m")
            assert client.request(method, route, json=X).status_code == 401
    assert client.get("/playground/about").status_code == 401
    assert client.get("/playground", follow_redirects=True).url.path == "/api/a/playground/"
    client.headers["x-key"] = "k"
    assert "open=True" in client.post("/stream", json=X).text
    assert client.post("/threads/t/cancel").status_code == 200
    assert client.post("/invoke", json=X, headers={"origin": "null"}).status_code == 403


@dataclass
class Tree:
    children: "list[Tree]"


class Size(BaseModel):
    nodes: int


def test_a_function_with_one_parameter_and_a_context(serve):
    async def size(tree: Tree, context: int) -> Size:
        return Size(nodes=context + len(tree.children))

    client = serve(size, context=lambda: 10)
    tree = {"children": [{"children": []}]}
    assert client.post("/invoke", json={"input": tree}).json()["output"] == {"nodes": 11}
    assert client.post("/invoke", json={"input": {"children": [1]}}).status_code == 422
    assert "Tree" in client.get("/input_schema").json()["$defs"]
    assert client.get("/output_schema").json()["required"] == ["nodes"]
    assert "$ref" not in str(client.get(client.base_url.join("/openapi.json")).json()["paths"])


def test_create_app(serve, agent):
    app = create_app(agent, token="sesame", allowed_origins=["https://app.example/"])
    client = serve(app, "")
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/", follow_redirects=True).url.path == "/playground/"
    assert client.get("/docs").status_code == 200
    assert client.get("/openapi.json", headers={"host": "page.example"}).status_code == 403
    for header in b"", b"Bearer", b"Bearer s\xe9same", b"Basic sesame":
        assert client.post("/invoke", json=X, headers={"authorization": header}).status_code == 401
    headers = {"authorization": "Bearer sesame", "origin": "https://app.example"}
    response = client.post("/invoke", json=X, headers=headers)
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == "https://app.example"


def test_mistakes_in_the_set_up(agent):
    add_routes(app := FastAPI(), agent, "/a")
    for mistake, words in [
        (lambda: add_routes(app, agent, "/a/"), "already"),
        (lambda: add_routes(app, agent, "b"), "begins with"),
        (lambda: add_routes(app, agent, allow=["system"]), "Choose from"),
        (lambda: add_routes(app, agent, allow=["context"], context=dict), "Choose one"),
        (lambda: add_routes(app, len), "async def"),
        (lambda: create_app(agent, token=""), "A token is"),
        (lambda: Limits(max_runs=0), "at least 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()
