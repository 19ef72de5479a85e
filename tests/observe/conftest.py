import pytest

from enfold import AssistantMessage, Usage, tool
from support.agents import call, scripted


@pytest.fixture
def family():
    """Makes a parent that asks a child twice at once. Each of its four replies takes 10 + 1."""

    def make(*middleware, of_child=()):
        def reply(text, *calls):
            return AssistantMessage(text, calls, usage=Usage(10, 1))

        child = scripted(reply("secret a"), reply("secret b"), name="child", middleware=of_child)

        @tool
        async def delegate(task: str) -> str:
            """Ask the child."""
            return (await child.run(task)).output

        calls = call("delegate", "a", task="secret 1"), call("delegate", "b", task="secret 2")
        script = reply("", *calls), reply("secret answer")
        return scripted(*script, tools=[delegate], middleware=middleware, name="parent")

    return make
