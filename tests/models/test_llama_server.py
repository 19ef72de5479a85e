"""A real model behind a real llama-server, through all three APIs that it serves."""

import re
import shutil
import subprocess
import time
from dataclasses import dataclass

import anyio
import pytest

from enfold import Agent, AuthError, ContextOverflowError, TextDelta, tool
from enfold.models._local import _cache
from enfold.stores import MemoryStore
from support.wire import KEY, model_for

pytestmark = [pytest.mark.anyio, pytest.mark.real_model, pytest.mark.timeout(600)]

SERVED = ["openai-chat", "openai-responses", "anthropic"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    program = shutil.which("llama-server")
    if program is None:
        pytest.skip("llama-server is not on PATH; conda-forge has it as llama.cpp")
    gguf = _cache.default_path()
    anyio.run(_cache.fetch, gguf)
    log = tmp_path_factory.mktemp("llama") / "log"
    command = [program, "-m", gguf, "--jinja", "--offline", "--no-ui", "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", "0", "-c", "2048", "-np", "1", "-t", "1"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"listening on (http://\S+)", log.read_text())):
                assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield f"{found[1]}/v1"
        finally:
            child.kill()


def granite(api, url, **options):
    return model_for(api, url, "granite", temperature=0, max_tokens=80, **options)


async def test_one_thread_changes_api_between_turns(url):
    asked = []

    @tool
    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return f"{10 + len(asked)} degrees"

    store = MemoryStore()
    cities = ["Oslo", "Paris", "Tokyo", "Cairo"]
    for turn, (api, city) in enumerate(zip([*SERVED, SERVED[0]], cities, strict=True), 1):
        agent = Agent(granite(api, url), tools=[get_weather], store=store)
        async with agent, agent.stream(f"What is the weather in {city}?", thread_id="t") as events:
            pieces = [event.text async for event in events if isinstance(event, TextDelta)]
        result = events.result
        assert asked == cities[:turn], api
        assert str(10 + turn) in result.output, api
        assert len(pieces) > 2 and "".join(pieces).endswith(result.output)
        assert len(result.messages) == 4 * turn
        assert result.usage.input_tokens > 100 * turn and result.usage.output_tokens > 10


@pytest.mark.parametrize("api", SERVED)
async def test_whole_replies_and_real_failures(url, api):
    message = await granite(api, url).ask("What is the capital of France?")
    assert "Paris" in message.text and message.finish_reason == "stop"
    with pytest.raises(AuthError):
        await granite(api, url, api_key="wrong").ask("Hi")
    with pytest.raises(ContextOverflowError):
        await granite(api, url).ask("many words " * 3000)


async def test_structured_output(url):
    @dataclass
    class Capital:
        city: str

    agent = Agent(granite("openai-chat", url), output_type=Capital)
    assert (await agent.run("What is the capital of France?")).output == Capital("Paris")
