"""Guards, tools that raise, and servers that die."""

import re
import subprocess
import sys

import anyio
import httpx
import pytest
from playwright.sync_api import expect

from enfold import Agent, RejectedError, ToolCall, before_agent, tool
from enfold.testing import ScriptedModel
from enfold_middleware import ContentFilter, Profiler

from .browsing import box, idle, press, say, stored, talker

APP = """
import pathlib
import anyio
from enfold import Agent, AssistantMessage, ToolCall, tool
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop

@tool
async def pay() -> str:
    "Pay."
    return "Paid"

async def reply(request):
    text, began = request.messages[-1].text, pathlib.Path("began")
    if text == "pay":
        yield AssistantMessage("", [ToolCall("1", "pay")])
        return
    yield "You said"
    if text == "slow" and not began.exists():
        began.touch()
        await anyio.sleep(60)
    yield f" {text}"

agent = Agent(FunctionModel(reply), tools=[pay], middleware=[HumanInTheLoop([pay])])
"""


class Server:
    """`enfold serve` on a SQLite file. It comes back on the port that it was first given."""

    def __init__(self, folder):
        self.folder, self.port = folder, "0"
        (folder / "app.py").write_text(APP)

    def start(self):
        command = [sys.executable, "-um", "enfold_cli", "serve", "app:agent", "--store", "t.db"]
        self.process = subprocess.Popen(
            [*command, "--port", self.port], cwd=self.folder, stdout=subprocess.PIPE, text=True
        )
        found = (re.search(r"http://127.0.0.1:(\d+)", line) for line in self.process.stdout)
        self.url, self.port = next(filter(None, found)).group(0, 1)

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.mark.slow
def test_a_server_that_is_killed_in_mid_reply(server, visit):
    page = visit(server.url)
    say(page, "slow")
    expect(page.locator(".ai")).to_have_text("You said")
    server.kill()
    expect(page.locator(".notice")).to_have_text("The server cannot be reached. Reconnecting…")
    server.start()
    box(page).press("Enter")
    idle(page)
    expect(page.locator(".human, .ai, .notice")).to_have_text(["slow", "You said slow"])
    with httpx.Client(base_url=server.url, trust_env=False) as page.client:
        assert stored(page) == ["slow", "You said slow"]


@pytest.mark.slow
def test_a_rejection_outlasts_a_server_that_is_down(server, visit):
    page = visit(server.url)
    say(page, "pay")
    press(page, "Reject")
    page.get_by_label("Reason").fill("Not today")
    server.kill()
    press(page, "Reject the call")
    expect(page.locator(".notice")).to_contain_text(["did not confirm", "cannot be reached"])
    server.start()
    expect(page.get_by_text("cannot be reached")).to_have_count(0)
    expect(page.get_by_label("Reason")).to_have_value("Not today")
    press(page, "Reject the call")
    expect(page.locator(".decision")).to_have_text("Rejected: Not today")
    expect(page.locator(".notice")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize("sends_again", [True, False])
def test_a_message_whose_receipt_is_lost_is_stored_once(visit, sends_again):
    def lose(route):
        route.fetch()
        route.abort()

    page = visit(talker())
    idle(page)
    page.route("**/messages", lose, times=1)
    page.route("**/threads/*", lambda route: route.abort())
    say(page, "hello")
    expect(page.locator(".notice")).to_contain_text(["did not confirm", "cannot be reached"])
    expect(box(page)).to_have_value("hello")
    if sends_again:
        with page.expect_response("**/messages"):
            box(page).press("Enter")
    page.unroute_all()
    expect(page.locator(".human, .ai, .notice")).to_have_text(["hello", "You said hello"])
    expect(box(page)).to_have_value("")
    assert stored(page) == ["hello", "You said hello"]


@pytest.mark.slow
def test_what_a_guard_blocks_goes_back_into_the_box(visit):
    page = visit(talker(middleware=[ContentFilter(["secret"])]))
    say(page, "a secret")
    expect(page.locator(".notice")).to_contain_text("blocked")
    expect(box(page)).to_have_value("a secret")
    expect(page.locator(".human, .open")).to_have_count(0)
    say(page, "fine")
    expect(page.locator(".human, .ai, .notice")).to_have_text(["fine", "You said fine"])


@pytest.mark.slow
def test_a_message_that_a_hook_rejects_within_its_turn_goes_back_into_the_box(visit):
    @before_agent
    def closed(state, run):
        raise RejectedError("We are closed.")

    page = visit(talker(middleware=[closed]))
    say(page, "hello")
    expect(page.locator(".notice")).to_contain_text("We are closed.")
    idle(page)
    expect(page.locator(".human, .open")).to_have_count(0)
    expect(box(page)).to_have_value("hello")


@tool
async def wait() -> str:
    """Wait."""
    await anyio.sleep(60)


@tool
async def explode() -> str:
    """Fail."""
    raise RuntimeError("secret internals")


@pytest.mark.slow
def test_a_tool_that_raises_is_named(visit, caplog):
    page = visit(Agent(ScriptedModel([ToolCall("1", "explode"), "Sorry."]), tools=[explode]))
    say(page, "go")
    expect(page.locator(".notice")).to_contain_text("The call to explode failed. The server's log")
    expect(page.locator(".badge")).to_have_text("failed")
    assert "secret internals" in caplog.text
    assert "secret internals" not in page.content()
    press(page, "Continue")
    expect(page.locator(".ai, .notice")).to_have_text(["Sorry."])


@pytest.mark.slow
def test_a_run_that_fails_has_its_own_waterfall(visit):
    model = ScriptedModel(["Hello.", [ToolCall("1", "wait"), ToolCall("2", "explode")]])
    page = visit(Agent(model, tools=[wait, explode], middleware=[Profiler()]))
    say(page, "hi")
    say(page, "go")
    expect(page.locator(".notice")).to_contain_text("The call to explode failed.")
    expect(page.locator(".badge")).to_have_text(["stopped", "failed"])
    expect(page.locator(".waterfall .tool-call.failed")).to_contain_text("explode")
    page.locator(".footer").first.click()
    expect(page.locator(".waterfall .model")).to_have_count(1)
    expect(page.locator(".waterfall .tool-call")).to_have_count(0)
