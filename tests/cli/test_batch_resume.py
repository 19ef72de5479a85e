"""`enfold batch`, run again after it was stopped in every way."""

import json
import os
import random
import resource
import signal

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
    ("rows", "options"),
    [
        (["a", "B"], []),
        (["b", "a"], []),
        (["a", "b", "c"], []),
        (["a", "b"], ["--prompt", "Say {input}"]),
        (["a", "b"], ["--system", "Be brief."]),
    ],
)
def test_a_changed_input_is_refused(batch, rows, options):
    batch.rows("a", "b")
    batch()
    before = batch.output.read_bytes()
    batch.rows(*rows)
    assert "input has changed" in batch(*options, code=2)
    assert batch.output.read_bytes() == before


def test_the_same_rows_saved_another_way_are_no_change(batch):
    batch.rows("a", "b")
    batch()
    batch.input.write_bytes(b'\xef\xbb\xbf\r\n{"Input":"a"}\r\n\r\n"b"')
    batch()
    assert len(batch.calls()) == 2


def test_another_file_is_never_written_to(batch):
    batch.rows("a")
    batch.output = batch.input
    assert "choose another output" in batch(code=2)
    assert batch.input.read_text() == '{"input": "a"}\n'


@pytest.mark.parametrize(("damage", "words"), [(b"oops\n", "not a result"), (None, "earlier line")])
def test_a_damaged_output_is_refused_with_its_line(batch, damage, words):
    batch.rows("a", "b")
    batch()
    first, second = batch.output.read_bytes().splitlines(keepends=True)
    damaged = first + (damage or first) + second
    batch.output.write_bytes(damaged)
    said = batch(code=2)
    assert "line 2" in said
    assert words in said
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
