"""The real clients of the AI SDK and of AG-UI against two replicas, and the React example."""

import os
import runpy
import shutil
import subprocess
import threading
from pathlib import Path

import anyio
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from enfold import (
    Agent,
    AssistantMessage,
    Image,
    Run,
    ToolCall,
    ToolMessage,
    TransportError,
    UserMessage,
    tool,
)
from enfold.serve import ClientTools, add_routes
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop, ModelRetry

pytestmark = [pytest.mark.npm, pytest.mark.timeout(300)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "react_chat"
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
CALLS = {
    "weather": ("weather", {"city": "Oslo"}),
    "pay": ("pay", {"amount": 5}),
    "pay, then halt": ("pay", {"amount": 5}),
    "delegate": ("clerk", {"task": "pay"}),
    "locate": ("locate", {"run": "fast"}),
    "ask": ("ask", {}),
    "draw": ("draw", {}),
}


@tool
async def weather(city: str, run: Run) -> dict:
    """Today's weather."""
    await run.emit("asking")
    return {"sky": "rain"}


@tool
async def pay(amount: int) -> str:
    """Send money."""
    return f"Paid {amount}"


@tool
async def ask(run: Run) -> str:
    """Ask for a size."""
    return run.interrupt("Which size?", answer_type=str)


@tool
async def draw() -> Image:
    """Draw a picture."""
    return Image.from_bytes(b"png", "image/png")


def replica(database, released):
    failed = set()

    def answer(request):
        asked = next(one for one in reversed(request.messages) if isinstance(one, UserMessage))
        wish = asked.text.rpartition("\n")[2]
        if (
            wish in CALLS and request.messages[-1] is asked
        ):  # Every call has the same id, as with some models.
            thought = "Look it up." if wish == "weather" else ""
            return AssistantMessage("", [ToolCall("1", *CALLS[wish])], reasoning=thought)
        return say(request, wish)

    async def say(request, wish):
        last, thread_id = request.messages[-1], request.run.thread_id
        if wish.endswith("halt"):
            yield "Begun "
            while thread_id not in released:
                await anyio.sleep(0.01)
            yield "and ended."
        elif wish == "flaky" and thread_id not in failed:
            failed.add(thread_id)
            yield "Wrong. "
            raise TransportError("The connection broke.")
        elif wish == "fail":
            raise RuntimeError("secret internals")
        elif isinstance(last, ToolMessage):
            yield f"Result: {last.text}"
        else:
            yield "Right." if wish == "flaky" else f"{len(request.messages)}: {wish}"

    clerk = Agent(FunctionModel(answer), name="clerk", tools=[pay]).as_tool(description="A clerk.")
    agent = Agent(
        FunctionModel(answer),
        name="desk",
        tools=[weather, pay, ask, draw, clerk],
        middleware=[HumanInTheLoop([pay]), ModelRetry(initial_delay=0.01), ClientTools()],
        store=SQLiteStore(database),
    )
    add_routes(app := FastAPI(), agent, "/a", allow=["list_threads"])
    app.post("/a/release/{id}")(lambda id: released.add(id))
    return app


@pytest.mark.parametrize(("script", "version"), [("ai-sdk", "6"), ("ai-sdk", "7"), ("ag-ui", "")])
def test_a_client(serve, both_servers, tmp_path, script, version):
    released = set()
    clients = [serve(replica(tmp_path / "db", released)) for _ in "12"]
    urls = " ".join(str(client.base_url).rstrip("/") for client in clients)
    done = subprocess.run(
        ["node", "--test-reporter=tap", f"{script}.js"],
        cwd=Path(__file__).parent / "npm",
        env=os.environ | {"REPLICAS": urls, "AI_VERSION": version},
        capture_output=True,
        text=True,
        timeout=240,
    )
    print(done.stdout, done.stderr)
    for thread in clients[0].get("/threads").json()["threads"]:  # after a failure, some still wait
        released.add(thread["id"])
    assert done.returncode == 0
    assert "# pass 13" in done.stdout


def test_the_react_page_through_an_approval_and_reloads(serve, tmp_path):
    free = threading.Event()

    async def answer(request):
        if not isinstance(request.messages[-1], ToolMessage):
            yield AssistantMessage("", [ToolCall("1", "refund", {"order": 1042})])
            return
        yield "The money "
        while not free.is_set():
            await anyio.sleep(0.01)
        yield "is on its way."

    build_app = runpy.run_path(str(EXAMPLE / "server.py"))["build_app"]
    client = serve(build_app(FunctionModel(answer), str(tmp_path / "db")), "")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        page, faults = playwright.chromium.launch(executable_path=path, args=FLAGS).new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(str(client.base_url))
        page.get_by_label("Message").fill("Refund order 1042.")
        page.keyboard.press("Enter")
        approve, reply = page.get_by_role("button", name="Approve"), page.locator(".assistant")
        expect(approve).to_be_visible()
        page.reload()
        expect(approve).to_be_visible()
        page.screenshot(path=tmp_path / "approval.png")
        approve.click()
        expect(reply).to_contain_text("The money")
        page.reload()
        expect(reply).to_contain_text("The money")
        free.set()
        whole = 'refund {"order":1042}Order 1042 is refunded.The money is on its way.'
        expect(reply).to_have_text(whole)
        page.reload()
        expect(reply).to_have_text(whole)

        free.clear()
        page.get_by_role("button", name="Regenerate").click()
        approve.click()
        expect(reply).to_contain_text("The money")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        thread = client.get(f"/threads/{page.url.partition('#')[2]}").json()
        assert (thread["status"], len(thread["messages"]), faults) == ("cancelled", 3, [])
