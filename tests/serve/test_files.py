"""Files over the routes: in, through a thread to each provider's API, and out again."""

import json

import openai
import pytest

from enfold import Agent, File
from enfold.stores import SQLiteStore
from support.http_server import Server
from support.wire import APIS, model_for, reply, sdk_complaints

PDF = File.from_bytes(b"%PDF-1.7\n" + bytes(range(256)) * 400, "application/pdf", name="q3.pdf")
URL = f"data:application/pdf;base64,{PDF.base64}"
PART = {"type": "file", "file": {"filename": "q3.pdf", "file_data": URL}}
ON_THE_WIRE = {
    "openai-chat": PART,
    "openai-responses": {"type": "input_file", "filename": "q3.pdf", "file_data": URL},
    "anthropic": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF.base64},
        "title": "q3.pdf",
    },
    "bedrock": {
        "document": {"format": "pdf", "name": "document-1", "source": {"bytes": PDF.base64}}
    },
}


@pytest.fixture
def provider():
    with Server() as server:
        yield server


def asking(part):
    return {"role": "user", "content": [{"type": "text", "text": "Summarize."}, part]}


def sent_part(provider):
    return (provider.sent.get("messages") or provider.sent["input"])[0]["content"][1]


@pytest.mark.parametrize("api", APIS)
def test_a_pdf_goes_through_a_thread_to_the_provider(provider, serve, both_servers, api, tmp_path):
    provider.answer(reply(api, "Sales rose."))
    # The second server has only the database, so its request is built from what was stored.
    for input in (asking(PART), "By how much?"):
        client = serve(Agent(model_for(api, provider.url), store=SQLiteStore(tmp_path / "t.db")))
        answer = client.post("/threads/t/messages", json={"input": input})
        assert answer.json()["content"] == "Sales rose."
        assert sdk_complaints(api, provider.sent) is None
        assert sent_part(provider) == ON_THE_WIRE[api]
    assert client.get("/threads/t").json()["messages"][0]["content"] == asking(PART)["content"]


def test_openais_client_and_langchains_form(provider, serve):
    provider.answer(reply("anthropic", "Sales rose."))
    client = serve(Agent(model_for("anthropic", provider.url)))
    with openai.OpenAI(base_url=f"{client.base_url}v1", api_key="none") as sdk:
        sdk.chat.completions.create(model="agent", messages=[asking(PART)])
    assert sent_part(provider) == ON_THE_WIRE["anthropic"]
    block = {"base64": PDF.base64, "mime_type": PDF.media_type, "extras": {"filename": "q3.pdf"}}
    client.post("/invoke", json={"input": asking({"type": "file", **block})}).raise_for_status()
    assert sent_part(provider) == ON_THE_WIRE["anthropic"]


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ({"file_data": "data:application/zip;base64,UEs="}, "application/zip"),
        ({"file_data": "data:application/pdf;base64,%%%"}, "base64"),
        ({"file_data": "data:nonsense;base64,UEs="}, "media type"),
        ({"file_data": "UEs="}, "media type"),
        ({"file_id": "file-1"}, "file_data"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_not_stored(provider, serve, file, advice):
    client = serve(Agent(model_for("anthropic", provider.url)))
    message = asking({"type": "file", "file": file})
    for route, body in [
        ("/threads/t/messages", {"input": message}),
        ("/invoke", {"input": message}),
        ("/v1/chat/completions", {"messages": [message]}),
    ]:
        response = client.post(route, json=body)
        assert response.status_code == 422
        assert advice in response.text
    response = client.post("/threads/t/messages", json={"input": message, "stream": True})
    if response.status_code != 422:
        assert json.loads(response.text.rpartition("data: ")[2])["status_code"] == 422
    assert client.get("/threads/t").status_code == 404
    assert not provider.requests
