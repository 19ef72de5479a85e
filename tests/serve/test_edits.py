"""A client may approve or reject a call. It may edit or answer one only where that is allowed."""

import pytest

from enfold import Agent, Run, ToolCall
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop

EDITS = [{"type": "edit", "args": {"amount": 900}}, {"type": "respond", "message": "Paid 900"}]


def calling(call, **options):
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call

    return Agent(FunctionModel(reply), **options)


def pause(client):
    paused = client.post("/threads/t/messages", json={"input": "pay"}).json()
    return paused["additional_kwargs"]["interrupts"][0]


def resume(client, question, answer, **more):
    return client.post("/threads/t/resume", json={"answers": {question["id"]: answer}, **more})


@pytest.mark.parametrize("nested", [False, True])
def test_an_edit_is_refused_and_the_question_stays(serve, agent, both_servers, nested):
    parent = calling(ToolCall("1", "agent", {"task": "pay"}), tools=[agent.as_tool()])
    client = serve(parent if nested else agent)
    question = pause(client)
    before = client.get("/threads/t").json()
    for answer in EDITS:
        for stream in False, True:
            refused = resume(client, question, answer, stream=stream)
            assert refused.status_code == 422
            assert "allow=['edits']" in refused.json()["message"]
    assert resume(client, question, {"args": {"amount": 900}}).status_code == 422
    assert client.get("/threads/t").json() == before
    assert resume(client, question, {"type": "approve"}).json()["content"] == "Result: Paid 5"


@pytest.mark.parametrize("answer", EDITS)
def test_the_server_can_allow_edits(serve, agent, answer):
    client = serve(agent, allow=["edits"])
    assert "Paid 900" in resume(client, pause(client), answer).json()["content"]


@pytest.mark.parametrize("allow", [[], ["edits"]])
def test_every_route_offers_only_what_the_client_may_send(serve, agent, allow):
    client = serve(agent, allow=allow)
    chat = {"messages": [{"role": "user", "content": "pay"}]}

    def on(thread):
        return {"config": {"configurable": {"thread_id": thread}}}

    responses = [
        client.post("/invoke", json={"input": "pay", **on("a")}),
        client.post("/batch", json={"inputs": ["pay"], **on("b")}),
        client.post("/stream", json={"input": "pay", **on("c")}),
        client.post("/stream_events", json={"input": "pay", **on("d")}),
        client.post("/threads/e/messages", json={"input": "pay"}),
        client.post("/threads/f/messages", json={"input": "pay", "stream": True}),
        client.post("/threads/f/resume"),
        client.get("/threads/f"),
        client.post("/v1/chat/completions", json=chat, headers={"x-thread-id": "g"}),
        client.post(
            "/v1/chat/completions", json=chat | {"stream": True}, headers={"x-thread-id": "h"}
        ),
    ]
    for response in responses:
        offered = [
            word
            for word in ("approve", "edit", "reject", "respond")
            if f'"{word}"' in response.text
        ]
        assert offered == (
            ["approve", "edit", "reject", "respond"] if allow else ["approve", "reject"]
        )


@pytest.mark.parametrize("decisions", [["respond"], ["edit", "respond"]])
def test_a_question_that_takes_only_edits_offers_nothing(serve, agent, decisions):
    rule = HumanInTheLoop({"pay": {"allowed_decisions": decisions}})
    client = serve(agent.replace(middleware=[rule]))
    question = pause(client)
    assert (question["payload"]["allowed_decisions"], question["schema"]) == ([], {"not": {}})
    assert resume(client, question, EDITS[1]).status_code == 422


def test_an_ordinary_question_takes_any_answer(serve):
    async def choose(run: Run) -> str:
        """Ask what to do."""
        return run.interrupt({"question": "What next?"})["type"]

    client = serve(calling(ToolCall("1", "choose"), tools=[choose]))
    assert resume(client, pause(client), {"type": "edit"}).json()["content"] == "edit"
