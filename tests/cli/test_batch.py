"""`enfold batch`: results, limits, and what it tells the user."""

import json
import os
import pty
import socket
import subprocess
import termios
from contextlib import suppress

import anyio
import pytest

from enfold import RunResult, Usage
from enfold.batch import BatchItem
from enfold.batch.jobs import Result
from enfold.stores import SQLiteStore
from enfold.testing import SimulatedProvider
from enfold_cli import main
from support import batch_agents
from support.batch_command import AGENT, PLAIN, Command
from support.redis import running_redis

MODEL = "--model", "openai:gpt-4o-mini"


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    return Command(tmp_path, capsys, monkeypatch)


@pytest.fixture
def point_at(monkeypatch):
    def point(provider):
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "simulated")

    return point


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_each_row_gets_a_line_and_failures_are_counted_by_kind(batch, loop):
    batch.rows({"id": "x", "input": "a"}, "fail", "fail too", "odd", "hang")
    said = batch("--loop", loop, "--timeout", 1, code=1)
    results = batch.results()
    assert (results["x"]["output"], results["x"]["error"]) == ("A", None)
    assert results["x"]["usage"]["input_tokens"] == 6
    assert (results[1]["output"], results[1]["error"]) == (None, "AuthError: wrong key")
    assert "5 rows: 1 done, 4 failed; 10 tokens" in said
    for words in ("2 AuthError, first at row", "1 OddError", "1 TimeoutError", "--retry-failed"):
        assert words in said
    assert "\r" not in said


def test_without_an_output_file_results_go_to_stdout_in_order_if_asked(batch, capsys):
    batch.rows("slow", "b")
    assert main(["batch", PLAIN, "--ordered", str(batch.input)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["SLOW", "B"]


def test_rows_carry_messages_a_context_and_a_thread(batch):
    batch.rows(
        {"input": [{"role": "user", "content": "a"}], "thread_id": "mine"},
        {"input": "context", "context": {"user": 1}},
        "context",
    )
    batch("--context", '"shared"')
    assert batch.outputs() == {0: "A", 1: "{'user': 1}", 2: "'shared'"}
    assert batch.results()[0]["thread_id"] == "mine"


def test_a_wrong_key_does_not_burn_through_the_file(batch):
    batch.rows(*["fail"] * 300)
    assert "Stopped early" in batch(code=1)
    assert len(batch.calls()) == len(batch.results()) < 50
    batch("--keep-going", code=1)
    assert len(batch.calls()) == len(batch.results()) == 300


def test_a_paused_row_is_reported_and_collected_once_answered(batch, tmp_path):
    store = tmp_path / "threads.db"
    batch.rows("pause", "a")
    said = batch("--store", store, agent=AGENT, code=3)
    paused = batch.results()[0]
    assert paused["status"] == "paused"
    assert f"row 0: thread {paused['thread_id']}" in said
    batch("--store", store, agent=AGENT, code=3)
    assert batch.results()[0] == paused

    stored = batch_agents.agent.replace(store=SQLiteStore(store))
    anyio.run(stored.resume, paused["thread_id"], {paused["interrupts"][0]["id"]: "yes"})
    batch("--store", store, agent=AGENT)
    assert batch.outputs() == {0: "YES", 1: "A"}
    assert sorted(batch.calls()) == ["a", "pause", "yes"]


def test_a_pause_that_no_store_keeps_says_so(batch):
    batch.rows("pause")
    assert "--store" in batch(agent=AGENT, code=3)


def test_a_new_output_starts_new_threads(batch, tmp_path):
    batch.rows("a")
    batch("--store", tmp_path / "threads.db")
    batch.output.unlink()
    batch("--store", tmp_path / "threads.db")
    assert batch.calls() == ["a", "a"]


def test_the_spending_cap_holds_at_any_concurrency_and_across_runs(batch):
    batch.rows(*["slow"] * 100)
    price = "--price", "62500,31250", "--concurrency", 1000  # half a dollar a row
    assert "raise --max-cost" in batch("--max-cost", 10, *price, code=3)
    assert len(batch.calls()) == 20
    assert "$10.00" in batch("--max-cost", 10, *price, code=3)
    assert len(batch.calls()) == 20
    assert "raise --token-budget" in batch("--token-budget", 305, *price, code=3)
    assert len(batch.calls()) == 31
    batch("--max-cost", 50, *price)
    assert {line["cost"] for line in batch.results().values()} == {0.5}


def test_a_model_and_a_template_with_retries_and_a_rate_limit(batch, point_at):
    batch.rows(*({"City": f"c{n}", "size": n} for n in range(20)))
    with SimulatedProvider(faults=[500], requests_per_minute=1200, burst=10) as provider:
        point_at(provider)
        batch(*MODEL, "--prompt", "{city} has {{{size}}}", "--rpm", 900, agent=None)
        stats = provider.stats()
    assert batch.outputs() == {n: f"c{n} has {{{n}}}" for n in range(20)}
    assert (stats.requests, stats.throttled) == (21, 0)
    assert all(line["cost"] > 0 for line in batch.results().values())


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_two_workers_keep_to_one_rate_limit(batch, point_at, shared):
    batch.rows(*["a"] * 100)
    with SimulatedProvider(requests_per_minute=1320) as provider, running_redis() as redis:
        point_at(provider)
        more = ("--redis", redis.url) if shared else ()
        with batch.child(*MODEL, "--rpm", 1200, "--workers", 2, *more, agent=None) as child:
            assert child.wait() == 0, child.stderr.read()
        stats = provider.stats()
    assert (stats.answered, stats.throttled) == (100, 0)


@pytest.mark.slow
def test_a_scheduler_that_is_not_there_is_one_line(batch, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    batch.rows("a")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with batch.child("--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}") as child:
            said = child.communicate()[1]
    assert child.returncode == 1
    assert "Cannot reach a Dask scheduler" in said.splitlines()[-1]


def test_a_terminal_gets_a_bar(batch):
    batch.rows(*["slow"] * 30)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    shown = b""
    with batch.child("--concurrency", 1, "--price", "1,1", stderr=theirs) as child:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at its end
            while data := terminal.read(4096):
                shown += data
        assert child.wait() == 0
    bars = [line for line in shown.decode().split("\r") if "%|" in line and "$" in line]
    assert all(words in bars[-1] for words in ("/30 rows", "/s", "left", "tokens", "0 errors"))


def test_stdin_is_read_and_resumed(batch):
    batch.input = "-"
    for _ in range(2):
        with batch.child("--format", "text", stdin=subprocess.PIPE) as child:
            child.communicate("a\n\nb\n")
            assert child.returncode == 0
    assert batch.outputs() == {0: "A", 1: "B"}
    assert len(batch.calls()) == 2


@pytest.mark.parametrize(
    ("output", "expected", "status"),
    [
        (Usage(1, 2), {"input_tokens": 1, "output_tokens": 2}, "done"),
        ("a\udc80", "a?", "done"),
        (object(), None, "failed"),
    ],
)
def test_any_output_gives_a_json_line(output, expected, status):
    line = json.loads(Result.of(BatchItem(0, "", RunResult(output)), 0).encode())
    assert (line["output"], line["status"]) == (expected, status)


@pytest.mark.parametrize(
    ("options", "agent", "words"),
    [
        ([], None, "Name an agent or a model"),
        (MODEL, PLAIN, "Name an agent or a model"),
        (["--model", "nonsense"], None, "Unknown model"),
        (["--concurrency", "0"], PLAIN, "whole number above 0"),
        (["--rpm", "nan"], PLAIN, "number above 0"),
        (["--max-cost", "5"], PLAIN, "--price"),
        (["--price", "5"], PLAIN, "0.25,2"),
        (["--redis", "redis://127.0.0.1"], PLAIN, "Give one"),
        (["--context", "{"], PLAIN, "--context"),
        (["--prompt", "no gap"], PLAIN, "names no field"),
        (["--prompt", 'as {"a": 1}: {input}'], PLAIN, "literal brace"),
        (["--prompt", "{input.__class__}"], PLAIN, "no field 'input._class_'"),
        (["--setting", "top_p"], PLAIN, "top_p=0.9"),
        (["--schema", "absent.json"], PLAIN, "Cannot read absent.json"),
        (["--prompt", "{input}", "--prompt-file", "a"], PLAIN, "not both"),
        (["--encoding", "klingon"], PLAIN, "no encoding"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(batch, options, agent, words):
    batch.rows("a")
    assert words in batch(*options, agent=agent, code=2)
    assert not batch.output.exists()
