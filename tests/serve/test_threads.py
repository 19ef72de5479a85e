"""The thread routes, and what keeps callers apart."""

import json

import pytest
from fastapi import Header

from enfold import Agent, Run, SystemMessage, ToolCall, before_agent, tool
from enfold.testing import ScriptedModel


async def user(x_user: str = Header("")):
    return x_user


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]


def pause(client, thread="t"):
    output = client.post(f"/threads/{thread}/messages", json={"input": "pay"}).json()
    return output["additional_kwargs"]["interrupts"][0]["id"]


def test_a_thread_from_its_start_to_its_deletion(serve, agent, both_servers):
    client = serve(agent, allow=["edits"])
    assert client.get("/threads/t").status_code == 404
    id = pause(client)
    thread = client.get("/threads/t").json()
    assert (thread["status"], [one["id"] for one in thread["interrupts"]]) == ("paused", [id])
    assert client.post("/threads/t/messages", json={"input": "more"}).status_code == 409

    answers = {id: {"type": "edit", "args": {"amount": 2}}}
    seen = events(client.post("/threads/t/resume", json={"answers": answers, "stream": True}))
    kinds = [*dict.fromkeys(one["type"] for one in seen)]
    assert kinds == ["turn", "tool_start", "tool_end", "text", "reply", "end"]
    assert seen[-1]["output"]["content"].endswith("Paid 2")
    thread = client.get("/threads/t").json()
    assert [one["type"] for one in thread["messages"]] == ["human", "ai", "tool", "ai"]
    again = client.post("/threads/t/resume", json={"answers": answers})
    assert again.json()["content"].endswith("Paid 2")
    for stale in {id: {"type": "approve"}}, {"unknown": 1}:
        assert client.post("/threads/t/resume", json={"answers": stale}).status_code == 409

    assert client.post("/threads/t/cancel").json() == {"cancelled": False}
    assert client.delete("/threads/t").json() == {"deleted": True}
    assert client.delete("/threads/t").status_code == client.get("/threads/t").status_code == 404


def test_messages_have_ids_and_one_that_is_sent_twice_is_added_once(serve):
    client = serve(Agent(ScriptedModel(["Hello."])))
    body = {"input": {"role": "user", "content": "Hi", "id": "mine"}}
    seen = events(client.post("/threads/t/messages", json=body | {"stream": True}))
    [reply] = [one["message"] for one in seen if one["type"] == "reply"]
    again = client.post("/threads/t/messages", json=body)
    assert (again.status_code, "that id" in again.json()["message"]) == (409, True)
    assert [one["id"] for one in client.get("/threads/t").json()["messages"]] == [
        "mine",
        reply["id"],
    ]


def test_a_bad_answer_leaves_the_thread_waiting(serve, agent):
    client = serve(agent)
    id = pause(client)
    refused = client.post("/threads/t/resume", json={"answers": {id: "yes"}, "stream": True})
    assert (refused.status_code, "does not fit" in refused.json()["message"]) == (422, True)
    done = client.post("/threads/t/resume", json={"answers": {id: {"type": "approve"}}})
    assert done.json()["content"] == "Result: Paid 5"


def test_a_pause_without_a_thread_says_what_to_do(serve, agent):
    response = serve(agent).post("/invoke", json={"input": "pay"})
    assert (response.status_code, "thread id" in response.json()["detail"]) == (409, True)


def test_callers_cannot_reach_each_others_threads(serve, agent):
    client = serve(agent, identity=user)
    assert client.get("/threads").status_code == 401
    client.headers["x-user"] = "a"
    id = pause(client)
    for other in "b", "A", "a/", "a%2F", "a" * 600:
        client.headers["x-user"] = other
        assert client.get("/threads").json()["threads"] == []
        assert client.get("/threads/t").status_code == 404
        answers = {"answers": {id: {"type": "approve"}}}
        assert client.post("/threads/t/resume", json=answers).status_code == 404
        assert client.delete("/threads/t").status_code == 404
        own = client.post("/threads/t/messages", json={"input": "x"}).json()
        assert (own["content"], own["response_metadata"]["thread_id"]) == ("1: x", "t")
    client.headers["x-user"] = "a"
    assert [one["id"] for one in client.get("/threads?status=paused").json()["threads"]] == ["t"]


def test_open_routes_on_the_same_store_do_not_reach_owned_threads(serve, agent):
    owned, public = serve(agent, identity=user), serve(agent, allow=["list_threads"])
    owned.headers["x-user"] = "a"
    pause(owned)
    assert public.get("/threads?limit=1").json() == {"threads": [], "next": None}
    assert public.get("/threads/a%2Ft").status_code == 404
    body = {"input": "x", "config": {"configurable": {"thread_id": "a/t"}}}
    assert public.post("/invoke", json=body).status_code == 422


def test_listing_needs_an_identity_or_leave_and_comes_in_pages(serve, agent):
    assert serve(agent).get("/threads").status_code == 404
    client = serve(agent, allow=["list_threads"])
    for name in "a", "b c", "ü":
        pause(client, name)
    first = client.get("/threads?limit=2").json()
    last = client.get("/threads", params={"limit": 2, "after": first["next"]}).json()
    assert [one["id"] for one in first["threads"] + last["threads"]] == ["a", "b c", "ü"]
    assert last["next"] is None


def test_history_leaves_out_system_messages_and_state(serve, agent):
    @before_agent
    def brief(state, run):
        return {"append": [SystemMessage("secret")], "note": "also secret"}

    client = serve(Agent(ScriptedModel(["ok"]), middleware=[brief]))
    client.post("/threads/t/messages", json={"input": "x"})
    assert "secret" not in (text := client.get("/threads/t").text)
    assert "ok" in text


def test_progress_with_no_json_form_does_not_break_the_stream(serve):
    @tool
    async def work(run: Run) -> str:
        """Work."""
        await run.emit({"done": 1})
        await run.emit(object())
        return "ok"

    client = serve(Agent(ScriptedModel([ToolCall("1", "work"), "ok"]), tools=[work]))
    seen = events(client.post("/threads/t/messages", json={"input": "x", "stream": True}))
    assert [one["data"] for one in seen if one["type"] == "progress"] == [{"done": 1}, None]


@pytest.mark.parametrize("id", ["", "..", "a\n", "a\0", "x" * 129, 1.5, True])
def test_unfit_thread_ids(serve, agent, id):
    body = {"input": "x", "config": {"configurable": {"thread_id": id}}}
    assert serve(agent).post("/invoke", json=body).status_code == 422
