"""Writing messages and reading replies."""

import base64
import re

import pytest
from playwright.sync_api import expect

from enfold import Agent, AssistantMessage, File, Image
from enfold.serve import Limits
from enfold.testing import FunctionModel, ScriptedModel

from .browsing import Gate, box, button, idle, press, say, talker

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.mark.slow
def test_markdown_is_rendered_as_it_streams_and_loads_nothing(visit):
    gate = Gate()

    async def reply(request):
        yield "It is **69,"
        yield "104**."
        await gate.passed()
        yield "\n\n| a | b |\n|---|--:|\n| 1 | `<i>` |\n\n![cat](https://example.com/cat.png)"

    page = visit(Agent(FunctionModel(reply)))
    say(page, "**mine**")
    expect(page.locator(".ai strong")).to_have_text("69,104")
    gate.set()
    for _ in range(2):
        expect(page.locator(".ai td")).to_have_text(["1", "<i>"])
        expect(page.locator(".ai a")).to_have_text("[image: cat]")
        expect(page.locator(".human")).to_have_text("**mine**")
        page.reload()


@pytest.mark.slow
def test_attaching_an_image_and_a_file(visit):
    seen = []
    model = FunctionModel(lambda request: seen.extend(request.messages[-1].content) or "Seen.")
    page = visit(Agent(model), limits=Limits(max_body_bytes=2000))
    idle(page)
    files = [
        ("dot.png", "image/png", PIXEL),
        ("q3.csv", "application/vnd.ms-excel", "a,é".encode()),
        ("notes.md", "", b"# Hi"),
        ("wrong.txt", "text/plain", b"x"),
        ("big.txt", "text/plain", b"x" * 2000),
    ]
    with page.expect_file_chooser() as chooser:
        press(page, "Attach an image or a file")
    chooser.value.set_files(
        [dict(zip(("name", "mimeType", "buffer"), one, strict=True)) for one in files]
    )
    expect(page.locator(".notice")).to_contain_text("big.txt is too large")
    press(page, "Remove wrong.txt")
    say(page, "Look")
    expect(page.locator(".ai")).to_have_text("Seen.")
    assert [type(part) for part in seen] == [str, Image, File, File]
    assert [(part.name, part.text) for part in seen[2:]] == [
        ("q3.csv", "a,é"),
        ("notes.md", "# Hi"),
    ]
    expect(page.locator("#attached")).to_be_empty()
    page.reload()
    expect(page.locator(".human img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".human .file")).to_have_text(["[q3.csv]", "[notes.md]"])


@pytest.mark.slow
def test_escape_during_composition_does_not_stop_the_run(visit):
    page = visit(talker(gate := Gate()))
    say(page, "slow")
    expect(button(page, "Stop")).to_be_visible()
    composition = {"text": "に", "selectionStart": 1, "selectionEnd": 1}
    page.context.new_cdp_session(page).send("Input.imeSetComposition", composition)
    expect(box(page)).to_have_value("に")
    page.keyboard.press("Escape")
    page.wait_for_timeout(300)
    gate.set()
    idle(page)
    expect(page.locator(".ai, .notice")).to_have_text(["You said slow"])


@pytest.mark.slow
def test_a_function(visit):
    async def double(numbers: list[int]) -> list[int]:
        return [2 * number for number in numbers]

    page = visit(double)
    say(page, "[21]")
    expect(page.locator(".output")).to_have_text("[ 42 ]")


@pytest.mark.slow
def test_an_incomplete_answer_has_a_notice_that_outlasts_a_reload(visit):
    page = visit(Agent(ScriptedModel([AssistantMessage("Take 2", finish_reason="length"), "Hi."])))
    say(page, "Dose?")
    say(page, "Hello")
    expect(page.locator(".ai")).to_have_text(["Take 2", "Hi."])
    for _ in range(2):
        expect(page.locator(".incomplete")).to_have_text([re.compile("cut off")])
        page.reload()
