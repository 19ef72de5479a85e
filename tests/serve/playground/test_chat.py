"""The playground, in headless Chromium."""

import re
import shutil

import anyio
import pytest
from playwright.sync_api import expect, sync_playwright

from enfold import Agent, AssistantMessage, Run, ToolCall, ToolMessage, Usage, tool
from enfold.serve import Limits, create_app
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import HumanInTheLoop, Profiler

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
MARKUP = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def visit(serve, browser):
    """Opens the playground. No script may fail, and nothing may be fetched from elsewhere."""
    page = browser.new_page(viewport={"width": 1300, "height": 800})
    faults, bases = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(bases[0]) or faults.append(sent.url))

    def open(served, *path, **options):
        bases.append(str(serve(served, *path, **options).base_url).rstrip("/"))
        page.goto(f"{bases[0]}/playground")
        return page

    yield open
    page.close()
    assert not faults


def say(page, text):
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


@tool
async def post(text: str, account: int = 0) -> str:
    """Post a note."""
    return f"Posted {text} to {account}"


def poster(*calls):
    def reply(request):
        if isinstance(last := request.messages[-1], ToolMessage):
            return AssistantMessage(f"Outcome: {last.text}", usage=Usage(120, 7))
        return [ToolCall(str(number), "post", args) for number, args in enumerate(calls)]

    middleware = [Profiler(), HumanInTheLoop(["post"])]
    return Agent(FunctionModel(reply), tools=[post], middleware=middleware, name=MARKUP)


def test_an_approval_by_keyboard_with_markup_everywhere(visit):
    page = visit(poster({"text": MARKUP}))
    say(page, MARKUP)
    expect(page.locator(".question")).to_be_focused()
    page.keyboard.press("Enter")  # on the form, this approves nothing
    page.reload()
    expect(page.locator(".question")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".result pre")).to_have_text(f"Posted {MARKUP} to 0")
    expect(page.locator(".ai")).to_have_text(f"Outcome: Posted {MARKUP} to 0")
    expect(page.locator(".figures")).to_contain_text("120")
    for step in "HumanInTheLoop", "post", "test:function":
        expect(page.locator(".waterfall")).to_contain_text(step)
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator(".open span")).to_have_text(MARKUP)
    assert page.evaluate("window.ran") is None
    assert page.locator("body script, main img, main b").count() == 0


@pytest.mark.slow
def test_editing_one_call_and_rejecting_another_on_a_phone(visit):
    big = 2**63 + 1
    page = visit(poster({"text": "a\u202e", "account": big}, {"text": "x" * 300}), allow=["edits"])
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "go")
    expect(page.locator(".question").first).to_contain_text("a\\u202e")
    press(page, "Edit")
    field = page.get_by_label("Arguments, as JSON")
    proposed = field.input_value()
    for bad, complaint in ("{", "not JSON"), ('{"text": 1}', "str"):
        field.fill(bad)
        press(page, "Run with these")
        expect(page.locator(".question .problem").first).to_contain_text(complaint)
    field.fill(proposed.replace("a\\u202e", "b"))
    press(page, "Run with these")
    expect(page.locator(".question")).to_have_count(1)
    assert page.evaluate("[document.body, scroller].every(e => e.scrollWidth <= 360)")
    press(page, "Reject")
    page.get_by_label("Reason").fill("Too long")
    press(page, "Reject the call")
    expect(page.locator(".ai")).to_contain_text("They said: Too long")
    expect(page.locator(".result").first).to_contain_text(f"Posted b to {big}")
    expect(page.locator(".badge")).to_have_text(["done", "failed"])
    press(page, "Run")
    expect(page.locator(".waterfall")).to_be_visible()


@pytest.mark.slow
def test_streaming_stopping_and_threads_behind_a_token(visit):
    calls = []

    async def reply(request):
        calls.append(request)
        yield "Begun"
        if len(calls) == 1:
            await anyio.sleep_forever()
        yield " and ended"

    app = create_app(
        Agent(FunctionModel(reply)),
        token="k",
        allow=["list_threads"],
        limits=Limits(max_body_bytes=99),
    )
    page = visit(app, "")
    for hint, token in ("kept until", "wrong"), ("refused", "k"):
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
    say(page, "first")
    expect(page.locator(".ai")).to_have_text("Begun")
    page.keyboard.press("Escape")
    press(page, "Continue")
    expect(page.locator(".ai").last).to_have_text("Begun and ended")
    press(page, "New thread")
    say(page, "x" * 99)
    expect(page.locator(".notice")).to_contain_text("over the limit")
    expect(page.get_by_label("Message")).to_have_value("x" * 99)
    say(page, "second")
    expect(page.locator(".open span")).to_have_text(["second", "first"])
    page.evaluate("localStorage.clear()")
    page.reload()
    page.locator(".open", has_text="first").click()
    expect(page.locator("#log p")).to_have_text(["first", "Begun and ended"])
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete first")
    expect(page.locator(".open span")).to_have_text(["second"])


@pytest.mark.slow
def test_a_tools_own_question(visit):
    @tool
    async def ask(run: Run) -> str:
        """Ask."""
        return f"{run.interrupt('Name?')} {run.interrupt('Sure?', answer_type=bool)}"

    page = visit(Agent(ScriptedModel([ToolCall("1", "ask"), "ok"]), tools=[ask]))
    say(page, "go")
    page.get_by_label("Your answer").fill("Ada")
    press(page, "Answer")
    press(page, "Yes")
    expect(page.locator(".result pre")).to_have_text("Ada True")


@pytest.mark.slow
def test_a_function(visit):
    async def double(numbers: list[int]) -> list[int]:
        return [2 * number for number in numbers]

    page = visit(double)
    say(page, "[21]")
    expect(page.locator(".output")).to_have_text("[ 42 ]")


def test_only_the_decisions_that_the_server_allows_have_buttons(visit):
    page = visit(poster({"text": "Hi"}))
    say(page, "Post it")
    expect(page.locator(".question button")).to_have_text(["Approve", "Reject"])


def test_an_incomplete_answer_has_a_notice_that_outlasts_a_reload(visit):
    page = visit(Agent(ScriptedModel([AssistantMessage("Take 2", finish_reason="length"), "Hi."])))
    say(page, "Dose?")
    say(page, "Hello")
    expect(page.locator(".ai")).to_have_text(["Take 2", "Hi."])
    for _ in range(2):
        expect(page.locator(".incomplete")).to_have_text([re.compile("cut off")])
        page.reload()
