import json
import subprocess
import sys
import threading
import time

import anyio
import httpx2
import msgspec
import openai
import psutil
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    AuthError,
    BadRequestError,
    ContextOverflowError,
    RateLimitError,
    RefusalError,
    ServerError,
    TextDelta,
    ToolCall,
    TransportError,
    Usage,
)
from enfold.models import OpenAIChat
from enfold.testing import SimulatedProvider
from support.agents import echo, streamed

pytestmark = pytest.mark.anyio


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


async def test_it_calls_a_tool_and_repeats_the_result():
    async with SimulatedProvider() as provider:
        agent = Agent(provider.model(), tools=[echo])
        result = await agent.run("one two é")
        events, again = await streamed(agent.stream("one two é"))
        stats = provider.stats()
    assert result.output == again.output == "one two é"
    assert result.messages[1].tool_calls[0].args == {"text": "one two é"}
    assert [e.text for e in events if isinstance(e, TextDelta)] == ["one", " two", " é"]
    assert (stats.requests, stats.answered, stats.throttled) == (4, 4, 0)
    assert stats.tokens == (result.usage + again.usage).total_tokens > 0


class Place(msgspec.Struct):
    name: str


class Trip(msgspec.Struct):
    to: Place
    days: int


@pytest.mark.parametrize("tools", [[], [echo]])
async def test_it_fills_in_an_output_schema(tools):
    async with SimulatedProvider() as provider:
        result = await Agent(provider.model(), tools=tools, output_type=Trip).run("Oslo")
    assert result.output == Trip(Place("Oslo"), 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_reads_its_replies(stream):
    calls = [ToolCall("a", "f", {"x": 1}), ToolCall("b", "g", {})]
    provider = SimulatedProvider(lambda body: AssistantMessage("Let me see", calls, Usage(7, 3)))
    with provider, openai.OpenAI(base_url=provider.url, api_key="none") as client:
        request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        if stream:
            options = {"include_usage": True}
            with client.chat.completions.stream(**request, stream_options=options) as events:
                completion = events.get_final_completion()
        else:
            completion = client.chat.completions.create(**request)
    message = completion.choices[0].message
    assert (message.content, completion.usage.total_tokens) == ("Let me see", 10)
    assert [
        (c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls
    ] == [
        ("a", "f", {"x": 1}),
        ("b", "g", {}),
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_fault_is_its_typed_error(stream):
    errors = {
        429: RateLimitError,
        503: ServerError,
        401: AuthError,
        "cut": TransportError,
        "refusal": RefusalError,
    }
    async with SimulatedProvider(faults=[*errors]) as provider:
        agent = Agent(provider.model())
        for error in errors.values():
            with pytest.raises(error):
                await (streamed(agent.stream("a b c d")) if stream else agent.run("a b c d"))
        assert (await agent.run("fine")).output == "fine"
        assert provider.stats().faults == dict.fromkeys(map(str, errors), 1)


async def test_a_stall_lasts_until_the_client_leaves():
    async with SimulatedProvider(faults=["stall"]) as provider:
        async with Agent(provider.model()).stream("a b c d") as events:
            assert [(await anext(events)).text for _ in range(2)] == ["a", " b"]
            stats = provider.stats()
            assert (stats.in_flight, stats.connections) == (1, 1)
        await until(lambda: provider.stats().in_flight == provider.stats().connections == 0)
        assert provider.stats().answered == 0


def statuses(provider, count, text="Hi"):
    body = {"messages": [{"role": "user", "content": text}]}
    with httpx2.Client(trust_env=False) as client:
        url = f"{provider.url}/chat/completions"
        return [client.post(url, json=body).status_code for _ in range(count)]


def test_shares_of_faults_are_seeded():
    def sample(seed):
        with SimulatedProvider(faults={500: 0.3}, seed=seed) as provider:
            return statuses(provider, 100)

    assert sample(1) == sample(1) != sample(2)
    assert 15 < sample(1).count(500) < 45


def test_request_and_token_limits():
    with SimulatedProvider(requests_per_minute=1, burst=3) as provider:
        assert statuses(provider, 5) == [200, 200, 200, 429, 429]
        assert provider.stats().throttled == 2
    with SimulatedProvider("", tokens_per_minute=1, token_burst=250) as provider:
        assert statuses(provider, 3, "x" * 400) == [200, 200, 429]


@pytest.mark.parametrize(
    ("advice", "expected"), [(True, pytest.approx(60, abs=20)), (False, None), (2.5, 2.5)]
)
async def test_the_advised_delay(advice, expected):
    async with SimulatedProvider(requests_per_minute=1, retry_after=advice) as provider:
        await provider.model().ask("Hi")
        with pytest.raises(RateLimitError) as caught:
            await provider.model().ask("Hi")
    assert caught.value.retry_after == expected


async def test_the_limit_on_concurrency_and_on_size():
    provider = SimulatedProvider(max_concurrent=1, tokens_per_minute=100, faults=["stall"])
    async with provider, anyio.create_task_group() as group:
        group.start_soon(provider.model().ask, "Hi")
        await until(lambda: provider.stats().in_flight)
        with pytest.raises(RateLimitError, match="concurrent"):
            await provider.model().ask("Hi")
        with pytest.raises(ContextOverflowError):
            await provider.model().ask("x" * 1000)
        group.cancel_scope.cancel()


async def test_latency_and_chunk_delay():
    async with SimulatedProvider(latency=(0.05, 0.06), chunk_delay=0.02) as provider:
        start = time.monotonic()
        await streamed(Agent(provider.model()).stream("a b c d"))
        assert time.monotonic() - start >= 0.1


async def test_a_failing_reply_function_is_reported():
    async with SimulatedProvider(lambda body: 1 / 0) as provider:
        with pytest.raises(BadRequestError, match="ZeroDivisionError"):
            await provider.model().ask("Hi")


async def test_in_a_process_which_ends_with_the_block():
    before = set(psutil.Process().children())
    async with SimulatedProvider(json.dumps, process=True) as provider:
        (child,) = set(psutil.Process().children()) - before
        assert json.loads((await provider.model("m").ask("Hi")).text)["model"] == "m"
        assert provider.stats().answered == 1
    assert not child.is_running()


def test_its_thread_ends_with_the_block():
    before = set(threading.enumerate())
    with SimulatedProvider() as provider:
        assert set(threading.enumerate()) - before
    assert not set(threading.enumerate()) - before
    with pytest.raises(RuntimeError, match="not running"):
        provider.model()


def test_from_the_command_line():
    options = "--reply Hello --latency 0.01 --faults 500=0 --requests-per-minute 600"
    command = [sys.executable, "-m", "enfold.testing", *options.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            model = OpenAIChat("m", base_url=server.stdout.readline())
            assert anyio.run(model.ask, "Hi").text == "Hello"
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"faults": ["explode"]}, "Unknown fault"),
        ({"faults": {500: 0.7, "cut": 0.7}}, "1 at most"),
        ({"latency": -1}, "seconds"),
        ({"latency": (1, 2, 3)}, "pair"),
        ({"requests_per_minute": 0}, "above zero"),
        ({"reply": lambda body: "", "process": True}, "top level"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message), SimulatedProvider(**options):
        pass


def test_importing_the_package_loads_no_server():
    code = "import sys, enfold.testing; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
