"""`enfold run`, on agents in a user's file."""

import io
import json
import signal
import subprocess
import sys

import anyio
import pytest

from enfold_cli import main

APP = """
from dataclasses import dataclass

import anyio

from enfold import Agent, AssistantMessage, AuthError, Run, ToolCall, tool
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, ScriptedModel

@dataclass
class User:
    name: str

@tool
async def greet(run: Run) -> str:
    await run.emit("thinking")
    return f"Hello, {run.context.name}"

@tool
async def confirm(run: Run) -> str:
    return run.interrupt("Sure?")

@tool
async def wait(run: Run) -> str:
    try:
        await run.emit("waiting")
        await anyio.sleep(60)
    finally:
        print("cleaned up")

def calling(name):
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("1", name)

    return FunctionModel(reply)

echo = Agent(
    FunctionModel(lambda request: "|".join(m.text for m in request.messages if m.role == "user")),
    store=SQLiteStore("threads.db"),
)
greeter = Agent(calling("greet"), tools=[greet], context_schema=User)
careful = Agent(calling("confirm"), tools=[confirm])
patient = Agent(calling("wait"), tools=[wait])
typed = Agent(ScriptedModel(["no JSON", '{"name": "Åse"}']), output_type=User)
cut = Agent(ScriptedModel([AssistantMessage("Take 2", finish_reason="length")]))
broken = Agent(ScriptedModel([AuthError("Wrong key.")]))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_agents.py").write_text(APP, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(name, *words, code=0):
        assert main(["run", f"my_agents:{name}", *words]) == code
        return capsys.readouterr()

    yield run
    sys.modules.pop("my_agents", None)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(run, monkeypatch, loop):
    loops, start = [], anyio.run
    monkeypatch.setattr(anyio, "run", lambda *a, **k: loops.append(k["backend"]) or start(*a, **k))
    out, err = run("greeter", "Hi", "--context", '{"name": "Åse"}', "--loop", loop)
    assert (out, loops) == ("Hello, Åse\n", [loop])
    assert err.splitlines() == ["-> greet {}", "thinking", "<- greet: Hello, Åse"]


def test_a_thread_goes_on(run):
    run("echo", "one", "--thread", "t")
    assert run("echo", "two", "--thread", "t").out == "one|two\n"
    assert run("echo", "three").out == "three\n"


def test_a_prompt_from_stdin(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Größe".encode("utf-8-sig"))))
    assert run("echo", "-").out == "Größe\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Größe".encode("latin-1"))))
    assert "not UTF-8" in run("echo", "-", code=2).err


def test_a_structured_answer_is_printed_once_as_json(run):
    assert json.loads(run("typed", "Who?").out) == {"name": "Åse"}


def test_a_pause_shows_its_question_and_fails(run):
    out, err = run("careful", "Go", "--thread", "t", code=1)
    assert out == ""
    assert "Sure?" in err and "enfold chat" in err


def test_a_model_error_is_one_line(run):
    assert run("broken", "Hi", code=1) == ("", "enfold: Wrong key.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([" "], "prompt is empty"),
        (["Hi", "--thread", ""], "thread id has 1 to"),
        (["Hi", "--thread", "a\tb"], "all printable"),
        (["Hi", "--context", "{"], "not JSON"),
    ],
)
def test_bad_arguments(run, words, message):
    assert message in run("greeter", *words, code=2).err


@pytest.mark.parametrize("context", [[], ["--context", '{"name": 1}']])
def test_a_context_that_does_not_fit_is_one_line(run, context):
    [line] = run("greeter", "Hi", *context, code=1).err.splitlines()
    assert "context" in line


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_ctrl_c_lets_the_tool_clean_up(run, loop):
    command = [sys.executable, "-m", "enfold_cli", "run", "my_agents:patient", "Hi", "--loop", loop]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a CI job may ignore it
    ) as child:
        assert child.stderr.readline() == b"-> wait {}\n"
        assert child.stderr.readline() == b"waiting\n"
        child.send_signal(signal.SIGINT)
        assert (*child.communicate(timeout=30), child.returncode) == (b"cleaned up\n", b"", 130)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_incomplete_answer_is_printed_and_fails(run, loop):
    out, err = run("cut", "Dose?", "--loop", loop, code=1)
    assert out == "Take 2\n"
    assert "incomplete: the reply was cut off" in err
