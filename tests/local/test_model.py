"""llama.cpp itself, on a tiny model that writes nonsense."""

import asyncio
import json
import os
import pickle
import subprocess
import sys

import anyio
import pytest

from enfold import (
    Agent,
    BadRequestError,
    ContextOverflowError,
    Image,
    MissingExtraError,
    ModelError,
    TextDelta,
    UserMessage,
    task_group,
    tool,
    transform_stream,
)
from enfold.models import LocalModel
from enfold.models._local import _engine

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("one_thread")]

ENDLESS = 30_000


@pytest.fixture
def model(tiny_gguf):
    def make(tokens=8):
        settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        return LocalModel(tiny_gguf, context_window=32768, **settings)

    return make


@pytest.fixture
def calls(monkeypatch):
    """For each call that reached llama.cpp: how many chunks it made, and whether it is over."""
    calls, complete = [], _engine.complete

    def watched(path, window, body, take):
        calls.append(call := {"chunks": 0, "over": False})

        def counted(chunk):
            call["chunks"] += 1
            return take(chunk)

        complete(path, window, body, counted)
        call["over"] = True

    monkeypatch.setattr(_engine, "complete", watched)
    return calls


async def until_generating(calls):
    while not (calls and calls[0]["chunks"] > 5):
        await anyio.sleep(0.001)


async def test_a_stream_and_a_plain_run_agree(model, capfd):
    agent = Agent(model())
    async with agent.stream("hi") as events:
        pieces = [event.text async for event in events if isinstance(event, TextDelta)]
    result = await agent.run("hi")
    assert len(pieces) > 1
    assert "".join(pieces) == events.result.output == result.output
    assert result.usage.output_tokens == 8
    assert result.usage.input_tokens > 10
    reply = result.messages[-1]
    assert (reply.model, reply.finish_reason) == ("local:tiny", "length")
    assert capfd.readouterr() == ("", "")


async def test_concurrent_calls_get_their_own_replies(model):
    replies = {}

    async def ask(tokens):
        replies[tokens] = (await model(tokens).ask("hi")).usage.output_tokens

    async with task_group() as group:
        for tokens in range(1, 61):  # more than there are worker threads
            group.start_soon(ask, tokens)
    assert replies == {tokens: tokens for tokens in range(1, 61)}


async def test_cancelling_stops_the_generation_and_frees_the_queue(model, calls):
    async with task_group() as group:
        for _ in range(3):
            group.start_soon(model(ENDLESS).ask, "hi")
        await until_generating(calls)
        group.cancel_scope.cancel()
    [call] = calls
    assert call["over"]
    assert call["chunks"] < ENDLESS / 2
    assert (await model().ask("hi")).usage.output_tokens == 8


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_native_cancellation_waits_for_the_thread(model, calls):
    task = asyncio.create_task(model(ENDLESS).ask("hi"))
    await until_generating(calls)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert calls[0]["over"]
    assert calls[0]["chunks"] < ENDLESS / 2


async def test_a_long_prompt_can_be_cancelled_midway(model, calls):
    async with task_group() as group:
        group.start_soon(model().ask, "xy" * 15_000)
        await until_generating(calls)
        group.cancel_scope.cancel()
    assert calls[0]["chunks"] < 30_000 / _engine._BATCH


async def test_a_stream_hook_can_ask_the_same_model(model):
    asides = []

    @transform_stream
    async def check(deltas, run):
        async for delta in deltas:
            asides.append(await model(1).ask("and this?"))
            yield delta

    async with Agent(model(), middleware=[check]).stream("hi") as events:
        async for _ in events:
            pass
    assert len(asides) > 1


async def test_an_answer_beside_tools_is_held_to_its_schema(tiny_gguf, calls):
    @tool
    async def unused() -> str:
        return ""

    model = LocalModel(tiny_gguf, max_tokens=300, temperature=0)
    agent = Agent(model, tools=[unused], output_type=bool)
    async with agent.stream("hi") as events:
        text = "".join([event.text async for event in events if isinstance(event, TextDelta)])
    assert json.loads(text) == {"value": events.result.output}
    assert len(calls) == 2


async def test_a_prompt_past_the_window_is_an_overflow(tiny_gguf):
    with pytest.raises(ContextOverflowError) as caught:
        await LocalModel(tiny_gguf, context_window=256).ask("x" * 1000)
    assert caught.value.model == "local:tiny"


async def test_what_the_model_cannot_take_is_not_retryable(model):
    picture = UserMessage(["See?", Image.from_bytes(b"x", "image/png")])
    with pytest.raises(ModelError, match="image") as caught:
        await model().ask([picture])
    assert not caught.value.retryable
    with pytest.raises(BadRequestError):
        await model().ask("hi", settings={"temperature": "warm"})


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"<html>", "not a GGUF"), (slice(0, 9000), "damaged")],
)
async def test_a_bad_file_is_named(tmp_path, tiny_gguf, content, message):
    path = tmp_path / "my model.gguf"
    if content:
        path.write_bytes(tiny_gguf.read_bytes()[content] if type(content) is slice else content)
    with pytest.raises(BadRequestError, match=message) as caught:
        await Agent(f"local:{path}").run("hi")
    assert str(path) in str(caught.value)


async def test_a_missing_system_library_names_its_package(tmp_path, monkeypatch):
    (tmp_path / "xllamacpp.py").write_text("raise ImportError('libgomp.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xllamacpp", raising=False)
    before = dict(os.environ)
    with pytest.raises(MissingExtraError, match="install libgomp1"):
        await LocalModel(tmp_path / "any.gguf").ask("hi")
    assert os.environ == before


async def test_a_used_model_pickles(model):
    original = model()
    reply = await original.ask("hi")
    assert (await pickle.loads(pickle.dumps(original)).ask("hi")).text == reply.text


def test_a_process_exits_cleanly_and_its_fork_gets_an_error(tiny_gguf):
    script = f"""
import os, warnings
from enfold import Agent, ModelError
from enfold.models import LocalModel
agent = Agent(LocalModel({str(tiny_gguf)!r}, max_tokens=2))
agent.run_sync("hi")
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    try:
        agent.run_sync("hi")
    except ModelError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"spawn" in done.stdout
