"""What a run used before it failed counts against its thread."""

from contextlib import suppress

import pytest

from enfold import Agent, OutputError, ServerError
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import ModelCallLimit, OutputValidator, ToolCallLimit
from support.agents import call

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("reply", [ServerError("down"), "refused"])
async def test_model_calls(reply):
    model = ScriptedModel([reply] * 9)
    check = OutputValidator(lambda answer: answer != "refused", max_retries=0)
    agent = Agent(model, middleware=[ModelCallLimit(thread_limit=2), check])
    for _ in range(4):
        with suppress(ServerError, OutputError):
            await agent.run("go", thread_id="t")
    assert len(model.requests) == 2


async def test_tool_calls():
    sent = []

    async def send() -> str:
        """Send, then fail."""
        sent.append(1)
        raise OSError

    model = FunctionModel(lambda r: call("send") if r.messages[-1].role == "user" else "Done.")
    agent = Agent(model, tools=[send], middleware=[ToolCallLimit(thread_limit=2)])
    for _ in range(4):
        with suppress(OSError):
            await agent.run("go", thread_id="t")
    assert len(sent) == 2
