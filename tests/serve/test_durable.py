"""A thread's turn outlives its request: keys, receipts, events, cancels and mail."""

import json
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import FastAPI, Header
from fastapi.testclient import TestClient

from enfold import Agent, AssistantMessage, Run, ToolCall, tool
from enfold.actors import Actors
from enfold.serve import Limits, add_routes
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel

LATER = {"input": "x", "wait": False}
ON_THREAD = {"input": "x", "config": {"configurable": {"thread_id": "t"}}}
CHAT = {"messages": [{"role": "user", "content": "x"}]}


async def user(x_user: str = Header("a")):
    return x_user


class Halting:
    """A model that says "one ", and "two" once it is let go."""

    def __init__(self):
        self.calls, self.free, self.contexts = 0, threading.Event(), []

    async def answer(self, request):
        self.calls += 1
        yield "one "
        while not self.free.is_set():
            await anyio.sleep(0.005)
        self.contexts.append(request.run.context and dict(request.run.context))
        yield "two"

    def agent(self, store=None):
        return Agent(FunctionModel(self.answer), name="halting", store=store)


def frames(lines):
    """Each event as its id and its data."""
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = line[4:]
        elif line.startswith("data: "):
            yield id, json.loads(line[6:])


def said(client):
    return [one["content"] for one in client.get("/threads/t").json().get("messages", ())]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/invoke", ON_THREAD),
        ("/batch", {"inputs": ["x"], "config": ON_THREAD["config"]}),
        ("/stream", ON_THREAD),
        ("/stream_events", ON_THREAD),
        ("/threads/t/messages", {"input": "x"}),
        ("/threads/t/messages", {"input": "x", "stream": True}),
        ("/threads/t/messages", LATER),
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | {"stream": True}),
    ],
)
@pytest.mark.parametrize("has_lifespan", [True, False])
@pytest.mark.anyio
async def test_the_run_goes_on_in_an_open_context_when_its_client_leaves(route, body, has_lifespan):
    async def session():
        value = {"open": True}
        yield value
        value["open"] = False

    model, app, left = Halting(), FastAPI(), anyio.Event()
    add_routes(app, agent := model.agent(), context=session)
    parts = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if parts:
            return parts.pop()
        await left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": route, "query_string": b""}
    scope["headers"] = [(b"x-thread-id", b"t")]
    lifespan = app.router.lifespan_context(app) if has_lifespan else agent
    async with lifespan, anyio.create_task_group() as group:
        group.start_soon(app, scope, receive, send)
        while not model.calls:
            await anyio.sleep(0.001)
        left.set()
        await anyio.sleep(0.02)
        model.free.set()
    assert [one.text for one in await agent.history("t")] == ["x", "one two"]
    assert model.contexts == [{"open": True}]


def test_a_stream_is_picked_up_and_stopped_on_another_replica(serve, both_servers, tmp_path):
    model = Halting()
    first, second = (serve(model.agent(SQLiteStore(tmp_path / "db"))) for _ in "12")
    body = {"input": "x", "stream": True}
    with first.stream("POST", "/threads/t/messages", json=body) as response:
        seen = frames(response.iter_lines())
        (_, turn), (cursor, text) = next(seen), next(seen)
    assert (turn["type"], text["text"]) == ("turn", "one ")
    view = second.get("/threads/t").json()
    assert view["turn"] == {"id": turn["id"], "status": "running", "after": None}

    with second.stream("GET", "/threads/t/events", headers={"last-event-id": cursor}) as response:
        model.free.set()
        rest = [*frames(response.iter_lines())]
    shown = "one "
    for _, event in rest:
        shown = "" if event["type"] == "withdrawn" else shown + event.get("text", "")
    assert (shown, rest[-1][1]["output"]["content"], model.calls) == ("one two", "one two", 1)
    again = second.get("/threads/t/events", headers={"last-event-id": rest[-1][0]})
    assert again.status_code == second.get("/threads/t/events").status_code == 204
    assert second.get("/threads/t").json()["turn"] is None

    model.free.clear()
    with first.stream("POST", "/threads/t/messages", json=body) as response:
        seen = frames(response.iter_lines())
        (_, later), _ = next(seen), next(seen)
        for id, is_stopped in (turn["id"], False), (later["id"], True):
            cancel = second.post("/threads/t/cancel", json={"turn": id})
            assert cancel.json() == {"cancelled": is_stopped}
        assert [one["status_code"] for _, one in seen] == [409]
    assert second.get("/threads/t").json()["status"] == "cancelled"


def test_a_receipt_leads_its_owner_alone_to_the_outcome(serve):
    model = Halting()
    client = serve(model.agent(), identity=user)
    sent = client.post("/threads/t/messages", json=LATER)
    id, place = sent.json()["id"], sent.url.join(sent.headers["location"])
    assert (sent.status_code, client.get(place, params={"wait": 0.01}).status_code) == (202, 202)
    other = {"x-user": "b"}
    for url in place, f"/threads/t/events?turn={id}", f"/threads/t/events?after={id}..0.0.0.0":
        assert client.get(url, headers=other).status_code == 404
    assert not client.post("/threads/t/cancel", json={"turn": id}, headers=other).json()[
        "cancelled"
    ]
    assert client.get("/threads/t/events?after=junk").status_code == 422
    model.free.set()
    assert client.get(place, params={"wait": 30}).json()["content"] == "one two"
    assert client.get(place).json()["content"] == "one two"


def test_a_stored_failure_is_not_quoted(serve, agent):
    client = serve(agent)
    id = client.post("/threads/t/messages", json=LATER | {"input": "fail"}).json()["id"]
    for url in f"/threads/t/turns/{id}?wait=30", f"/threads/t/events?turn={id}":
        text = client.get(url).text
        assert "Internal Server Error" in text and "secret" not in text


def test_a_key_sends_once(serve, agent):
    client = serve(agent)
    client.headers.update({"idempotency-key": "k", "x-thread-id": "t"})
    assert client.post("/invoke", json=ON_THREAD).json()["output"]["content"] == "1: x"
    assert client.post("/threads/t/messages", json={"input": "x"}).json()["content"] == "1: x"
    assert "1: x" in client.post("/v1/chat/completions", json=CHAT | {"stream": True}).text
    refused = client.post("/threads/t/messages", json={"input": "private"})
    assert (refused.status_code, "private" in refused.text) == (422, False)
    assert client.post("/invoke", json={"input": "x"}).status_code == 422
    for _ in "12":
        client.post("/batch", json={"inputs": ["y", "y"], "config": ON_THREAD["config"]})
    assert said(client) == ["x", "1: x", "y", "3: y", "y", "5: y"]


def test_answers_with_a_key_can_be_repeated_and_mail_waits_behind_a_pause(serve, agent):
    client = serve(agent)
    paused = client.post("/threads/t/messages", json={"input": "pay"}).json()
    waiting = client.post("/threads/t/messages", json=LATER).json()["id"]
    assert client.get("/threads/t").json()["turn"] is None
    body = {"answers": {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}}
    once = {"idempotency-key": "k"}
    id = client.post("/threads/t/resume", json=body | {"wait": False}, headers=once).json()["id"]
    assert client.get(f"/threads/t/turns/{waiting}?wait=30").json()["content"] == "5: x"
    assert client.get(f"/threads/t/turns/{id}").json()["content"] == "Result: Paid 5"
    again = client.post("/threads/t/resume", json=body, headers=once)
    assert again.json()["content"] == "Result: Paid 5"


def test_a_caller_lists_and_cancels_its_mail_and_timers(serve, agent):
    @tool
    async def remind(run: Run) -> str:
        """Set a reminder."""
        await actors.tell(run.thread_id, "Ring.", delay=3600)
        return "Set."

    script = ScriptedModel([ToolCall("1", "remind"), ToolCall("2", "pay", {"amount": 1})])
    actors = Actors(agent.replace(model=script, tools=[remind, *agent.tools]))
    client = serve(actors, identity=user)
    client.post("/threads/t/messages", json={"input": "Remind me."})
    client.post("/threads/t/messages", json=LATER)
    empty = {"mail": [], "timers": []}
    assert client.get("/threads/t/mail", headers={"x-user": "b"}).json() == empty
    [mail], [timer] = client.get("/threads/t/mail").json().values()
    assert [one["messages"][0]["content"] for one in (mail, timer)] == ["x", "Ring."]
    for one in mail, timer:
        assert client.post("/threads/t/cancel", json={"turn": one["id"]}).json()["cancelled"]
        assert client.get(f"/threads/t/turns/{one['id']}").status_code == 409
    assert client.get("/threads/t/mail").json() == empty


def test_without_a_lifespan_a_told_message_is_run(agent):
    add_routes(app := FastAPI(), agent)
    client = TestClient(app)
    id = client.post("/threads/t/messages", json=LATER).json()["id"]
    assert client.get(f"/threads/t/turns/{id}").json()["content"] == "1: x"


def test_the_list_has_titles_recent_threads_and_incomplete_ones(serve):
    cut = AssistantMessage("Cu", finish_reason="length")
    client = serve(Agent(ScriptedModel(["ok", cut, "ok"])), identity=user)
    assert client.patch("/threads/b", json={"metadata": {"title": "B"}}).status_code == 404
    for name in "bca":
        client.post(f"/threads/{name}/messages", json={"input": "x"})
    client.patch("/threads/b", json={"metadata": {"title": "B"}})
    assert client.patch("/threads/b", json={"metadata": {"x": "x" * 9000}}).status_code == 422
    first = client.get("/threads?order=recent&limit=2").json()
    last = client.get("/threads", params={"order": "recent", "after": first["next"]}).json()
    rows = [
        (one["id"], one["status"], one["metadata"]) for one in first["threads"] + last["threads"]
    ]
    assert rows == [("a", "done", {}), ("c", "incomplete", {}), ("b", "done", {"title": "B"})]
    for status, ids in ("done", ["a", "b"]), ("incomplete", ["c"]):
        assert [
            one["id"] for one in client.get(f"/threads?status={status}").json()["threads"]
        ] == ids


def test_mail_in_memory_counts_as_runs_though_no_client_waits(serve):
    model = Halting()
    client = serve(model.agent(), limits=Limits(max_runs=2))
    statuses = [client.post(f"/threads/{id}/messages", json=LATER).status_code for id in "abc"]
    model.free.set()
    assert statuses == [202, 202, 429]


@pytest.mark.parametrize("has_factory", [True, False])
@pytest.mark.anyio
async def test_a_turn_is_taken_over_only_with_its_context(tmp_path, has_factory, caplog):
    async def account(x_user: str = Header("a")):
        return {"account": x_user}

    @asynccontextmanager
    async def replica():
        factory = (lambda mail: {"account": mail.caller}) if has_factory else None
        app, agent = FastAPI(), model.agent(SQLiteStore(tmp_path / "db"))
        add_routes(app, agent, identity=user, context=account, context_factory=factory)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        async with app.router.lifespan_context(app), client:
            yield client

    async def send_and_hang():
        async with replica() as client:
            await client.post("/threads/t/messages", json={"input": "x"})

    model = Halting()
    async with anyio.create_task_group() as group:
        group.start_soon(send_and_hang)
        while not model.calls:
            await anyio.sleep(0.005)
        group.cancel_scope.cancel()
    model.free.set()
    async with replica() as client:
        if not has_factory:
            while "no context_factory" not in caplog.text:
                await anyio.sleep(0.005)
            assert model.calls == 1
            assert (await client.post("/threads/t/resume")).json()["content"] == "one two"
    assert model.contexts == [{"account": "a"}]
