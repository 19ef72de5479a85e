"""What a client may not send, and what it is not told."""

from dataclasses import dataclass
from typing import TypedDict

import pytest
from fastapi import HTTPException

from enfold import Agent, AuthError, RateLimitError, StoreError
from enfold.serve import Limits
from enfold.testing import FunctionModel, ScriptedModel

RUN_ROUTES = ["/invoke", "/stream", "/stream_events", "/threads/t/messages"]
CALL = {"type": "ai", "content": "", "tool_calls": [{"id": "1", "name": "pay", "args": {}}]}
RESULT = {"type": "tool", "content": "x", "tool_call_id": "1"}
IMAGE = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
NEEDS_LEAVE = [
    ("system_messages", [{"role": "system", "content": "x"}, "hi"]),
    ("system_messages", [{"role": "developer", "type": "human", "content": "x"}]),
    ("system_messages", {"messages": [["system", "x"]]}),
    ("tool_calls", [CALL, RESULT, "hi"]),
    ("tool_calls", [RESULT, "hi"]),
    ("image_urls", {"role": "user", "content": [IMAGE]}),
]


def test_messages_that_need_the_servers_leave(serve, agent):
    strict = serve(agent)
    lenient = serve(agent, allow=["system_messages", "tool_calls", "image_urls"])
    for permission, input in NEEDS_LEAVE:
        for route in *RUN_ROUTES, "/batch":
            refused = strict.post(route, json={"input": input, "inputs": [input]})
            assert (refused.status_code, permission in refused.text) == (422, True)
        assert lenient.post("/invoke", json={"input": input}).status_code == 200


def test_state_and_context_need_leave_and_must_fit(serve):
    @dataclass
    class Context:
        plan: str = "free"

    class State(TypedDict, total=False):
        count: int

    model = FunctionModel(lambda request: f"{request.run.context.plan} {request.state['count']}")
    agent = Agent(model, context_schema=Context, state_schema=State)
    strict, lenient = serve(agent), serve(agent, allow=["state", "context"])

    def send(client, **configurable):
        return client.post("/invoke", json={"input": "x", "config": {"configurable": configurable}})

    good = {"state": {"count": 2}, "context": {"plan": "pro"}}
    assert send(lenient, **good).json()["output"]["content"] == "pro 2"
    for key, value in good.items():
        assert send(strict, **{key: value}).status_code == 422
        assert (
            strict.post("/threads/t/messages", json={"input": "x", key: value}).status_code == 422
        )
    for bad in {"state": {"count": "x"}}, {"state": {"jump_to": "tools"}}, {"context": {"plan": 1}}:
        assert send(lenient, **bad).status_code == 422
    smuggled = {"input": {"messages": ["x"], "count": 2}}
    assert strict.post("/invoke", json=smuggled).status_code == 422
    options = strict.get("/config_schema").json()["properties"]["configurable"]["properties"]
    assert [*options] == ["thread_id"]


def test_other_pages_are_kept_out(serve, agent, both_servers):
    def status(client, **headers):
        return client.post("/invoke", json={"input": "x"}, headers=headers).status_code

    client = serve(agent)
    port = client.base_url.port
    assert status(client, origin=f"http://127.0.0.1:{port}") == 200
    assert status(client, host=f"localhost:{port}") == 200
    for origin in "https://page.example", "null", "http://127.0.0.1:1":
        assert status(client, origin=origin) == 403
    for host in "page.example", "127.0.0.1.page.example", "localhost.page.example":
        assert status(client, host=f"{host}:{port}", origin=f"http://{host}:{port}") == 403
    for route in "/threads/t", "/playground/", "/v1/models", "/input_schema":
        assert client.get(route, headers={"host": "page.example"}).status_code == 403

    client = serve(agent, allowed_hosts=["api.example"], allowed_origins=["https://app.example"])
    assert status(client, host="api.example", origin="https://app.example") == 200
    assert status(client, host="api.example", origin="https://page.example") == 403


def test_limits(serve, agent, both_servers):
    limits = Limits(max_body_bytes=20_000, max_depth=8, max_batch=2, max_messages=3)
    client = serve(agent, limits=limits)
    for route in RUN_ROUTES:
        assert client.post(route, json={"input": "x" * 20_000}).status_code == 413
        assert client.post(route, json={"input": ["x"] * 4}).status_code == 422
    assert client.post("/invoke", content=iter([b" " * 10_001] * 2)).status_code == 413
    for depth in 8, 9000:
        body = b'{"input": "x", "kwargs": %b}' % (b"[" * depth + b"]" * depth)
        assert "nested more than 8" in client.post("/invoke", content=body).json()["message"]
    assert client.post("/invoke", json={"input": "[" * 100}).status_code == 200
    assert client.post("/batch", json={"inputs": [*"abc"]}).status_code == 422
    assert client.post("/batch", json={"inputs": [*"ab"], "config": [{}]}).status_code == 422
    assert client.post("/batch", json={"inputs": []}).json()["output"] == []


def test_malformed_bodies(serve, agent):
    client = serve(agent)
    bodies = [b"", b"{", b"[]", b"\xff", b'{"input": "\xff"}', b'{"input": "\\ud800"}']
    bodies += [b'{"input": %b}' % one for one in (b"null", b"1e999", b"[]", b"{}", b"9" * 5000)]
    bodies += [b'{"input": {"role": "user"}}', b'{"input": "x", "config": 1}']
    for body in bodies:
        response = client.post("/invoke", content=body)
        assert (response.status_code, type(response.json()["detail"])) == (422, list), body


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("secret"), 500),
        (AuthError("secret"), 502),
        (RateLimitError("secret", retry_after=2), 503),
        (StoreError("secret"), 503),
    ],
)
def test_errors_reveal_nothing_and_are_logged(serve, caplog, error, status):
    client = serve(Agent(ScriptedModel([error] * 6)))
    body = {"input": "x", "inputs": ["x"], "messages": [{"role": "user", "content": "x"}]}
    for route in *RUN_ROUTES, "/batch", "/v1/chat/completions":
        response = client.post(route, json=body)
        assert "secret" not in response.text
        if "stream" in route:
            assert f'event: error\ndata: {{"status_code":{status},' in response.text
            assert "event: end" not in response.text
        else:
            assert response.status_code == status
    assert [one.exc_info[1] for one in caplog.records if one.name == "enfold.serve"] == [error] * 6


def test_a_hook_can_choose_what_the_client_is_told(serve):
    client = serve(Agent(ScriptedModel([HTTPException(402, "Out of credit.")] * 2)))
    response = client.post("/invoke", json={"input": "x"})
    assert (response.status_code, response.json()["detail"]) == (402, "Out of credit.")
    assert "Out of credit." in client.post("/stream", json={"input": "x"}).text


def test_an_identity_that_is_not_an_id_is_the_servers_fault(serve, agent, caplog):
    client = serve(agent, identity=lambda: object())
    assert client.get("/threads/t").status_code == 500
    assert "Return the caller's id" in caplog.text
