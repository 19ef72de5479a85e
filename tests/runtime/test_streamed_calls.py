"""Streamed arguments and the events of subagents, with and without guards."""

import json

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Paused,
    Progress,
    Reply,
    Run,
    SubagentEvent,
    TextDelta,
    ToolCallDelta,
    ToolEnd,
    ToolStart,
    Withdrawn,
)
from enfold.errors import ServerError
from enfold.testing import FunctionModel
from enfold_middleware import PII, Approve, BlockedError, HumanInTheLoop, ModelRetry
from support.agents import call, echo, scripted, streamed

pytestmark = pytest.mark.anyio

ADDRESS = "ann@example.com"


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def text_of(events):
    return "".join(event.text for event in of(TextDelta, events))


def arguments(events):
    joined = {}
    for delta in of(ToolCallDelta, events):
        key = delta.index, delta.id, delta.name
        joined[key] = joined.get(key, "") + delta.text
    return {key: json.loads(text) for key, text in joined.items()}


def from_child(events, *path):
    return [one.event for one in of(SubagentEvent, events) if one.path == path]


async def test_arguments_come_in_pieces_before_their_reply():
    calls = [call("echo", "a", text="one"), call("echo", "b", text="two")]
    agent = scripted(AssistantMessage("Wait. ", calls), "Done.", tools=[echo])
    events, _ = await streamed(agent.stream("go"))
    early = events[: events.index(of(Reply, events)[0])]
    assert arguments(early) == {
        (0, "a", "echo"): {"text": "one"},
        (1, "b", "echo"): {"text": "two"},
    }
    assert len(of(ToolCallDelta, early)) > 2
    assert [delta.text for delta in of(TextDelta, events)] == ["Wait.", " ", "Done."]


async def test_the_arguments_of_a_failed_attempt_are_withdrawn():
    class CutOnce(FunctionModel):
        failed = False

        async def generate(self, request, emit):
            if not self.failed:
                self.failed = True
                await emit(ToolCallDelta(0, "lost", "echo", '{"te'))
                raise ServerError("cut")
            return await super().generate(request, emit)

    model = CutOnce(lambda request: "Done." if request.run.step > 1 else call("echo", text="x"))
    agent = Agent(model, tools=[echo], middleware=[ModelRetry(initial_delay=0)])
    events, _ = await streamed(agent.stream("go"))
    assert events[:2] == [ToolCallDelta(0, "lost", "echo", '{"te'), Withdrawn()]
    assert arguments(events[2:]) == {(0, "1", "echo"): {"text": "x"}}


async def test_under_a_guard_arguments_come_whole_and_redacted():
    guard = PII("email", apply_to_output=True)
    agent = scripted(call("echo", text=ADDRESS), "Done.", tools=[echo], middleware=[guard])
    events, _ = await streamed(agent.stream("go"))
    assert [type(event) for event in events[:2]] == [ToolCallDelta, Reply]
    assert arguments(events) == {(0, "1", "echo"): {"text": "[REDACTED_EMAIL]"}}
    assert ADDRESS not in repr(events)


async def test_blocked_arguments_are_never_shown():
    guard = PII("email", strategy="block", apply_to_output=True)
    agent, events = scripted(call("echo", text=ADDRESS), tools=[echo], middleware=[guard]), []
    with pytest.raises(BlockedError):
        async with agent.stream("go") as stream:
            async for event in stream:
                events.append(event)
    assert events == []


def family(*middleware, inherit=True):
    """A lead, its child and its grandchild. The last finds an address, and all repeat it."""

    async def look(run: Run):
        """Look it up."""
        await run.emit("looking")
        return ADDRESS

    clerk = scripted(call("look", "c"), f"It is {ADDRESS}", tools=[look], name="clerk")
    scout = scripted(
        call("clerk", "b", task="Look."), f"Try {ADDRESS}", tools=[clerk.as_tool()], name="scout"
    )
    tools = [scout.as_tool(inherit=inherit)]
    return scripted(call("scout", "a", task="Find."), "Found.", tools=tools, middleware=middleware)


@pytest.mark.parametrize("thread_id", [None, "t"])
async def test_nested_children_have_paths_and_leave_the_parents_text_alone(thread_id):
    events, result = await streamed(family().stream("go", thread_id=thread_id))
    scout, clerk = from_child(events, "scout:a"), from_child(events, "scout:a", "clerk:b")
    assert text_of(events) == result.output == "Found."
    assert (text_of(scout), text_of(clerk)) == (f"Try {ADDRESS}", f"It is {ADDRESS}")
    assert arguments(scout) == {(0, "b", "clerk"): {"task": "Look."}}
    assert of(Progress, clerk) == [Progress("looking")]
    start, end = (events.index(*of(kind, events)) for kind in (ToolStart, ToolEnd))
    assert events[start + 1 : end] == of(SubagentEvent, events)
    assert len(scout) + len(clerk) == end - start - 1


async def test_an_inherited_guard_redacts_the_text_of_children():
    events, _ = await streamed(family(PII("email", apply_to_output=True)).stream("go"))
    assert text_of(from_child(events, "scout:a", "clerk:b")) == "It is [REDACTED_EMAIL]"
    assert ADDRESS not in repr(events)


async def test_a_guard_of_results_alone_hides_the_replies_of_children():
    events, _ = await streamed(family(PII("email")).stream("go"))
    kinds = {type(one.event) for one in of(SubagentEvent, events)}
    assert kinds == {ToolStart, Progress, ToolEnd}
    assert ADDRESS not in repr(events)


async def test_a_child_outside_the_guards_shows_nothing():
    events, result = await streamed(family(PII("email"), inherit=False).stream("go"))
    assert (of(SubagentEvent, events), result.output) == ([], "Found.")
    assert ADDRESS not in repr(events)


async def test_a_paused_child_is_reported_once_and_streams_again_on_resume():
    child = scripted(call("echo", "b", text="x"), "Said.", tools=[echo], name="child")
    lead = scripted(
        call("child", "a", task="Say it."),
        "Done.",
        tools=[child.as_tool()],
        middleware=[HumanInTheLoop({"echo": True})],
    )
    events, result = await streamed(lead.stream("go", thread_id="t"))
    assert of(Paused, [*events, *from_child(events, "child:a")]) == [events[-1]]
    events, _ = await streamed(lead.stream_resume("t", {result.interrupts[0].id: Approve()}))
    assert (text_of(from_child(events, "child:a")), text_of(events)) == ("Said.", "Done.")
