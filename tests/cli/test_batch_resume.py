"""`enfold batch`, run again after it was stopped in every way."""

import itertools
import json
import os
import random
import re
import resource
import signal
from collections import Counter
from pathlib import Path

import pytest

from support.batch_command import AGENT, Command


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    return Command(tmp_path, capsys, monkeypatch)


def test_a_file_cut_at_any_byte_is_repaired_and_only_the_rest_is_paid_for(batch):
    batch.rows("a", "é", "c")
    batch("--ordered")
    whole = batch.output.read_bytes()
    first = whole.index(b"\n")
    for size in (0, 1, first - 1, first, first + 1, whole.index("É".encode()) + 1, len(whole)):
        batch.output.write_bytes(whole[:size])
        before = len(batch.calls())
        batch("--ordered")
        assert batch.output.read_bytes() == whole
        assert len(batch.calls()) - before == 3 - whole[: size + 1].count(b"\n")


def test_killed_at_random_moments_each_row_ends_with_one_line(batch):
    batch.rows(*(f"slow {n}" for n in range(600)))
    chance = random.Random(7)
    for _ in range(3):
        with batch.child("--concurrency", 8) as child:
            batch.wait_for(batch.written() + chance.randrange(1, 60), child)
    whole_lines = batch.output.read_bytes().split(b"\n")[:-1]
    finished = {json.loads(line)["output"].lower() for line in whole_lines}
    paid = len(batch.calls())
    assert "Resuming" in batch("--concurrency", 100)
    assert batch.outputs() == {n: f"SLOW {n}" for n in range(600)}
    assert finished.isdisjoint(batch.calls()[paid:])


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, ["--ordered"]),
        (signal.SIGTERM, ["--loop", "trio"]),
        pytest.param(signal.SIGINT, ["--workers", 2], marks=pytest.mark.slow),
    ],
)
def test_a_signal_keeps_every_finished_row(batch, monkeypatch, number, options):
    batch.rows("a", "hang", "c", "slow")
    with batch.child(*options, start_new_session=True) as child:
        batch.wait_for(1 if "--ordered" in options else 3, child)
        assert "already writing" in batch(code=1)
        os.killpg(child.pid, number)  # as a terminal does
        said = child.communicate()[1]
    assert child.returncode == 128 + number
    assert "same command to resume" in said
    assert "Traceback" not in said
    monkeypatch.setenv("BATCH_MENDED", "1")
    batch()
    assert batch.outputs() == {0: "A", 1: "HANG", 2: "C", 3: "SLOW"}
    assert batch.calls().count("c") == 1


@pytest.mark.parametrize("workers", [[], pytest.param(["--workers", 1], marks=pytest.mark.slow)])
def test_with_a_store_a_killed_row_repeats_no_side_effect(batch, tmp_path, workers):
    batch.rows(f"send {tmp_path / 'sent'}")
    options = "--store", tmp_path / "threads.db", *workers
    with batch.child(*options, agent=AGENT) as child:
        assert child.wait() == (0 if workers else -signal.SIGKILL), child.stderr.read()
    batch(*options, agent=AGENT)
    assert batch.results()[0]["status"] == "done"
    assert (tmp_path / "sent").read_text() == "sent\n"


def test_failed_rows_run_again_only_when_asked(batch, monkeypatch):
    batch.rows("fail", "b")
    batch(code=1)
    monkeypatch.setenv("BATCH_MENDED", "1")
    batch(code=1)
    batch.output.chmod(0o600)
    batch("--retry-failed")
    assert batch.outputs() == {0: "FAIL", 1: "B"}
    assert sorted(batch.calls()) == ["b", "fail", "fail"]
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_a_retry_leaves_the_results_past_the_limit(batch, monkeypatch):
    batch.rows("cut length", "cut limit")
    batch(code=1)
    monkeypatch.setenv("BATCH_MENDED", "1")
    batch("--retry-failed", "--limit", 1, code=1)
    assert batch.outputs() == {0: "CUT LENGTH", 1: "CU"}


def test_a_full_disk_is_reported_and_resumed_from(batch):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    batch.rows(*["a"] * 50)
    with batch.child(preexec_fn=limit_files) as child:
        said = child.communicate()[1]
    assert child.returncode == 1
    assert "Cannot write" in said
    assert "Traceback" not in said
    batch()
    assert len(batch.results()) == 50


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (
            ["--prompt", "Tell {input}"],
            "the prompt was 'Say {input}', and now it is 'Tell {input}'",
        ),
        (["--system", "Be brief."], "the system prompt was not given, and now it is 'Be brief.'"),
        (["--context", '"secret"'], "the digest of the context was"),
    ],
)
def test_a_changed_prompt_is_refused_with_the_change_and_the_remedy(batch, option, words):
    batch.rows("a", "b")
    batch("--prompt", "Say {input}")
    before = batch.output.read_bytes()
    said = batch("--prompt", "Say {input}", *option, code=2)
    assert words in said
    assert "delete out.jsonl" in said
    assert batch.output.read_bytes() == before
    batch.output.unlink()
    batch("--prompt", "Say {input}", *option)
    assert len(batch.calls()) == 4
    assert b"secret" not in batch.output.with_name("out.jsonl.job").read_bytes()


def test_whatever_happens_to_the_rows_each_is_paid_for_once(batch):
    chance, paid = random.Random(3), Counter()
    for _ in range(12):
        rows = chance.choices("abcdef", k=chance.randrange(1, 9))
        batch.rows(*rows)
        said = batch("--ordered")
        paid |= Counter(rows)
        assert Counter(batch.calls()) == paid
        assert [*batch.outputs().items()] == [(n, row.upper()) for n, row in enumerate(rows)]
        assert f"; {10 * paid.total()} tokens" in said


def test_equal_rows_keep_their_own_results_when_they_move(batch):
    rows = [{"id": id, "input": "a"} for id in "xyz"]
    batch.rows(*rows)
    batch("--temperature", 1, "--limit", 1)
    batch("--temperature", 0)
    batch.rows(*rows[::-1])
    batch()
    found = {id: (line["row"], line["settings"]) for id, line in batch.results().items()}
    assert found["x"] == (2, {"temperature": 1})
    assert found["z"] == (0, {"temperature": 0})


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_while_results_are_set_aside_loses_none(batch, monkeypatch, writes):
    def replace(draft, path):
        if next(count) == writes:
            raise KeyboardInterrupt
        os.replace(draft, path)

    for rows in ("ab", "bc"):
        batch.rows(*rows)
        batch()
    batch.rows(*"ac")
    count = itertools.count()
    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", replace)
        batch(code=130)
    batch.rows(*"cba")
    batch()
    assert batch.outputs() == {0: "C", 1: "B", 2: "A"}
    assert len(batch.calls()) == 3


def test_a_mended_row_runs_alone_and_on_a_new_thread(batch, tmp_path):
    store = "--store", tmp_path / "threads.db"
    batch.rows({"id": "x", "input": "a"}, {"id": "y", "input": ""}, {"id": "z", "input": "c"})
    assert "line 2: input is empty" in batch(*store, code=1)
    batch.rows({"id": "x", "input": "a"}, {"id": "y", "input": "b"}, {"id": "z", "input": "d"})
    assert "out.jsonl.unused" in batch(*store)
    assert batch.outputs() == {"x": "A", "y": "B", "z": "D"}
    assert sorted(batch.calls()) == ["a", "b", "c", "d"]


def test_a_deleted_line_runs_again_and_a_deleted_output_starts_over(batch):
    batch.rows("a", "b", "c")
    batch("--ordered")
    batch.rows("a", "b")
    batch.output.write_bytes(batch.output.read_bytes().split(b"\n", 1)[1])
    batch()
    assert batch.calls()[3:] == ["a"]
    batch.output.unlink()
    batch.rows("a", "b", "c")
    batch()
    assert sorted(batch.calls()[4:]) == ["a", "b", "c"]


def test_the_summary_says_when_settings_are_mixed(batch):
    batch.rows("a", "b", "c")
    assert "mixes" not in batch("--limit", 1, "--temperature", 0)
    assert " by " not in batch("--limit", 1, "--setting", "temperature=0")
    said = batch("--setting", "top_p=0.5", "--setting", f"extra={'secret' * 20}")
    assert "mixes models or settings" in said
    assert re.search(r'1 by \S+ {"temperature":0', said)
    assert re.search(r'2 by \S+ {"extra":"sha256:\w+","top_p":0.5}', said)


def test_the_same_rows_saved_another_way_are_no_change(batch):
    batch.rows("a", "b")
    batch()
    batch.input.write_bytes(b'\xef\xbb\xbf\r\n{"Input":"a"}\r\n\r\n"b"')
    batch()
    assert len(batch.calls()) == 2


def test_another_file_is_never_written_to(batch):
    batch.rows("a")
    batch.output = batch.input
    assert "both the input and the output" in batch(code=2)
    batch.input = batch.input.with_name("other.jsonl")
    batch.rows("a")
    assert "choose another output" in batch(code=2)
    assert batch.output.read_text() == '{"input": "a"}\n'


def test_a_damaged_output_is_refused_with_its_line(batch):
    batch.rows("a", "b")
    batch()
    first, second = batch.output.read_bytes().splitlines(keepends=True)
    damaged = first + b"oops\n" + second
    batch.output.write_bytes(damaged)
    said = batch(code=2)
    assert "line 2: this is not a result" in said
    assert batch.output.read_bytes() == damaged


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("options", [[], ["--loop", "trio"], ["--workers", 1]])
def test_an_incomplete_row_fails_and_can_be_retried(batch, tmp_path, monkeypatch, stored, options):
    options = [*options, "--store", tmp_path / "threads.db"] if stored else options
    reasons = ["length", "limit", "moderation"]
    batch.rows(*(f"cut {reason}" for reason in reasons), "whole")
    said = batch(*options, code=1)
    assert "1 done, 3 failed" in said
    assert "3 IncompleteError" in said
    lines = [batch.results()[n] for n in range(3)]
    assert [line["stop_reason"] for line in lines] == reasons
    assert {(line["status"], line["output"]) for line in lines} == {("failed", "CU")}
    monkeypatch.setenv("BATCH_MENDED", "1")
    assert "4 done, 0 failed; 61 tokens" in batch(*options, "--retry-failed")
    assert batch.outputs() == {0: "CUT LENGTH", 1: "CUT LIMIT", 2: "CUT MODERATION", 3: "WHOLE"}


def test_a_row_can_be_resumed_without_the_commands_rate_limit(batch, tmp_path, monkeypatch):
    batch.rows("fail")
    store = ["--store", tmp_path / "threads.db"]
    batch(*store, "--requests-per-minute", 6000, code=1)
    monkeypatch.setenv("BATCH_MENDED", "1")
    batch(*store, "--retry-failed")
    assert batch.outputs() == {0: "FAIL"}
