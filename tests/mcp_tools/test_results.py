import base64
import json

import pytest

from enfold import Agent, BadRequestError, File, Image, ToolCall
from enfold.mcp import MCPTools
from enfold.testing import FunctionModel
from support.agents import on_asyncio
from support.mcp import agent_with, call

pytestmark = [pytest.mark.anyio, on_asyncio]

ORDER = {"id": "A-17", "total": 3}
JPEG = b"\xff\xd8\xff\xe0" + bytes(300)
WEBP = b"RIFF\x01\x02\x03\x04WEBPVP8 "


def image(data, media_type):
    return {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": media_type}


async def result_of(server, *blocks, **more):
    blocks = [{"type": "text", "text": one} if isinstance(one, str) else one for one in blocks]
    server.results = [{"content": blocks, **more}]
    return await call(agent_with(MCPTools(server.url)), "pay")


@pytest.mark.parametrize(
    ("texts", "data"),
    [
        ([json.dumps(ORDER, indent=2)], ORDER),
        (["One order.", '{"total": 3, "id": "A-17"}'], ORDER),
        ([f"Found:\n```json\n{json.dumps(ORDER)}\n```"], ORDER),
        (["007"], {"result": "007"}),
        (["a line"], {"content": "a line"}),
        (["a line"], {"content": [{"type": "text", "text": "a line"}]}),
        ([json.dumps(ORDER), "b"], {"result": [ORDER, "b"]}),
    ],
)
async def test_structured_content_that_the_text_has_is_not_repeated(server, texts, data):
    assert (await result_of(server, *texts, structuredContent=data)).text == "\n".join(texts)


@pytest.mark.parametrize("texts", [[], ["One order."], ['{"id": "A-17"}']])
@pytest.mark.parametrize("is_error", [False, True])
async def test_other_structured_content_follows_the_text(server, texts, is_error):
    result = await result_of(server, *texts, structuredContent=ORDER, isError=is_error)
    *before, data = result.text.splitlines()
    assert (before, json.loads(data), result.is_error) == (texts, ORDER, is_error)


async def test_long_values_are_not_repeated_inside_structured_content(server):
    block, page = image(JPEG, "image/jpeg"), "word " * 100
    data = {"page": page, "shot": block["data"], "status": 200}
    *shown, rest = (await result_of(server, page, block, structuredContent=data)).content
    assert shown == [page, Image.from_bytes(JPEG, "image/jpeg")]
    assert json.loads(rest) == {"page": "[given above]", "shot": "[given above]", "status": 200}


@pytest.mark.parametrize(
    ("block", "part"),
    [
        (image(JPEG, "image/png"), Image.from_bytes(JPEG, "image/jpeg")),
        (image(JPEG, "image/jpg"), Image.from_bytes(JPEG, "image/jpeg")),
        (image(WEBP, ""), Image.from_bytes(WEBP, "image/webp")),
        (image(b"<svg/>", "image/svg+xml"), File(b"<svg/>", "image/svg+xml")),
    ],
)
async def test_an_image_gets_a_type_that_providers_take(server, block, part):
    assert (await result_of(server, block)).content == (part,)


@pytest.mark.parametrize(
    "block",
    [
        image(b"II*\0\xff", "image/tiff"),
        image(b"", "image/png"),
        {"type": "image", "data": "not base64!", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "a:b", "blob": "Qk3/", "mimeType": "image/bmp"}},
    ],
)
async def test_an_image_that_no_provider_takes_becomes_a_note(server, block):
    result = await result_of(server, "Drawn.", block)
    assert result.content.startswith("Drawn.\n[")
    assert "cannot be shown" in result.content


async def test_an_image_that_the_provider_refuses_does_not_wedge_the_thread(server):
    def reply(request):
        if len(request.messages) == 1:
            return ToolCall("1", "pay")
        if not isinstance(request.messages[2].content, str):
            raise BadRequestError("image dimensions exceed max allowed size: 8000 pixels")
        return request.messages[2].text

    server.results = [{"content": [{"type": "text", "text": "Paid."}, image(JPEG, "image/jpeg")]}]
    agent = Agent(FunctionModel(reply), tools=[MCPTools(server.url)])
    with pytest.raises(BadRequestError):
        await agent.run("Pay", thread_id="t")
    assert (await agent.run("Well?", thread_id="t")).output.startswith("Paid.\n[The model refused")


async def test_a_malformed_result_tells_the_model_that_the_call_ran(server):
    result = await result_of(server, {"type": "image"})
    assert result.is_error
    assert "may well have run" in result.text


async def test_a_sloppy_result_keeps_what_can_be_read(server):
    result = await result_of(server, "Read.", {"type": "blob", "data": "YQ=="})
    assert result.text == "Read.\n[Content of the type blob, which cannot be shown]"
    assert (await result_of(server, content=None, structuredContent={"a": 1})).text == '{"a":1}'
