"""Every option that names tools reads them alike."""

import pytest

import enfold_middleware as m
from enfold import MiddlewareError
from enfold.testing import FunctionModel
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio

NAMING = {
    "AutoApprove": lambda tool, **more: m.AutoApprove(FunctionModel(str), tool, **more),
    "Cache": lambda tool, **more: m.Cache(tools=tool, **more),
    "HumanInTheLoop": m.HumanInTheLoop,
    "ProviderToolSearch": m.ProviderToolSearch,
    "RateLimit": lambda tool, **more: m.RateLimit(max_concurrent=1, tools=tool, **more),
    "Timeout": lambda tool, **more: m.Timeout(tool={tool: 1}, **more),
    "ToolCallLimit": lambda tool, **more: m.ToolCallLimit(tool_name=tool, run_limit=1, **more),
    "ToolEmulator": lambda tool, **more: m.ToolEmulator(tools=tool, **more),
    "ToolError": lambda tool, **more: m.ToolError(OSError, tools=tool, **more),
    "ToolPermission": m.ToolPermission,
    "ToolRetry": lambda tool, **more: m.ToolRetry(tools=tool, **more),
    "ToolSearch": m.ToolSearch,
    "ToolSelector": lambda tool, **more: m.ToolSelector(always_include=tool, **more),
}


@pytest.mark.parametrize("make", NAMING.values(), ids=NAMING)
def test_a_tool_or_its_name_will_do_and_another_name_only_unchecked(make):
    scripted(tools=[echo], middleware=[make(echo)])
    scripted(tools=[echo], middleware=[make("echo")])
    scripted(tools=[echo], middleware=[make("ecko", check_names=False)])
    with pytest.raises(MiddlewareError, match="names 'ecko', but"):
        scripted(tools=[echo], middleware=[make("ecko")])


@pytest.mark.parametrize(
    ("middleware", "result"),
    [
        (m.ToolCallLimit(tool_name="*", run_limit=0), "echo was not run"),
        (m.ToolEmulator(FunctionModel(lambda request: "invented"), tools="*"), "invented"),
    ],
)
async def test_a_star_stands_for_every_tool(middleware, result):
    agent = scripted(call("echo", text="real"), "Done.", tools=[echo], middleware=[middleware])
    assert (await agent.run("go")).messages[2].text.startswith(result)


def test_a_selector_refuses_a_star():
    with pytest.raises(ValueError, match="by name"):
        m.ToolSelector(always_include="*")


def test_a_denied_function_is_not_called_to_ask_what_is_denied():
    def delete_all(what: str) -> str:
        """Delete everything."""

    with pytest.raises(MiddlewareError, match="Put the tool in a list"):
        scripted(tools=[delete_all], middleware=[m.ToolPermission(deny=delete_all)])
