"""What a person does in the playground, and agents to do it with."""

import threading

import anyio
from playwright.sync_api import expect

from enfold import Agent, AssistantMessage, ToolCall, ToolMessage, Usage, tool
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop, Profiler

MARKUP = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"><b>bold</b>'


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).first.click()


def idle(page):
    expect(button(page, "Send")).to_be_enabled()


def say(page, text):
    idle(page)
    box(page).fill(text)
    page.keyboard.press("Enter")


def open_thread(page, title):
    page.locator(".open", has_text=title).click()
    expect(page.locator(".open[aria-current=true]")).to_contain_text(title)


def new_thread(page):
    press(page, "New thread")
    expect(page.locator("#welcome")).to_be_visible()


def stored(page):
    """The texts of the open thread, as the server has them."""
    thread = page.client.get(f"/threads/{page.evaluate('location.hash')[1:]}").json()
    return [message["content"] for message in thread["messages"]]


def click_twice(page, target, gap=200):
    """Clicks the same spot twice, whatever is there the second time."""
    expect(target).to_be_enabled()
    target.scroll_into_view_if_needed()
    area = target.bounding_box()
    for _ in range(2):
        page.mouse.click(area["x"] + area["width"] / 2, area["y"] + area["height"] / 2)
        page.wait_for_timeout(gap)


class Gate(threading.Event):
    """Holds a server's model or tool until the test sets it."""

    async def passed(self):
        with anyio.fail_after(60):
            while not self.is_set():
                await anyio.sleep(0.01)


def poster(*calls, posted=None, gate=None):
    """Makes these calls to `post`, each of which needs approval."""

    @tool
    async def post(text: str, account: int = 0) -> str:
        """Post a note."""
        if posted is not None:
            posted.append(text)
        return f"Posted {text} to {account}"

    async def reply(request):
        if isinstance(last := request.messages[-1], ToolMessage):
            return AssistantMessage(f"Outcome: {last.text}", usage=Usage(120, 7))
        if gate is not None:
            await gate.passed()
        return [ToolCall(str(number), "post", args) for number, args in enumerate(calls)]

    middleware = [Profiler(), HumanInTheLoop(["post"])]
    return Agent(FunctionModel(reply), tools=[post], middleware=middleware, name=MARKUP)


def talker(gate=None, **options):
    """Repeats the message. Its reply to "slow" stops halfway, until the gate is set."""

    async def reply(request):
        yield "You said"
        if (text := request.messages[-1].text) == "slow":
            await gate.passed()
        yield f" {text}"

    return Agent(FunctionModel(reply), **options)
