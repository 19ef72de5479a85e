import json
import pickle
import threading
from typing import Annotated

import anyio
import numpy as np
import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    tool,
)
from pydantic import BaseModel, field_validator

from enfold import Agent, EnfoldError, Image, ToolCall, task_group
from enfold.langchain import from_langchain_tool
from enfold.testing import ScriptedModel

pytestmark = pytest.mark.anyio


async def call(tool, /, **args):
    model = ScriptedModel([ToolCall("c1", tool.name, args), "done"])
    result = await Agent(model, tools=[tool]).run("go")
    assert result.messages[1].tool_calls[0].args == args
    return result.messages[2]


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def check(cls, n):
        if n % 2:
            raise ValueError("must be even")
        return n


class Halve(BaseTool):
    name: str = "halve"
    description: str = "Halve a number."
    args_schema: type = Even

    def _run(self, n):
        return {"half": n // 2}


async def test_a_tool_keeps_its_schema_and_its_validators():
    made = from_langchain_tool(Halve())
    assert (made.description, made.parameters["required"]) == ("Halve a number.", ["n"])
    assert (await call(Halve(), n=4)).text == '{"half": 2}'
    for each in (made, pickle.loads(pickle.dumps(made)), made.replace(idempotent=True)):
        odd = await call(each, n=3)
        assert odd.is_error
        assert "must be even" in odd.text


async def test_a_result_that_langchain_would_print_arrives_whole(anyio_backend_name):
    def readings(config: RunnableConfig):
        """Read."""
        assert config is not None
        return np.arange(2000), "an artifact"

    async def later(config: RunnableConfig):
        """Read."""
        return readings(config)

    for function in [readings] if anyio_backend_name == "trio" else [readings, later]:
        made = tool(function, response_format="content_and_artifact")
        assert json.loads((await call(made)).text) == [*range(2000)]


async def test_a_json_schema_is_enforced():
    schema = {"type": "object", "properties": {"n": {"maximum": 9}}}
    made = StructuredTool(name="f", description="F.", args_schema=schema, func=lambda n: "ran")
    assert [(await call(made, n=n)).is_error for n in (9, 10)] == [False, True]


async def test_an_async_tool_needs_asyncio(anyio_backend_name):
    @tool
    async def echo(run: str, tool: str) -> str:
        """Echo."""
        return run + tool

    if anyio_backend_name == "trio":
        with pytest.raises(EnfoldError, match="asyncio only"):
            await call(echo, run="a", tool="b")
    else:
        assert (await call(echo, run="a", tool="b")).text == "ab"


async def test_a_tool_of_one_string_and_one_of_a_json_schema():
    shout = Tool("shout", str.upper, "Shout.")
    [name] = from_langchain_tool(shout).parameters["properties"]
    assert (await call(shout, **{name: "hi"})).text == "HI"
    assert (await call(shout, a="h", b="i")).is_error
    schema = {"type": "object", "properties": {"x": {"type": "string"}}}
    plain = StructuredTool(name="plain", description="", args_schema=schema, func=lambda x: x)
    assert (await call(plain, x="y")).text == "y"


async def test_errors_follow_the_tools_own_policy():
    @tool
    def fail() -> str:
        """Fail."""
        raise ToolException("no luck")

    with pytest.raises(ToolException):
        await call(fail)
    fail.handle_tool_error = True
    result = await call(fail)
    assert (result.text, result.is_error) == ("no luck", True)


async def test_images_and_return_direct():
    @tool(return_direct=True)
    def draw() -> list:
        """Draw."""
        image = {"type": "image", "base64": "eA==", "mime_type": "image/png"}
        return [{"type": "text", "text": "a cat"}, image]

    result = await Agent(ScriptedModel([ToolCall("1", "draw")]), tools=[draw]).run("go")
    assert result.output == "a cat"
    assert result.messages[-1].content[1] == Image.from_bytes(b"x", "image/png")


async def test_the_model_cannot_fill_in_an_injected_argument():
    @tool
    def who(
        call_id: Annotated[str, InjectedToolCallId], user: Annotated[str, InjectedToolArg] = "guest"
    ) -> str:
        """Say who."""
        return f"{call_id} {user}"

    assert (await call(who)).text == "c1 guest"
    assert (await call(who, user="admin")).is_error


def test_a_tool_that_needs_injection_is_refused():
    @tool
    def peek(state: Annotated[dict, InjectedToolArg]) -> str:
        """Peek."""

    with pytest.raises(TypeError, match="inject 'state'"):
        Agent(ScriptedModel([]), tools=[peek])


async def test_a_cancelled_run_waits_for_a_sync_tool():
    started, release, finished = threading.Event(), threading.Event(), []

    @tool
    def slow() -> str:
        """Wait."""
        started.set()
        finished.append(release.wait(30))
        return ""

    async with task_group() as group:
        group.start_soon(call, slow)
        await anyio.to_thread.run_sync(started.wait, 30)
        group.cancel_scope.cancel()
        timer = threading.Timer(0.05, release.set)
        timer.start()
    assert finished == [True]
    timer.join()
