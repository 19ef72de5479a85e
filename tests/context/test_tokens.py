"""The estimate, and counting only what is new."""

import pytest

from enfold import Agent, AssistantMessage, Image, UserMessage, before_model, wrap_model_call
from enfold.stores import MemoryStore
from enfold.testing import FunctionModel
from enfold_middleware import ContextEditing, Summarization, TrimMessages, estimate_tokens
from support.agents import call, echo

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("", 0), ("abcd" * 25, 25), ("你好" * 50, 100), ("да" * 50, 50), ("abcd你", 2), ("\ud800", 0)],
)
def test_scripts_count_by_their_weight(text, tokens):
    assert estimate_tokens(text) == tokens


def test_images_and_arguments_count():
    assert estimate_tokens([UserMessage(["abcd", Image("https://example.com/a.png")])]) == 1005
    assert estimate_tokens([AssistantMessage("", [call("f", text="你" * 100)])]) > 100


def one_call_a_turn(request):
    return call("echo", text="x" * 40) if request.messages[-1].role == "user" else "done"


@pytest.mark.parametrize(
    "make",
    [
        lambda count: Summarization(trigger=("tokens", 10**6), token_counter=count),
        lambda count: TrimMessages(("tokens", 200), token_counter=count),
        lambda count: ContextEditing(trigger=200, keep=1, token_counter=count),
    ],
)
async def test_a_turn_counts_no_more_on_a_long_thread_than_on_a_short_one(make):
    counts, store = [], MemoryStore()

    def count(messages):
        counts[-1] += len(messages)
        return estimate_tokens(messages)

    for _ in range(30):  # a new instance each time, as after a restart
        counts.append(0)
        agent = Agent(FunctionModel(one_call_a_turn), tools=[echo], store=store)
        await agent.run("go", thread_id="t", middleware=[make(count)])
    assert 4 <= max(counts[15:]) <= 8


async def test_a_change_in_the_middle_of_the_history_is_noticed():
    @before_model
    def inflate(state, run):
        first, reply, result, *rest = state["messages"]
        if run.step == 3:
            return {"messages": [first, reply, result.replace(content="x" * 4000), *rest]}
        return None

    def model(request):
        return call("echo", text="x") if request.run.step < 3 else request.messages[-3].text

    guarded = [inflate, ContextEditing(trigger=500, keep=1)]
    history = [UserMessage("a"), AssistantMessage("", [call("echo", text="x")])]
    history.append({"role": "tool", "content": "x", "tool_call_id": "1"})
    agent = Agent(FunctionModel(model), tools=[echo], middleware=guarded)
    assert (await agent.run(history)).output == "[cleared]"


async def test_a_passing_reminder_does_not_add_up():
    @wrap_model_call
    async def remind(request):
        yield request.replace(messages=[*request.messages, UserMessage("r" * 1000)])

    def model(request):
        return call("echo", text="x") if request.run.step < 6 else request.messages[2].text

    middleware = [remind, ContextEditing(trigger=500, keep=1)]
    agent = Agent(FunctionModel(model), tools=[echo], middleware=middleware)
    assert (await agent.run("go")).output == "x"
