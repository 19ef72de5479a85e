"""Small agents and checks that the runtime's tests share."""

import anyio
import pytest

from enfold import Agent, AssistantMessage, ToolCall, ToolMessage, tool
from enfold.testing import ScriptedModel


@tool
async def echo(text: str) -> str:
    """Say it back."""
    return text


def call(name, id="1", **args):
    return ToolCall(id, name, args)


def scripted(*script, **settings):
    return Agent(ScriptedModel(script), **settings)


def texts(messages):
    return [message.text for message in messages]


def results(messages):
    return [message for message in messages if isinstance(message, ToolMessage)]


def assert_valid(messages):
    """Each call has exactly one result, right after it."""
    expected = []
    for message in messages:
        if isinstance(message, ToolMessage):
            assert expected, f"a result with no call in {messages}"
            assert message.tool_call_id == expected.pop(0)
        else:
            assert not expected, f"a call with no result in {messages}"
            if isinstance(message, AssistantMessage):
                expected = [call.id for call in message.tool_calls]
    assert not expected, f"a call with no result in {messages}"


async def streamed(stream):
    async with stream as events:
        return [event async for event in events], events.result


def task_ids():
    return {task.id for task in anyio.get_running_tasks()}


on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
