"""A run that ends without a whole answer is a failed item, which can be tried again."""

import pytest

from enfold import Agent, AssistantMessage, OutputError, ToolCall, Usage
from enfold.batch import BatchInput, BatchStoppedError, IncompleteError
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import ModelCallLimit

pytestmark = pytest.mark.anyio

KEYED = BatchInput("Send it.", thread_id="t", key="row-1")


def cut(reason="length"):
    return AssistantMessage("It is", usage=Usage(5, 2), finish_reason=reason)


async def collect(agent, inputs, **options):
    async with agent.batch(inputs, **options) as items:
        return [item async for item in items]


async def test_the_item_has_an_error_and_keeps_the_text():
    [item] = await collect(Agent(ScriptedModel([cut()])), ["Hi"])
    assert isinstance(item.error, IncompleteError)
    assert (item.result.output, item.result.stop_reason) == ("It is", "length")


async def test_incomplete_items_count_towards_the_failure_rate():
    with pytest.raises(BatchStoppedError, match="IncompleteError"):
        await collect(Agent(FunctionModel(lambda _: cut())), ["Hi"] * 200, max_failure_rate=0.5)


@pytest.mark.parametrize("reason", ["length", "limit"])
async def test_a_keyed_input_asks_the_model_again_and_repeats_no_tool(tmp_path, reason):
    async def send() -> str:
        """Send it."""
        return "sent"

    whole = AssistantMessage("It is sent.", usage=Usage(5, 3))
    model = ScriptedModel([ToolCall("1", "send"), cut(reason), cut(reason), whole])
    agent = Agent(model, tools=[send], store=SQLiteStore(tmp_path / "threads.db"))
    items = [(await collect(agent, [KEYED]))[0] for _ in range(4)]
    assert [item.error is None for item in items] == [False, False, True, True]
    assert (items[2].result.output, items[2].usage) == ("It is sent.", Usage(5, 3))
    assert model.requests[1].messages == model.requests[3].messages
    assert [one.text for one in await agent.history("t")] == ["Send it.", "", "sent", "It is sent."]
    assert "It is" in [one.text for one in await agent.threads.originals("t")]


async def test_a_moderated_input_is_sent_again():
    agent = Agent(ScriptedModel([cut("moderation"), "Sent."]))
    await collect(agent, [KEYED])
    [item] = await collect(agent, [KEYED])
    assert [one.text for one in item.result.messages] == ["Send it.", "It is", "Send it.", "Sent."]


async def test_a_structured_answer_that_was_cut_off_is_asked_for_again():
    agent = Agent(ScriptedModel([cut(), '{"n": 1}']), output_type={"type": "object"})
    [first], [second] = await collect(agent, [KEYED]), await collect(agent, [KEYED])
    assert isinstance(first.error, OutputError)
    assert second.result.output == {"n": 1}


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        (cut(), "It is"),
        ('{"n": "one"}', '{"n": "one"}'),
        (ToolCall("1", "final_answer", {"n": "one"}), '{"n":"one"}'),
    ],
)
async def test_a_structured_answer_that_fails_is_kept_on_the_error(reply, kept):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    agent = Agent(FunctionModel(lambda _: reply), output_type=schema)
    [item] = await collect(agent, ["Hi"])
    assert (item.error.reply, item.error.cut_off) == (kept, kept == "It is")


async def test_a_row_that_lacks_its_control_fails_alone_and_keeps_its_place():
    model = ScriptedModel([OSError("down"), "Other.", "Sent."])
    agent = Agent(model, middleware=[ModelCallLimit(run_limit=5)])
    await collect(agent, [KEYED])
    refused, other = await collect(agent.replace(middleware=[]), [KEYED, "Hi"], ordered=True)
    assert "The run had ModelCallLimit" in str(refused.error)
    assert other.result.output == "Other."
    [item] = await collect(agent, [KEYED])
    assert [one.text for one in item.result.messages] == ["Send it.", "Sent."]
