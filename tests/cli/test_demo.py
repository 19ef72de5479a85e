"""`enfold demo`: against a scripted server, and installed afresh with its real model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from enfold import AssistantMessage
from enfold.testing import ScriptedModel
from enfold_cli import main
from enfold_cli._demo_tools import calculate
from support.cli_server import serving
from support.http_server import Answer, Server
from support.wire import reply

ROOT = Path(__file__).parents[2]


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def calling(name, **args):
    return reply("openai-chat", calls=[("1", name, args)])


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_each_hook_and_call_is_shown_and_then_the_answer(server, capsys, loop):
    server.answer(calling("calculate", expression="1234 * 56"), reply("openai-chat", "69,104"))
    assert main(["demo", "--model", "openai:any", "--loop", loop]) == 0
    out, err = capsys.readouterr()
    model_call = [
        "before_model: count_calls",
        "wrap_model_call: retry_once enters",
        "wrap_model_call: retry_once leaves",
    ]
    assert re.sub(r" after \S+ s", "", err).splitlines() == [
        *model_call,
        '-> calculate {"expression": "1234 * 56"}',
        "wrap_tool_call: explain_errors enters",
        "wrap_tool_call: explain_errors leaves",
        "<- calculate: 69104",
        *model_call,
    ]
    assert out == "69,104\n"
    assert server.sent["messages"][1]["content"] == "What is 1234 times 56?"


def test_its_middleware_retry_and_explain(server, capsys):
    server.answer(
        Answer({"error": "Busy."}, 503, {"retry-after-ms": "1"}),
        calling("calculate", expression="1 / 0"),
        calling("current_time"),
        reply("openai-chat", "No."),
    )
    assert main(["demo", "Try", "--model", "openai:any"]) == 0
    err = capsys.readouterr().err
    assert "<- calculate failed: Error: division by zero" in err
    assert re.search(r"<- current_time: .* \d\d:\d\d", err)


def test_a_wrong_key_or_model_is_one_line(server, capsys):
    server.answer(Answer({"error": "Wrong key sk-test-0123456789."}, 401))
    assert main(["demo", "--model", "openai:any"]) == 1
    assert capsys.readouterr().err.endswith("enfold: openai:any: HTTP 401: Wrong key ***.\n")
    assert main(["demo", "--model", "gpt"]) == 2
    assert "PROVIDER:NAME" in capsys.readouterr().err


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("expression", "value"),
    [("(2 + 3) × 4", "20"), ("2^10", "1024"), ("0.1 + 0.2", "0.3"), (" -7 % 3", "2")],
)
async def test_arithmetic(expression, value):
    assert await calculate(expression) == value


@pytest.mark.anyio
@pytest.mark.parametrize("expression", ["print(1)", "'a' * 9", "9**9**9", "1 +", "1+" * 200 + "1"])
async def test_all_else_is_refused(expression):
    with pytest.raises((ValueError, OverflowError)):
        await calculate(expression)


def without_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def sh(*command, cwd, code=0):
    done = subprocess.run(command, cwd=cwd, env=without_checkout(), capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


@pytest.mark.real_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_answers_and_serves_when_installed_outside_the_checkout(tmp_path, source):
    if not (shutil.which("uv") and shutil.which("git")):
        pytest.skip("this needs uv and git on PATH")
    copy = tmp_path / "copy"
    for folder in ("runtime", "middleware", "cli"):
        shutil.copytree(ROOT / folder, copy / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    if source == "wheel":
        sh("uv", "build", "--wheel", "-o", tmp_path, cwd=copy)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        sh("git", "init", cwd=copy)
        sh("git", "add", ".", cwd=copy)
        sh("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=copy)
        url = f"git+{copy.as_uri()}"
    sh("uv", "venv", "-p", sys.executable, "env", cwd=tmp_path)
    demo = tmp_path / "env" / "bin" / "enfold", "demo", "What is 1234 times 56?"

    sh("uv", "pip", "install", "-p", "env", f"enfold @ {url}", cwd=tmp_path)
    assert "enfold[local]" in sh(*demo, cwd=tmp_path, code=1).stderr

    sh("uv", "pip", "install", "-p", "env", f"enfold[local] @ {url}", cwd=tmp_path)
    done = sh(*demo, cwd=tmp_path)
    assert "<- calculate: 69104" in done.stderr
    assert "69104" in done.stdout.replace(",", "")

    sh("uv", "pip", "install", "-p", "env", f"enfold[serve] @ {url}", cwd=tmp_path)
    shutil.rmtree(copy)
    with serving([demo[0], "serve"], cwd=tmp_path, env=without_checkout()) as client:
        answer = client.post("/invoke", json={"input": demo[2]}).json()
        assert "69104" in answer["output"]["content"].replace(",", "")
        assert client.get("/playground/").status_code == 200
        assert client.get("/playground/app.js").status_code == 200


def test_a_reply_that_is_cut_off_fails(monkeypatch, capsys):
    model = ScriptedModel([AssistantMessage("69,", finish_reason="length")])
    monkeypatch.setattr("enfold_cli.demo.resolve_model", lambda name: model)
    assert main(["demo"]) == 1
    assert "The answer is incomplete" in capsys.readouterr().err
