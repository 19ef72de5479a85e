"""The default model, for real. The first run downloads it."""

import subprocess
import sys

import msgspec
import pytest

from enfold import Agent, TextDelta, ToolEnd, tool

pytestmark = [pytest.mark.anyio, pytest.mark.real_model, pytest.mark.timeout(900)]


@tool
async def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return f"{city}: 17 degrees and foggy"


class Person(msgspec.Struct):
    name: str
    age: int


async def test_it_answers_through_a_tool():
    async with Agent("local", tools=[get_weather]).stream("What is the weather in Oslo?") as stream:
        events = [event async for event in stream]
    assert [e.call.args for e in events if isinstance(e, ToolEnd)] == [{"city": "Oslo"}]
    assert "17" in stream.result.output
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == stream.result.output


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_structured_output():
    result = await Agent("local", output_type=Person).run("Extract the person: Ada is 36.")
    assert result.output == Person("Ada", 36)


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_structured_output_after_a_tool():
    class Weather(msgspec.Struct):
        degrees: int

    agent = Agent("local", tools=[get_weather], output_type=Weather)
    assert (await agent.run("What is the weather in Oslo?")).output == Weather(17)


def test_the_demo_answers_through_its_tool():
    command = [sys.executable, "-m", "enfold_cli", "demo", "What is 1234 times 56?"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "<- calculate: 69104" in done.stderr
    assert "69104" in done.stdout.replace(",", "")
