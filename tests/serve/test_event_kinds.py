"""Streamed arguments and a subagent's events, as each route's clients get them."""

import json

import pytest
from langchain_core.messages import AIMessageChunk

from enfold import Agent, AssistantMessage, ToolCall, ToolMessage, tool
from enfold.messages import ProviderData
from enfold.testing import FunctionModel


@tool
async def look(city: str) -> str:
    """Look at the sky."""
    return "grey"


def child(request):
    if isinstance(request.messages[-1], ToolMessage):
        return "Child's words."
    calls = [ToolCall("c", "look", {"city": "Oslo"})]
    return AssistantMessage("", calls, private=ProviderData("test", "SIGNATURE"))


def parent(request):
    if isinstance(request.messages[-1], ToolMessage):
        return "It rains."
    return ToolCall("p", "scout", {"task": "Look, then tell."})


@pytest.fixture
def client(serve):
    scout = Agent(FunctionModel(child), tools=[look], name="scout")
    return serve(Agent(FunctionModel(parent), tools=[scout.as_tool(description="Looks.")]))


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]


def test_thread_routes_give_a_childs_events_in_the_form_of_the_parents(client):
    response = client.post("/threads/t/messages", json={"input": "Go", "stream": True})
    seen = events(response)
    pieces = [event["text"] for event in seen if event["type"] == "tool_call"]
    assert (len(pieces), json.loads("".join(pieces))) == (3, {"task": "Look, then tell."})
    assert {(*event["path"],) for event in seen if event["type"] == "subagent"} == {("scout:p",)}
    inner = [event["event"] for event in seen if event["type"] == "subagent"]
    assert [e["message"]["type"] for e in inner if e["type"] == "reply"] == ["ai", "ai"]
    assert "SIGNATURE" not in response.text
    assert "".join(event["text"] for event in seen if event["type"] == "text") == "It rains."


def test_clients_of_text_get_the_parents_text_alone(client):
    chunks = events(client.post("/stream", json={"input": "Go"}))[1:]
    assert [chunk["content"] for chunk in chunks] == ["It", " rains.", ""]
    body = {"messages": [{"role": "user", "content": "Go"}], "stream": True}
    deltas = [
        e["choices"][0]["delta"] for e in events(client.post("/v1/chat/completions", json=body))
    ]
    assert [delta.get("content") for delta in deltas] == ["", "It", " rains.", None]


def test_langchains_chunks_add_up_to_the_call_and_the_parents_text(client):
    seen = events(client.post("/stream_events", json={"input": "Go"}))
    chunks = [e["data"]["chunk"] for e in seen if e["event"] == "on_chat_model_stream"]
    total = sum((AIMessageChunk(**chunk) for chunk in chunks), AIMessageChunk(""))
    assert total.text == "It rains."
    call = {"type": "tool_call", "id": "p", "name": "scout", "args": {"task": "Look, then tell."}}
    assert total.tool_calls == [call]
