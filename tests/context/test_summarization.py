import re

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    ContextOverflowError,
    MiddlewareError,
    RateLimitError,
    SystemMessage,
    ToolMessage,
    Usage,
    UserMessage,
    wrap_model_call,
)
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import Summarization, estimate_tokens
from support.agents import assert_valid, call, echo, scripted, streamed, texts

pytestmark = pytest.mark.anyio

facts = re.compile(r"fact\d+").findall


def work(rounds, width=1, padding=""):
    """A task, and rounds of parallel calls whose results each hold a fact."""
    messages = [UserMessage("task")]
    for n in range(rounds):
        ids = [f"fact{n * width + k}" for k in range(width)]
        messages.append(AssistantMessage("", [call("echo", id) for id in ids]))
        messages += [ToolMessage(f"{id} {padding}", id) for id in ids]
    return messages


def chat(turns):
    pairs = [(UserMessage(f"q{n}"), AssistantMessage(f"a{n}")) for n in range(turns)]
    return [message for pair in pairs for message in pair][:-1]


def note_taker(asked, window=None):
    def model(request):
        if window and estimate_tokens(request.messages) > window:
            raise ContextOverflowError
        asked.append(request)
        return " ".join(facts(request.messages[0].text)) or "notes"

    return FunctionModel(model)


def outline(messages):
    return ["S" if text.startswith("[Summary") else text.strip() for text in texts(messages)]


async def summarized(history, model=None, **options):
    middleware = Summarization(model or note_taker([]), **{"trigger": ("messages", 3)} | options)
    agent = Agent(ScriptedModel(["ok"], context_window=1000), middleware=[middleware])
    return (await agent.run(history)).messages[:-1]


@pytest.mark.parametrize("keep", range(1, 12))
async def test_the_cut_is_between_groups_and_nothing_is_lost(keep):
    messages = await summarized(work(4, width=3), keep=("messages", keep))
    assert_valid(messages)
    assert outline(messages)[:2] == ["S", "task"]
    assert keep <= len(messages) - 2 < keep + 4
    assert facts(" ".join(texts(messages))) == [f"fact{n}" for n in range(12)]


async def test_system_messages_and_the_first_and_latest_requests_stay():
    history = [SystemMessage("rules"), *chat(3), *work(3)[1:]]
    messages = await summarized(history, keep=("messages", 2))
    assert outline(messages) == ["rules", "q0", "S", "q2", "", "fact2"]


async def test_a_long_first_request_is_summarized_once_others_have_come():
    history = [UserMessage("x" * 8000), *chat(3)[1:]]
    assert outline(await summarized(history, keep=("messages", 1))) == ["S", "q2"]


@pytest.mark.parametrize(
    ("trigger", "fires"),
    [
        (("messages", 9), True), (("messages", 10), False), (("tokens", 45), True),
        (("tokens", 46), False), (("fraction", 0.04), True), (("fraction", 0.05), False),
        ([("messages", 99), ("tokens", 45)], True), ({"messages": 99, "tokens": 45}, False),
        ({"messages": 9, "tokens": 45}, True), (None, False),
    ],
)  # fmt: skip
async def test_triggers(trigger, fires):
    assert (
        "S" in outline(await summarized(chat(5), trigger=trigger, keep=("tokens", 15)))
    ) is fires


@pytest.mark.parametrize("keep", [("tokens", 15), ("fraction", 0.019)])
async def test_keeping_by_tokens(keep):
    assert outline(await summarized(chat(5), keep=keep)) == ["q0", "S", "q3", "a3", "q4"]


@pytest.mark.parametrize(
    ("options", "window"), [({"trim_tokens_to_summarize": 400}, None), ({}, 500)]
)
@pytest.mark.parametrize("padding", ["pad " * 100, "填" * 900])
async def test_everything_removed_is_summarized_in_pieces(options, window, padding):
    asked = []
    model = note_taker(asked, window)
    messages = await summarized(work(12, padding=padding), model, keep=("messages", 2), **options)
    assert facts(messages[0].text) == [f"fact{n}" for n in range(11)]
    assert len(asked) > 2
    assert max(estimate_tokens(request.messages) for request in asked) <= 500


@pytest.mark.parametrize(
    "failure",
    [
        RateLimitError("fact0"),
        " ",
        *(AssistantMessage("cut", finish_reason=r) for r in ("length", "limit")),
    ],
)
async def test_a_failed_summary_leaves_the_history_alone(failure, caplog):
    history, model = work(6, padding="pad " * 50), ScriptedModel(["first piece", failure])
    options = {"keep": ("messages", 2), "trim_tokens_to_summarize": 100}
    assert await summarized(history, model, **options) == history
    assert "left the history alone" in caplog.text
    assert "fact0" not in caplog.text


async def facts_of(messages):
    return " ".join(facts(" ".join(texts(messages))))


@pytest.mark.parametrize("summarizer", [facts_of, note_taker([])])
async def test_a_summarizer_takes_the_models_place(summarizer):
    unused = ScriptedModel([])
    messages = await summarized(work(3), unused, keep=("messages", 2), summarizer=summarizer)
    assert facts(messages[0].text) == ["fact0", "fact1"]


@pytest.mark.parametrize("text", [" ", None])
async def test_a_function_that_gives_no_summary_leaves_the_history_alone(text):
    options = {"keep": ("messages", 2), "summarizer": lambda messages: text}
    assert await summarized(work(3), **options) == work(3)


async def test_the_summary_is_silent_counted_and_stored():
    summarizer = ScriptedModel([AssistantMessage("notes", usage=Usage(7, 1))])
    middleware = Summarization(summarizer, trigger=("messages", 5), keep=("messages", 1))
    agent = scripted("ok", middleware=[middleware])
    events, result = await streamed(agent.stream(chat(3), thread_id="t"))
    assert "notes" not in repr(events)
    assert result.usage == Usage(7, 1)
    assert outline(await agent.history("t")) == ["q0", "S", "q2", "ok"]


@pytest.mark.parametrize("prompt", ["Sum {up}: {messages}", "Sum {up}"])
async def test_a_prompt_of_ones_own(prompt):
    asked = []
    await summarized(work(3), note_taker(asked), keep=("messages", 2), summary_prompt=prompt)
    said = (asked[0].system_prompt or "") + asked[0].messages[0].text
    assert said.startswith("Sum {up}")
    assert facts(said) == ["fact0", "fact1"]


async def test_a_long_run_folds_each_summary_into_the_next_but_not_at_every_step():
    def model(request):
        step = request.run.step
        return call("echo", text=f"fact{step} " + "pad " * 20) if step <= 40 else "done"

    asked = []
    middleware = Summarization(note_taker(asked), trigger=("tokens", 100))  # less than is kept
    result = await Agent(FunctionModel(model), tools=[echo], middleware=[middleware]).run("task")
    assert outline(result.messages).count("S") == 1
    assert {*facts(" ".join(texts(result.messages)))} == {f"fact{n}" for n in range(1, 41)}
    assert 3 < len(asked) < 12


def narrow(limit):
    def model(request):
        if len(request.messages) > limit:
            raise ContextOverflowError
        return " ".join(outline(request.messages))

    return FunctionModel(model)


@pytest.mark.parametrize(("limit", "sent"), [(5, "q0 S q3 a3 q4"), (2, "S q4")])
async def test_an_overflow_triggers_a_summary_and_then_a_deeper_one(limit, sent):
    middleware = Summarization(note_taker([]), keep=("messages", 3))
    agent = Agent(narrow(limit), middleware=[middleware])
    assert (await agent.run(chat(5), thread_id="t")).output == sent
    assert outline(await agent.history("t"))[:-1] == sent.split()


async def test_an_overflow_within_keep_spares_the_first_request():
    agent = Agent(narrow(4), middleware=[Summarization(note_taker([]))])
    assert (await agent.run(chat(5))).output == "q0 S q4"


@pytest.mark.parametrize(("limit", "script"), [(1, ["a", "b", "c"]), (5, [RateLimitError()])])
async def test_an_overflow_that_cannot_be_cured_is_raised(limit, script):
    middleware = Summarization(ScriptedModel(script), keep=("messages", 3))
    with pytest.raises(ContextOverflowError):
        await Agent(narrow(limit), middleware=[middleware]).run(chat(5))


@pytest.mark.parametrize(
    ("edit", "sent", "kept"),
    [
        (lambda all: [m.replace(content=m.text.upper()) for m in all], "Q0 S Q4", "q0 S q4"),
        (lambda all: all[2:], "q1 S q4", "q0 a0 q1 a1 q2 a2 q3 a3 q4"),
    ],
)
async def test_an_overflow_keeps_the_edits_of_an_outer_hook_out_of_the_history(edit, sent, kept):
    @wrap_model_call
    async def outer(request):
        yield request.replace(messages=edit(request.messages))

    middleware = [outer, Summarization(note_taker([]), keep=("messages", 1))]
    result = await Agent(narrow(3), middleware=middleware).run(chat(5))
    assert (result.output, outline(result.messages)[:-1]) == (sent, kept.split())


async def test_a_fraction_needs_a_window():
    with pytest.raises(MiddlewareError, match="context_window"):
        await scripted(middleware=[Summarization(trigger=("fraction", 0.8))]).run("hi")


@pytest.mark.parametrize("size", [4000, ("token", 1), ("tokens", 0), ("fraction", 2), {}])
@pytest.mark.parametrize("option", ["trigger", "keep"])
def test_bad_sizes(option, size):
    with pytest.raises(ValueError, match=f"{option} is"):
        Summarization(**{option: size})
