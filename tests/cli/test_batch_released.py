"""Jobs that the released version began go on. The slow tests run that version, from Git."""

import os
import signal
import subprocess
import sys

import anyio
import pytest

from enfold.stores import SQLiteStore
from support import batch_agents
from support.batch_command import AGENT, PLAIN, Command
from support.docs import RELEASE, ROOT


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    return Command(tmp_path, capsys, monkeypatch)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / name) for name in ("runtime", "middleware", "cli", "tests"))


@pytest.fixture
def begin(batch, release):
    def run(*options, agent=PLAIN, code):
        words = ["batch", agent, batch.input, "-o", batch.output, *options]
        command = [sys.executable, "-m", "enfold_cli", *map(str, words)]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": release}, capture_output=True
        )
        assert done.returncode == code, done.stderr
        assert '"format":1' in batch.output.with_name(f"{batch.output.name}.job").read_text()

    return run


def test_files_that_the_release_wrote(batch):
    batch.input = batch.input.with_name("in.csv")
    batch.input.write_text('text\na\n""\nb\nc\n')
    batch.output.write_text(
        '{"id":0,"status":"done","output":"SAY A","error":null,"usage":{"input_tokens":6,"out'
        'put_tokens":4,"cache_read_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0}}\n'
        '{"id":1,"status":"done","output":"SAY B","error":null,"usage":{"input_tokens":6,"out'
        'put_tokens":4,"cache_read_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0}}\n'
    )
    batch.output.with_name("out.jsonl.job").write_text(
        '{"name":"be63ab96","fingerprint":"2cb5130febb679a20e8c5deb26282faa92cd4eb9c736e631f7'
        '3729599219d995","tokens":0,"cost":0.0,"format":1}\n'
    )
    assert "earlier enfold" in batch("--prompt", "Tell {text}", code=2)
    batch("--prompt", "Say {text}", code=1)
    assert batch.outputs() == {0: "SAY A", 1: None, 2: "SAY B", 3: "SAY C"}
    assert batch.calls() == ["Say c"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.tsv", 'id\tinput\nx\t"a"\ny\t"b ""2"""\nz\tc\n', ["--system", "Be brief."]),
        ("in.txt", "a\t1\n\na\t1\nc\t3\n", ["--context", '{"b": 1, "a": [2]}']),
        ("in.csv", "Title\nA;B\n1; x\n2;\n3;z\n", ["--prompt", "{a} and {b}"]),
        (
            "in.json",
            '{"id":7.0,"input":"a","thread_id":5}\n"b"\n'
            '{"Input":[{"role":"user","content":"c"}],"context":{"z":1,"a":2.50}}\n',
            [],
        ),
        ("in", '{"v":[1,"é"]}\n{"v":1e21}\n{"v":{"b":true,"a":null}}\n', ["--prompt", "Say {v}"]),
    ],
)
def test_a_job_goes_on_where_the_release_stopped(batch, begin, name, content, options):
    batch.input = batch.input.with_name(name)
    batch.input.write_text(content)
    begin(*options, "--token-budget", 20, "--concurrency", 1, code=3)
    before = batch.outputs()
    for _ in range(2):
        assert "3 done, 0 failed; 30 tokens" in batch(*options)
    assert before.items() < batch.outputs().items()
    assert len(batch.calls()) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results", "out.csv"])
def test_an_output_of_any_name_goes_on_and_then_takes_new_rows(batch, begin, name):
    batch.output = batch.output.with_name(name)
    batch.rows("a", "b")
    begin(code=0)
    batch()
    batch.rows("c", "b", "a")
    batch()
    assert sorted(batch.calls()) == ["a", "b", "c"]
    if name == "results":
        assert batch.outputs() == {0: "C", 1: "B", 2: "A"}
    else:
        lines = batch.output.read_text(encoding="utf-8-sig").splitlines()
        assert [line[:8] for line in lines] == ["input,ou", "c,C,done", "b,B,done", "a,A,done"]


@pytest.mark.slow
def test_stored_rows_keep_their_threads_even_after_they_move(batch, begin, tmp_path):
    store, send = tmp_path / "threads.db", f"send {tmp_path / 'sent'}"
    batch.rows("pause", "slow", send)
    begin("--store", store, "--concurrency", 1, agent=AGENT, code=-signal.SIGKILL)
    paused = batch.results()[0]
    batch("--store", store, "--limit", 1, agent=AGENT, code=3)
    stored = batch_agents.agent.replace(store=SQLiteStore(store))
    anyio.run(stored.resume, paused["thread_id"], {paused["interrupts"][0]["id"]: "yes"})
    batch.rows(send, "new", "pause", "slow")
    batch("--store", store, agent=AGENT)
    assert batch.outputs()[2] == "YES"
    assert (tmp_path / "sent").read_text() == "sent\n"
    assert batch.calls().count("slow") == 1
