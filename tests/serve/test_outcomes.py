"""An incomplete answer and a rejection, on every route."""

import json

import jsonschema
import pytest
from fastapi import FastAPI

from enfold import (
    Agent,
    AssistantMessage,
    RateLimitError,
    RejectedError,
    before_model,
    wrap_model_call,
)
from enfold.serve import add_routes
from enfold.testing import FunctionModel, ScriptedModel

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PLAIN = [
    ("/invoke", {"input": "Hi"}),
    ("/batch", {"inputs": ["Hi", "Hi"]}),
    ("/threads/t/messages", {"input": "Hi"}),
    ("/v1/chat/completions", CHAT),
]
STREAMS = [
    ("/stream", {"input": "Hi"}),
    ("/stream_events", {"input": "Hi"}),
    ("/threads/s/messages", {"input": "Hi", "stream": True}),
]


def last_event(response):
    lines = response.text.splitlines()
    return json.loads([line for line in lines if line.startswith("data: {")][-1][6:])


def raising(error):
    def reply(request):
        raise error

    return Agent(FunctionModel(reply))


@pytest.mark.parametrize("reason", ["length", "limit", "moderation"])
def test_an_incomplete_answer_says_so(serve, both_servers, reason):
    client = serve(Agent(FunctionModel(lambda _: AssistantMessage("Take 2", finish_reason=reason))))
    invoked, batched, sent = (client.post(path, json=body).json() for path, body in PLAIN[:3])
    chunk, traced, end = (last_event(client.post(path, json=body)) for path, body in STREAMS)
    resumed = client.post("/threads/t/resume").json()
    whole = [invoked["output"], *batched["output"], sent, traced["data"]["output"], end["output"]]
    for output in [*whole, resumed, chunk]:
        outcome = output["response_metadata"]
        assert (outcome["status"], outcome["stop_reason"]) == ("incomplete", reason)
    assert {output["content"] for output in whole} == {"Take 2"}
    jsonschema.validate(sent, client.get("/output_schema").json())
    thread = client.get("/threads/t").json()
    assert (thread["status"], thread["stop_reason"]) == ("incomplete", reason)
    assert thread["messages"][-1]["response_metadata"] == {"stop_reason": reason}


class OwnLimitError(RejectedError, RateLimitError):
    pass


@pytest.mark.parametrize(
    ("error", "status", "wait"),
    [
        (RejectedError("secret", status=402, reason="No."), 402, None),
        (RejectedError("No.", status=422), 422, None),
        (OwnLimitError("secret", status=429, reason="No.", retry_after=2.1), 429, 3),
        (RejectedError("No.", status=429, retry_after=float("inf")), 429, None),
        (ExceptionGroup("calls", [RejectedError("No."), RejectedError("No.")]), 403, None),
    ],
)
def test_a_rejection_has_its_status_reason_and_delay(
    serve, both_servers, caplog, error, status, wait
):
    client = serve(raising(error))
    for path, body in PLAIN:
        response = client.post(path, json=body)
        assert response.status_code == status
        assert response.headers.get("retry-after") == (wait and str(wait))
        assert response.json().get("error", response.json())["message"] == "No."
        assert "secret" not in response.text
    delay = {"retry_after": wait} if wait else {}
    for path, body in STREAMS:
        assert last_event(client.post(path, json=body)) == {
            "status_code": status,
            "message": "No.",
            **delay,
        }
    failure = last_event(client.post("/v1/chat/completions", json=CHAT | {"stream": True}))["error"]
    assert (failure["code"], failure["message"], failure.get("retry_after")) == (
        str(status),
        "No.",
        wait,
    )
    assert not [one for one in caplog.records if one.name == "enfold.serve"]


def test_a_dependency_and_a_function_can_reject(serve, agent):
    async def refuse(text: str = "") -> str:
        raise RejectedError("Pay first.", status=402)

    for client in serve(agent, dependencies=[refuse]), serve(refuse):
        response = client.post("/invoke", json={"input": "Hi"})
        assert (response.status_code, response.json()["message"]) == (402, "Pay first.")


def limited_at(*calls):
    """Turns down the model calls with these numbers, from 1."""
    seen = []

    @wrap_model_call
    async def limit(request):
        seen.append(request)
        if len(seen) in calls:
            raise RejectedError("Slow down.", status=429, retry_after=1)
        yield request

    return limit


def said(client):
    return [one["content"] for one in client.get("/threads/t").json()["messages"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mounted", [False, True])
def test_a_retry_after_429_goes_on_with_the_run(serve, agent, both_servers, stream, mounted):
    served = agent.with_middleware(limited_at(1, 2, 4))
    if mounted:  # so there are no actors
        add_routes(inner := FastAPI(), served)
        (served := FastAPI()).mount("/a", inner)
    client, body = serve(served), {"input": "weather", "stream": stream}
    texts = [client.post("/threads/t/messages", json=body).text for _ in range(4)]
    assert ["Slow down." in text for text in texts] == [True, True, True, False]
    once = ["weather", "", "Rain in Oslo", "Result: Rain in Oslo"]
    assert said(client) == once
    client.post("/threads/t/messages", json=body)
    assert said(client) == once * 2


def test_answers_can_be_sent_again_after_429(serve, agent):
    client = serve(agent.with_middleware(limited_at(2)))
    paused = client.post("/threads/t/messages", json={"input": "pay"}).json()
    body = {"answers": {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}}
    statuses = [client.post("/threads/t/resume", json=body).status_code for _ in range(3)]
    assert statuses == [429, 200, 200]
    assert said(client) == ["pay", "", "Paid 5", "Result: Paid 5"]


def test_a_message_that_was_rejected_before_it_was_stored_is_not_lost(serve):
    seen = []

    @before_model
    def limit(state, run):
        seen.append(run.id)
        if len(seen) == 2:
            raise RejectedError("Slow down.", status=429)

    client = serve(Agent(ScriptedModel([OSError(), "Hello."]), middleware=[limit]))
    statuses = [
        client.post("/threads/t/messages", json={"input": text}).status_code
        for text in ("first", "second", "second")
    ]
    assert (statuses, said(client)) == ([500, 429, 200], ["first", "second", "Hello."])


def test_a_resume_without_a_control_is_refused_and_can_be_done_later(
    serve, agent, both_servers, caplog
):
    before, after = serve(agent), serve(agent.replace(middleware=[]))
    paused = before.post("/threads/t/messages", json={"input": "pay"}).json()
    body = {"answers": {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}}
    refused = after.post("/threads/t/resume", json=body)
    streamed = last_event(after.post("/threads/t/resume", json=body | {"stream": True}))
    assert (refused.status_code, streamed["status_code"]) == (409, 409)
    assert "a control" in refused.json()["message"]
    assert "The run had HumanInTheLoop" in caplog.text
    assert before.post("/threads/t/resume", json=body).json()["content"] == "Result: Paid 5"


def test_a_structured_answer_that_was_cut_off_is_the_models_failure(serve):
    model = ScriptedModel([AssistantMessage("[1]", finish_reason="length")])
    response = serve(Agent(model, output_type=list[int])).post("/invoke", json={"input": "Hi"})
    assert (response.status_code, "cut off" in response.text) == (502, True)
