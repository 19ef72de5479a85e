"""`enfold serve`, as a process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from enfold_cli import main, serve

APP = """
import pathlib
import anyio
from enfold import Agent, Middleware, StoreError
from enfold.testing import FunctionModel

async def answer(request):
    yield "begun "
    while not pathlib.Path("go").exists():
        await anyio.sleep(0.01)
    pathlib.Path("go").write_text(request.run.context or "")
    yield "ended"

def owner(mail):
    return mail.thread_id

class Closes(Middleware):
    async def lifespan(self):
        yield
        print("closed")

class Broken(Middleware):
    async def lifespan(self):
        raise StoreError("no database")
        yield

agent = Agent(FunctionModel(answer), middleware=[Closes()])
broken = agent.with_middleware(Broken())
"""
LOOPS = pytest.mark.parametrize("loop", ["asyncio", "trio"])
STREAM = {"method": "POST", "url": "/threads/t/messages", "json": {"input": "x", "stream": True}}


@contextmanager
def started(folder, *args, **env):
    (folder / "app.py").write_text(APP)
    command = [sys.executable, "-m", "enfold_cli", "serve", "--port", "0", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, **pipes) as process:
        try:
            url = process.stdout.readline().removeprefix("Serving at ").strip()
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
                yield process, client
        finally:
            process.kill()


@LOOPS
def test_sigterm_lets_a_run_finish_and_then_closes_the_agent(tmp_path, loop):
    with started(tmp_path, "app:agent", "--loop", loop, ENFOLD_SERVE_TOKEN="k") as (server, client):
        assert client.base_url.host == "127.0.0.1"
        assert client.get("/health").status_code == 200
        assert client.get("/threads").status_code == 401
        with client.stream(**STREAM, headers={"authorization": "Bearer k"}) as response:
            lines = response.iter_lines()
            assert "event: text" in lines
            server.terminate()
            with pytest.raises(httpx.TransportError):
                for _ in range(20_000):
                    client.get("/health", headers={"connection": "close"})
            (tmp_path / "go").touch()
            rest = "\n".join(lines)
        assert '"content":"begun ended"' in rest
        assert '"type":"profile"' in rest
        assert (server.wait(60), server.stderr.read()) == (0, "")
        assert server.stdout.read().endswith("closed\n")


@pytest.mark.slow
@LOOPS
def test_a_run_that_outlasts_the_drain_is_cut(tmp_path, loop):
    with started(tmp_path, "app:agent", "--loop", loop, "--drain", "0") as (server, client):
        with client.stream(**STREAM) as response:
            lines = response.iter_lines()
            assert "event: text" in lines
            server.send_signal(signal.SIGINT)
            with pytest.raises(httpx.TransportError):
                list(lines)
        assert server.wait(60) == 0
        assert server.stdout.read().endswith("closed\n")
        assert "Traceback" not in server.stderr.read()


@pytest.mark.parametrize("loop", ["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def test_the_next_server_goes_on_with_a_stream_that_the_drain_cut(tmp_path, loop):
    args = "app:agent", "--store", "db", "--context-factory", "app:owner", "--loop", loop
    with started(tmp_path, *args, "--drain", "0") as (server, client):
        with client.stream(**STREAM) as response:
            lines = response.iter_lines()
            assert "event: text" in lines
            cursor = next(lines).removeprefix("id: ")
            server.terminate()
            server.wait(20)
        assert server.returncode == 0
    (tmp_path / "go").touch()
    with started(tmp_path, *args) as (server, client):
        rest = client.get("/threads/t/events", headers={"last-event-id": cursor}).text
        assert rest.index("event: withdrawn") < rest.index('"content":"begun ended"')
        assert len(client.get("/threads/t").json()["messages"]) == 2
    assert (tmp_path / "go").read_text() == "t"


def test_an_agent_that_cannot_open_says_why(tmp_path):
    with started(tmp_path, "app:broken") as (server, _):
        assert (server.wait(60), server.stderr.read()) == (1, "enfold: no database\n")


@pytest.mark.real_model
def test_the_demo_agent(tmp_path):
    with started(tmp_path) as (_, client):
        answer = client.post("/invoke", json={"input": "What is 1234 times 56?"}, timeout=110)
        assert "69104" in answer.json()["output"]["content"].replace(",", "")


@pytest.fixture
def asked_for(monkeypatch):
    """The addresses that the command wanted to listen on. Nothing is bound."""
    hosts = []

    def listen(host, port):
        hosts.append(host)
        raise KeyboardInterrupt

    monkeypatch.setattr(serve, "listen", listen)
    monkeypatch.delenv("ENFOLD_SERVE_TOKEN", raising=False)
    return hosts


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_listening_elsewhere_needs_a_token_or_a_flag(host, asked_for, capsys):
    assert main(["serve", "--host", host]) == 2
    assert "--no-auth" in capsys.readouterr().err
    assert main(["serve", "--host", host, "--token", ""]) == 2
    assert not asked_for
    main(["serve", "--host", host, "--token", "k"])
    main(["serve", "--host", host, "--no-auth"])
    assert asked_for == [host, host]


@pytest.mark.parametrize(
    "args", ["--host=", "--port=70000", "--max-runs=0", "os:sep", "os:sep --model=x", "--model=x"]
)
def test_bad_arguments(args, asked_for, capsys):
    assert main(["serve", *args.split()]) == 2
    assert (capsys.readouterr().err.count("\n"), asked_for) == (1, [])


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "Try another --port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "allowed"),
    [
        ("", True),
        ("--host ::1", True),
        ("--allow-host example.com", False),
        ("--host 192.0.2.1 --token k", False),
        ("--host 192.0.2.1 --token k --allow edits", True),
    ],
)
def test_edits_are_allowed_where_all_callers_are_local(args, allowed, asked_for, monkeypatch):
    options = {}
    monkeypatch.setattr("enfold.serve.create_app", lambda served, **given: options.update(given))
    main(["serve", *args.split()])
    assert ("edits" in options["allow"]) == allowed
