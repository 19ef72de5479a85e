"""Somebody other than the caller answers its questions."""

import anyio
import pytest
from fastapi import FastAPI, Header, HTTPException

from enfold import Agent, Run, ToolCall, tool
from enfold.serve import add_routes
from enfold.testing import ScriptedModel
from enfold_middleware import HumanInTheLoop


async def user(x_user: str = Header()):
    return x_user


async def manager(x_user: str = Header()):
    if not x_user.startswith("boss"):
        raise HTTPException(403)
    return x_user


async def account(x_user: str = Header()):
    return {"account": x_user}


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def client(serve, refunds):
    @tool
    async def refund(run: Run) -> str:
        """Refund."""
        refunds.append((run.caller, run.context["account"]))
        return "ok"

    model = ScriptedModel([ToolCall("1", "refund"), "For the owner."])
    agent = Agent(model, tools=[refund], middleware=[HumanInTheLoop([refund])])
    options = {"identity": user, "context": account, "approver": manager}
    return serve(agent, context_factory=lambda mail: {"account": mail.caller}, **options)


def ask(client, owner):
    client.headers["x-user"] = owner
    paused = client.post("/threads/t/messages", json={"input": "x"}).json()
    answers = {paused["additional_kwargs"]["interrupts"][0]["id"]: {"type": "approve"}}
    return {"owner": owner, "thread_id": "t", "answers": answers}


def test_an_approver_answers_and_the_turn_runs_as_the_owner(client, refunds):
    decision = ask(client, "a/b c")
    assert client.post("/threads/t/resume", json=decision).status_code == 403
    assert client.post("/approvals", json=decision).status_code == 403
    assert client.get("/approvals").status_code == 403

    client.headers.update({"x-user": "boss", "idempotency-key": "k"})
    [pending] = client.get("/approvals").json()["approvals"]
    assert (pending["owner"], pending["thread_id"]) == ("a/b c", "t")
    assert [one["id"] for one in pending["interrupts"]] == [*decision["answers"]]
    assert client.post("/approvals", json=decision | {"owner": "z"}).status_code == 404
    for _ in "12":
        done = client.post("/approvals", json=decision)
        assert done.json() == {"status": "done", "thread_id": "t"}
    assert refunds == [("a/b c", "a/b c")]
    assert client.get("/approvals").json() == {"approvals": [], "next": None}
    [answer] = client.get("/threads/t", headers={"x-user": "a/b c"}).json()["answers"]
    assert answer["by"] == "boss"


def test_an_approver_cannot_answer_its_own_question(client, refunds):
    decision = ask(client, "boss")
    assert client.get("/approvals").json()["approvals"] == []
    for route in "/approvals", "/threads/t/resume":
        assert client.post(route, json=decision).status_code == 403
    assert refunds == []


def test_the_owners_context_needs_a_factory(agent):
    with pytest.raises(ValueError, match="context_factory"):
        add_routes(FastAPI(), agent, identity=user, context=account, approver=manager)


def test_a_caller_cannot_keep_its_question_from_expiring(serve, agent):
    agent = agent.replace(middleware=[HumanInTheLoop(["pay"], expires_in=3600)])
    client = serve(agent)
    client.post("/threads/t/messages", json={"input": "pay"})
    [timer] = anyio.run(agent.threads.timers)
    assert client.get("/threads/t/mail").json()["timers"] == []
    assert client.post("/threads/t/cancel", json={"turn": timer.id}).json() == {"cancelled": False}
    assert anyio.run(agent.threads.timers) == [timer]
