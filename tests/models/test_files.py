"""Files on their way to a model: as documents, as text, or refused without harm to the thread."""

import json

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    BadRequestError,
    ContextOverflowError,
    File,
    Image,
    RejectedError,
    ServerError,
    ToolCall,
    tool,
    transform_input,
)
from enfold.models import Model
from enfold.testing import ScriptedModel
from enfold_middleware import ModelFallback, PromptCaching
from support.http_server import Answer
from support.wire import model_for, reply, sdk_complaints

pytestmark = pytest.mark.anyio

PDF = File.from_bytes(b"%PDF-1.7 \xff", "application/pdf", name="报告 v1.2.pdf")
ZIP = File.from_bytes(b"PK\x03\x04\xff", "application/zip", name="all.zip")
DOC = File.from_bytes(b"\xd0\xcf", "application/msword")
CSV = File.from_bytes("city\nTromsø".encode("latin-1"), "text/csv; charset=latin-1", name="a.csv")


class TextOnly(Model):
    async def generate(self, request, emit):
        return AssistantMessage(" | ".join(message.content for message in request.messages))


def returning(value):
    @tool
    async def fetch():
        """Get the files."""
        return value

    return fetch


async def with_result(api, server, value, name=None, **options):
    server.answer(reply(api, calls=[("call_1", "fetch", {})]), reply(api, "Read."))
    agent = Agent(model_for(api, server.url, name), tools=[returning(value)], **options)
    return await agent.run(["Compare.", PDF])


async def test_documents_in_input_and_results_fit_the_sdk(api, server):
    await with_result(api, server, ["Here.", PDF], middleware=[PromptCaching()])
    assert sdk_complaints(api, server.sent) is None
    assert json.dumps(server.sent).count(PDF.base64) == 2


@pytest.mark.parametrize("name", ["anthropic.claude-sonnet-5", "amazon.nova-pro-v1:0"])
async def test_bedrocks_rules_for_documents(server, name):
    await with_result("bedrock", server, PDF, name, middleware=[PromptCaching()])
    first, _, last = (turn["content"] for turn in server.sent["messages"])
    second = last[0]["toolResult"]["content"] if "claude" in name else last[2:]
    assert [first[1]["document"]["name"], second[0]["document"]["name"]] == [
        "document-1",
        "document-2",
    ]
    assert PDF.name in first[2]["text"]


async def test_mistral_has_a_part_of_its_own(server):
    server.answer(reply("openai-chat", "Read."))
    await model_for("openai-chat", server.url, "mistral-medium", provider="mistral").ask([PDF])
    (part,) = server.sent["messages"][0]["content"]
    assert part["document_url"] == f"data:application/pdf;base64,{PDF.base64}"


async def test_a_text_file_is_text_on_every_model(api, server):
    await with_result(api, server, CSV)
    assert "city\\nTromsø" in json.dumps(server.sent, ensure_ascii=False)
    assert sdk_complaints(api, server.sent) is None
    output = (await Agent(TextOnly()).run(["Read.", CSV])).output
    assert (
        output == "Read.\n[Start of the file 'a.csv' (text/csv)]\ncity\nTromsø\n[End of the file]"
    )


@pytest.mark.parametrize(
    ("api", "name", "options", "taken"),
    [
        ("openai-chat", None, {}, [PDF]),
        ("openai-chat", "o3-mini", {}, []),
        ("openai-chat", "llama", {"provider": "groq"}, []),
        ("openai-chat", "llama", {"file_types": ["application/zip"]}, [ZIP]),
        ("openai-responses", None, {}, [PDF, DOC]),
        ("anthropic", None, {}, [PDF]),
        ("bedrock", None, {}, [PDF, DOC]),
        ("bedrock", "amazon.nova-micro-v1:0", {}, []),
    ],
)
def test_what_each_model_takes(api, name, options, taken):
    model = model_for(api, "http://127.0.0.1:1", name, **options)
    assert [*filter(model.supports_file, [PDF, DOC, ZIP, CSV])] == taken
    assert [*filter(model.with_middleware().supports_file, [PDF, DOC, ZIP, CSV])] == taken


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        (ZIP, "application/zip"),
        (CSV.replace(media_type="text/csv"), "charset"),
        (File(b"abc-", "text/plain; charset=punycode"), "charset"),
        (File(b"\x89PNG", "image/png"), "Image"),
    ],
)
async def test_a_type_that_the_model_cannot_take_is_not_stored(api, server, file, advice):
    agent = Agent(model_for(api, server.url))
    with pytest.raises(RejectedError, match=advice):
        await agent.run(["Read.", file], thread_id="t")
    with pytest.raises(BadRequestError, match=advice):
        await agent.model.ask(["Read.", file])
    assert await agent.threads.get("t") is None
    assert not server.requests


async def test_a_hook_may_convert_a_file_first():
    @transform_input
    async def unzip(messages, run):
        return [message.replace(content="unzipped") for message in messages]

    assert (await Agent(TextOnly(), middleware=[unzip]).run([ZIP])).output == "unzipped"


async def test_such_a_file_makes_a_result_an_error(api, server):
    result = (await with_result(api, server, ["Order 7 is placed.", ZIP])).messages[2]
    assert result.is_error
    assert isinstance(result.content, str)
    assert all(words in result.text for words in ("did run", "Order 7", "all.zip"))
    assert sdk_complaints(api, server.sent) is None


async def test_a_file_in_a_dict_follows_its_json():
    model = ScriptedModel([ToolCall("1", "fetch"), "Read."])
    result = await Agent(model, tools=[returning({"n": 1, "files": [CSV]})]).run("Go")
    text, file = result.messages[2].content
    assert file == CSV
    assert "a.csv" in json.loads(text)["files"][0]


async def test_a_thread_goes_on_under_a_model_that_reads_less():
    reader = Agent(ScriptedModel(["Read."]))
    await reader.run([PDF], thread_id="t")
    result = await Agent(TextOnly(), store=reader.store).run("More", thread_id="t")
    assert "cannot read" in result.output
    assert result.messages[0].content == (PDF,)


async def test_a_fallback_does_not_answer_without_the_file():
    fallback = ModelFallback(TextOnly(), ScriptedModel(["Read."]))
    agent = Agent(ScriptedModel([ServerError("down")]), middleware=[fallback])
    assert (await agent.run(["Summarize.", PDF])).output == "Read."


@pytest.mark.parametrize(
    ("why", "error"),
    [
        ("The PDF specified was not valid.", BadRequestError),
        ("You can't include more than 5 documents in a request.", ContextOverflowError),
    ],
)
async def test_a_file_that_the_provider_refuses_does_not_wedge_the_thread(server, why, error):
    server.answer(Answer({"message": why}, 400), reply("bedrock", "Hello."))
    agent = Agent(model_for("bedrock", server.url))
    with pytest.raises(error):
        await agent.run(["Read.", PDF], thread_id="t")
    assert (await agent.run("Hi", thread_id="t")).output == "Hello."
    assert PDF.base64 not in json.dumps(server.sent)


async def test_a_refusal_for_another_cause_keeps_the_file(server):
    server.answer(Answer({"message": "Use an inference profile."}, 400), reply("bedrock", "Read."))
    agent = Agent(model_for("bedrock", server.url))
    with pytest.raises(BadRequestError):
        await agent.run(["Read.", PDF], thread_id="t")
    await agent.run("Try again.", thread_id="t")
    assert PDF.base64 in json.dumps(server.sent)


@pytest.mark.parametrize(
    ("fields", "part"),
    [
        (
            {"file": {"file_data": "data:application/pdf;base64,YQ=="}},
            File(b"a", "application/pdf"),
        ),
        ({"file": {"file_data": "YQ==", "filename": "a.MD"}}, File(b"a", "text/markdown", "a.MD")),
        ({"file": {"file_data": "data:text/plain;x=y,a%20b"}}, File(b"a b", "text/plain")),
        ({"base64": "YQ==", "mime_type": "image/png"}, Image.from_bytes(b"a", "image/png")),
    ],
)
async def test_file_parts_in_dicts(fields, part):
    result = await Agent(ScriptedModel(["Read."])).run(["Read.", {"type": "file", **fields}])
    assert result.messages[0].content == ("Read.", part)


PDF_URL = "data:application/pdf;base64,JVBERi0xLjQ="


@pytest.mark.parametrize("part", [{"type": "image_url", "image_url": PDF_URL}, Image(PDF_URL)])
async def test_a_document_given_as_an_image_is_sent_as_a_file(server, part):
    server.answer(reply("openai-chat", "Fine."))
    await Agent(model_for("openai-chat", server.url)).run(["Read this.", part])
    assert server.sent["messages"][0]["content"][1]["file"]["file_data"] == PDF_URL
