"""A real model behind a real llama-server, through all three APIs that it serves."""

import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
import pytest

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    ContextOverflowError,
    TextDelta,
    UserMessage,
    tool,
)
from enfold.models import Profile
from enfold.models._local import _cache
from enfold.stores import MemoryStore
from enfold_middleware import Summarization
from support.wire import KEY, model_for

pytestmark = [pytest.mark.anyio, pytest.mark.real_model, pytest.mark.timeout(600)]

SERVED = ["openai-chat", "openai-responses", "anthropic"]


# Put before the model's own template, this refuses what Mistral's and Qwen's templates refuse.
STRICT = """
{%- set turns = namespace(count=0) %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}
    {{- raise_exception('A system message must come first.') }}
  {%- elif message.role == 'user' or (message.role == 'assistant' and not message.tool_calls) %}
    {%- if (message.role == 'user') != (turns.count % 2 == 0) %}
      {{- raise_exception('The user and the assistant must take turns.') }}
    {%- endif %}
    {%- set turns.count = turns.count + 1 %}
  {%- endif %}
{%- endfor %}
""".strip()


def weights():
    gguf = _cache.default_path()
    anyio.run(_cache.fetch, gguf)
    return gguf


@pytest.fixture(scope="module")
def program():
    program = shutil.which("llama-server")
    if program is None:
        pytest.skip("llama-server is not on PATH; conda-forge has it as llama.cpp")
    return program


@pytest.fixture(scope="module")
def url(program, tmp_path_factory):
    with serving(program, tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(scope="module")
def strict_url(program, tmp_path_factory):
    from gguf import GGUFReader

    folder = tmp_path_factory.mktemp("strict")
    own = GGUFReader(weights()).fields["tokenizer.chat_template"].contents()
    (folder / "template.jinja").write_text(STRICT + own, encoding="utf-8")
    with serving(program, folder, "--chat-template-file", folder / "template.jinja") as url:
        yield url


@contextmanager
def serving(program, folder, *flags):
    log = folder / "log"
    command = [
        program,
        "-m",
        weights(),
        "--jinja",
        "--offline",
        "--no-ui",
        "--api-key",
        KEY,
        *flags,
    ]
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
    return model_for(api, url, "granite", **{"temperature": 0, "max_tokens": 80, **options})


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


@dataclass
class Capital:
    city: str


@pytest.mark.parametrize("api", SERVED)
async def test_structured_output(url, api):
    """Chat Completions enforces the schema. The other two are made to call a tool."""
    agent = Agent(granite(api, url), output_type=Capital)
    result = await agent.run("The capital of France is Paris. Give that city as your final answer.")
    assert result.output == Capital("Paris")


@pytest.mark.parametrize("api", SERVED)
async def test_parallel_tools(url, api):
    degrees, both_began = {"Oslo": 3, "Cairo": 31}, anyio.Event()
    asked = []

    @tool
    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        if len(asked) == 2:
            both_began.set()
        with anyio.fail_after(30):
            await both_began.wait()
        return f"{degrees[city]} degrees in {city}"

    agent = Agent(granite(api, url), tools=[get_weather])
    async with agent.stream("What is the weather in Oslo and in Cairo?") as events:
        async for _ in events:
            pass
    calls = events.result.messages[1].tool_calls
    assert [call.args for call in calls] == [{"city": "Oslo"}, {"city": "Cairo"}]
    assert {"3", "31"} <= {*re.findall(r"\d+", events.result.output)}


@pytest.mark.parametrize("api", SERVED)
async def test_a_summarized_thread_under_a_strict_template(strict_url, api):
    model = granite(api, strict_url)
    summarize = Summarization(
        granite("openai-chat", strict_url, max_tokens=400),
        trigger=("messages", 5),
        keep=("messages", 1),
    )
    agent = Agent(model, middleware=[summarize], store=MemoryStore())
    for country in ("France", "Japan", "Italy"):
        result = await agent.run(f"What is the capital of {country}?", thread_id="t")
    assert result.status == "done" and result.output
    assert [message.role for message in result.messages] == ["user"] * 3 + ["assistant"]
    assert "Summary" in result.messages[1].text


async def test_the_strict_template_refuses_a_history_that_is_left_as_it_is(strict_url):
    model = granite("openai-chat", strict_url, profiles=[Profile(alternating_roles=False)])
    with pytest.raises(BadRequestError, match="take turns"):
        await model.ask([UserMessage("Hi."), UserMessage("Anyone there?")])
