"""The id, the time and the metadata of a recorded message."""

import copy
import pickle
import time

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Reply,
    SystemMessage,
    ToolCall,
    ToolEnd,
    ToolMessage,
    UserMessage,
    before_model,
)
from enfold.errors import ThreadError
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, BlockedError, Cache

pytestmark = pytest.mark.anyio

KINDS = [SystemMessage, UserMessage, AssistantMessage, ToolMessage]
YES = FunctionModel(lambda request: "Yes.")


def stamps(messages):
    return [(message.id, message.created_at, message.metadata) for message in messages]


@pytest.mark.parametrize("kind", KINDS)
def test_they_survive_copying_and_do_not_count_in_equality(kind):
    message = kind("Hi", id="a", created_at=1.0, metadata={"tags": ["x"]})
    assert (message, hash(message)) == (kind("Hi"), hash(kind("Hi")))
    assert message != kind("Ho", id="a")
    assert [message == other("Hi") for other in KINDS].count(True) == 1
    made = [
        message.replace(content="Ho"),
        copy.deepcopy(message),
        pickle.loads(pickle.dumps(message)),
    ]
    assert stamps(made) == [("a", 1.0, {"tags": ["x"]})] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [object(), b"x", (1,), {1: 2}, float("nan"), "\ud800"], ids=type)
def test_metadata_that_is_not_json_is_refused_at_once(kind, value):
    with pytest.raises(TypeError, match="metadata key 'bad' cannot be stored"):
        kind("Hi", metadata={"bad": value})
    with pytest.raises(TypeError, match="metadata key 'bad' cannot be stored"):
        kind("Hi").replace(metadata={"bad": value})


@pytest.mark.parametrize("fields", [{"id": 7}, {"id": ""}, {"created_at": "today"}])
def test_a_wrong_id_or_time_is_refused(fields):
    with pytest.raises(ValueError, match=f"The {next(iter(fields))} of a message"):
        UserMessage("Hi", **fields)


def test_metadata_is_a_read_only_copy():
    given = {"tags": ["a"]}
    message = UserMessage("Hi", metadata=given)
    given["tags"].append("b")
    assert message.metadata == {"tags": ["a"]}
    with pytest.raises(TypeError, match="replace"):
        UserMessage("Hi").metadata["key"] = 1


async def test_events_the_result_and_the_history_agree(any_store):
    async def look():
        """Look."""
        return ToolMessage("Seen.", metadata={"rows": 3})

    calls = AssistantMessage(tool_calls=[ToolCall("1", "look", {}), ToolCall("2", "look", {})])
    note = before_model(lambda state, run: {"append": ["Note."]} if run.step == 1 else None)
    model = ScriptedModel([calls, calls, "Done."])
    agent = Agent(model, tools=[look], middleware=[note], store=any_store, name="scout")
    began, told = time.time(), []
    asked = {"role": "user", "content": "Hi", "id": "mine", "metadata": {"page": 2}}
    async with agent.stream(asked, thread_id="t") as stream:
        async for event in stream:
            if isinstance(event, Reply | ToolEnd):
                told.append(event.message if isinstance(event, Reply) else event.result)
    thread = await agent.threads.get("t")
    history = thread.messages
    assert stamps(stream.result.messages) == stamps(history)
    assert sorted(stamps(told)) == sorted(stamps(history[2:]))
    assert len({message.id for message in history}) == 9
    assert all(began <= message.created_at <= time.time() for message in history)
    assert (history[0].id, history[0].metadata) == ("mine", {"page": 2})
    assert (history[3].metadata, thread.agent) == ({"rows": 3}, "scout")


async def test_the_thread_names_the_agent_that_ran_last():
    agent = Agent(YES, name="one")
    await agent.run("Hi", thread_id="t")
    await agent.replace(name="two", store=agent.store).run("Hi", thread_id="t")
    await agent.threads.prune("t")
    assert (await agent.threads.get("t")).agent == "two"


async def test_a_run_without_a_thread_stamps_nothing():
    result = await Agent(YES).run([UserMessage("Hi", id="a")])
    assert stamps(result.messages) == [("a", None, {}), (None, None, {})]


async def test_a_message_that_is_sent_again_gets_a_new_id():
    agent, hello = Agent(YES), UserMessage("Hi", metadata={"n": 1})
    first = await agent.run([hello, hello], thread_id="t")
    second = await agent.run(first.messages[0], thread_id="t")
    assert stamps(second.messages[:3]) == stamps(first.messages)
    assert len({message.id for message in second.messages}) == 5
    assert (hello.id, second.messages[3].metadata) == (None, {"n": 1})
    elsewhere = await agent.run(first.messages, thread_id="other")
    assert stamps(elsewhere.messages[:3]) == stamps(first.messages)


async def test_a_chosen_id_cannot_be_used_twice():
    agent, mine = Agent(YES), UserMessage("Hi", id="a")
    with pytest.raises(ThreadError, match="'a' is already used"):
        await agent.run([mine, mine], thread_id="t")
    await agent.run(mine, thread_id="t")
    with pytest.raises(ThreadError, match="'a' is already used"):
        await agent.run(mine, thread_id="t")
    assert len(await agent.history("t")) == 2


async def test_a_cached_reply_is_a_new_message():
    model = ScriptedModel([AssistantMessage("Yes.", id="first")])
    agent = Agent(model, middleware=[Cache()])
    one = await agent.run(UserMessage("Hi", metadata={"n": 1}), thread_id="one")
    two = await agent.run("Hi", thread_id="two")
    assert (one.messages[1].id, two.output) == ("first", "Yes.")
    assert two.messages[1].id not in (None, "first")


async def test_the_result_of_a_cut_off_call_keeps_the_id_that_a_reader_saw():
    async def fail():
        """Fail."""
        raise OSError

    agent = Agent(ScriptedModel([ToolCall("1", "fail", {}), "Sorry."]), tools=[fail])
    with pytest.raises(OSError):
        await agent.run("Go", thread_id="t")
    seen = [message.id for message in await agent.history("t")]
    assert [message.id for message in (await agent.resume("t")).messages[:3]] == seen


async def test_pii_covers_metadata():
    asked = UserMessage("Hi", id="a", metadata={"draft": ["I am ann@example.com"], "page": 2})
    agent = Agent(YES, middleware=[PII("email")])
    await agent.run(asked, thread_id="t")
    stored, _ = await agent.history("t")
    assert (stored.id, stored.metadata) == ("a", {"draft": ["I am [REDACTED_EMAIL]"], "page": 2})
    with pytest.raises(BlockedError):
        await Agent(YES, middleware=[PII("email", strategy="block")]).run(asked, thread_id="t")
