"""TrimMessages, ContextEditing and ToolResultLimit."""

from itertools import pairwise

import pytest

from enfold import Agent, AssistantMessage, Image, SystemMessage, ToolMessage, UserMessage, tool
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, ContextEditing, ToolResultLimit, TrimMessages, estimate_tokens
from support.agents import call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


def group(name, *ids, size=1):
    calls = [call(name, id, text="arg") for id in ids]
    return [AssistantMessage("c", calls), *(ToolMessage(id * size, id) for id in ids)]


CHAT = [SystemMessage("s"), UserMessage("q0"), AssistantMessage("a0"), UserMessage("q1")]
CHAT += [AssistantMessage("a1"), UserMessage("q2"), *group("f", "1", "2"), *group("f", "3", "4")]


async def sent(middleware, history):
    model = ScriptedModel(["ok"], context_window=1000)
    result = await Agent(model, middleware=[middleware]).run(history)
    assert result.messages[:-1] == history
    return model.requests[0].messages


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (("messages", 1), "s q2 c 3 4"),
        (("messages", 5), "s q2 c 3 4"),
        (("messages", 6), "s q2 c 1 2 c 3 4"),
        (("messages", 8), "s q2 c 1 2 c 3 4"),
        (("messages", 9), "s q1 a1 q2 c 1 2 c 3 4"),
        (("messages", 11), "s q0 a0 q1 a1 q2 c 1 2 c 3 4"),
        (("tokens", 1), "s q2 c 3 4"),
        (("tokens", estimate_tokens(CHAT[3:])), "s q1 a1 q2 c 1 2 c 3 4"),
        (("tokens", estimate_tokens(CHAT[3:]) - 1), "s q2 c 1 2 c 3 4"),
        (("fraction", 0.5), "s q0 a0 q1 a1 q2 c 1 2 c 3 4"),
    ],
)
async def test_trimming_keeps_whole_groups_and_the_task(keep, expected):
    assert texts(await sent(TrimMessages(keep), CHAT)) == expected.split()


async def test_trimming_a_thread_gives_what_trimming_its_history_afresh_gives():
    model = ScriptedModel(["answer " * (n % 5) for n in range(20)])
    agent = Agent(model, middleware=[TrimMessages(("tokens", 60))])
    for n in range(20):
        result = await agent.run("问" * (n % 7 + 1), thread_id="t")
        fresh = await sent(TrimMessages(("tokens", 60)), result.messages[:-1])
        assert model.requests[-1].messages == fresh
    assert len(fresh) < 10


WORK = [UserMessage("q"), *group("f", "a", size=400), *group("g", "b", size=400)]
WORK += [*group("f", "c", "d", size=400), *group("g", "e", size=400)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"trigger": estimate_tokens(WORK)}, "abcde"),
        ({"keep": 1}, "----e"),
        ({"keep": 2}, "--cde"),
        ({"keep": 9}, "abcde"),
        ({"keep": 0}, "-----"),
        ({"keep": 1, "clear_at_least": 150}, "--cde"),
        ({"keep": 1, "exclude_tools": "g"}, "-bcde"),
        ({"keep": 1, "exclude_tools": [tool("g")(lambda: "")]}, "-bcde"),
        ({"keep": 1, "trigger": ("fraction", 0.3)}, "----e"),
    ],
)
async def test_what_is_cleared(options, expected):
    messages = await sent(ContextEditing(**{"trigger": 100, "placeholder": "-"} | options), WORK)
    assert "".join(message.text[0] for message in results(messages)) == expected
    assert messages[1] == WORK[1]


async def test_clearing_the_arguments_too():
    messages = await sent(ContextEditing(trigger=100, keep=1, clear_tool_inputs=True), WORK)
    assert (messages[1].tool_calls[0].args, messages[-2]) == ({}, WORK[-2])


async def test_the_prefix_is_stable_until_the_trigger_is_crossed_again():
    requests = []

    @tool
    async def page() -> str:
        return "x" * 1200

    def model(request):
        requests.append(request.messages)
        return call("page") if request.run.step < 4 else "done"

    agent = Agent(FunctionModel(model), tools=[page])
    for _ in range(8):
        await agent.run("go", thread_id="t", middleware=[ContextEditing(trigger=2500, keep=1)])
    breaks = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(requests))
    assert 2 <= breaks <= 4 < len(requests) // 4
    assert max(map(estimate_tokens, requests)) <= 2500
    assert "[cleared]" not in texts(await agent.history("t"))


async def capped(text, *middleware, tools=(echo,)):
    agent = scripted(call("echo", text=text), "ok", tools=tools, middleware=middleware)
    return results((await agent.run("hi")).messages)[0]


@pytest.mark.parametrize("filler", ["a", "中", "😀"])
@pytest.mark.parametrize("limit", [25, 100])
async def test_a_long_result_keeps_both_ends(filler, limit):
    text = (await capped(f"<{filler * 5000}>", ToolResultLimit(limit))).text
    assert (text[0], text[-1]) == ("<", ">")
    assert limit - 5 <= estimate_tokens(text) <= limit
    assert f"[{5000 - kept(text)} characters left out" in text


def kept(text):
    head, _, tail = text.split("\n")
    return len(head) + len(tail) - 2


async def test_what_the_cap_lets_pass():
    long, limit = "a" * 5000, ToolResultLimit(100)
    assert (await capped("a" * 400, limit)).text == "a" * 400
    assert (await capped(long, ToolResultLimit(100, exclude_tools=["echo"]))).text == long
    assert (await capped(long, ToolResultLimit(100, exclude_tools=[echo]))).text == long
    assert (await capped(long, limit, tools=[echo.replace(return_direct=True)])).text == long


async def test_the_cap_keeps_images():
    image = Image("https://example.com/a.png")
    shot = tool("echo")(lambda text: [text, image])
    assert (await capped("a" * 5000, ToolResultLimit(100), tools=[shot])).content[1] == image


async def test_the_cut_cannot_split_a_value_before_a_guard_has_seen_it():
    guard = PII("email", apply_to_tool_results=True)
    for shift in range(16):
        result = await capped(" " * shift + "bob@example.com " * 99, guard, ToolResultLimit(50))
        assert "bob" not in result.text
