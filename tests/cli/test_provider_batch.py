"""`enfold batch --provider-batch`, on the simulated provider."""

import signal
import sqlite3
import time
from contextlib import closing

import pytest

from enfold import Usage
from enfold.testing import SimulatedProvider
from enfold_cli import main
from enfold_middleware import cost_of
from support.batch_command import Command
from support.provider_batches import MODELS, rows

FLAG = "--provider-batch", "--poll-interval", 0.05
MODEL = "--model", "openai:gpt-4o"
APP = """
from enfold import Agent
from enfold_middleware import ModelRetry
from support.provider_batches import MODELS, draw_ticket

agent = Agent(MODELS[{api!r}]({url!r}).with_middleware(ModelRetry()), tools=[draw_ticket])
"""


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return Command(tmp_path, capsys, monkeypatch)


@pytest.fixture
def serve(monkeypatch, request):
    def serve(**options):
        provider = SimulatedProvider(**options).__enter__()
        request.addfinalizer(provider.__exit__)
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        return provider

    return serve


def record_of(batch):
    return batch.output.with_name("out.jsonl.batches")


def test_all_rows_go_in_one_batch_at_half_price(batch, serve):
    provider = serve()
    batch.rows(*rows(40))
    said = batch(*MODEL, *FLAG, agent=None)
    assert "Sent batch batch_" in said
    assert "with 40 of 40 answered" in said
    assert sorted(batch.outputs().values()) == sorted(rows(40))
    for line in batch.results().values():
        assert line["cost"] == cost_of(Usage(**line["usage"]), "openai:gpt-4o") / 2
    assert (provider.stats().batches, provider.stats().requests) == (1, 0)
    assert not [*batch.output.parent.glob("*.batches*"), *batch.output.parent.glob("*.threads*")]


def test_a_dry_run_estimates_half(batch, serve, capsys):
    provider = serve()
    batch.rows("hi")
    command = ["batch", *MODEL, str(batch.input), "--dry-run", "--price", "0,100000"]
    for flags, cost in ([], "$20.00"), (["--provider-batch"], "$10.00"):
        assert main([*command, *flags]) == 0
        assert cost in capsys.readouterr().out
    assert provider.stats().batches == 0


def test_a_failed_row_is_asked_anew(batch, serve):
    provider = serve(faults=["refusal"])
    batch.rows("a", "b")
    assert "RefusalError" in batch(*MODEL, *FLAG, agent=None, code=1)
    batch(*MODEL, *FLAG, "--retry-failed", agent=None)
    assert sorted(batch.outputs().values()) == ["a", "b"]
    assert provider.stats().batched == 3


def test_a_cap_counts_half_and_takes_few_batches(batch, serve):
    provider = serve(reply="four")
    batch.rows(*rows(300))
    # A reply of one token costs $2 at the full price.
    said = batch(*MODEL, *FLAG, "--price", "0,2000000", "--max-cost", 200, agent=None, code=3)
    assert "Stopped at the cap of $200" in said
    assert len(batch.results()) == provider.stats().batched == 200
    assert provider.stats().batches <= 5


def test_an_interrupted_job_is_cancelled_and_goes_on(batch, serve):
    provider = serve(faults=[None, "stall", "stall"])
    batch.rows("a", "b", "c")
    with batch.child(*MODEL, *FLAG, agent=None) as process:
        assert any("Sent batch" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "To stop them, add --cancel-batches" in process.stderr.read()
        assert process.wait() == 130
    assert "add --provider-batch" in batch(*MODEL, agent=None, code=2)
    assert "Cancelled 1 batch" in batch(*MODEL, *FLAG, "--cancel-batches", agent=None)
    batch(*MODEL, *FLAG, agent=None)
    assert sorted(batch.outputs().values()) == ["a", "b", "c"]
    assert (provider.stats().batched, provider.stats().requests) == (3, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model", "groq:llama"], "no batch API"),
        ([*MODEL, "--workers", 2], "Drop --workers"),
        ([*MODEL, "--no-threads"], "Drop --no-threads"),
        ([*MODEL, "-o", "-"], "-o FILE"),
    ],
)
def test_what_cannot_work_is_refused(batch, serve, options, words):
    serve()
    batch.rows("a")
    assert words in batch(*options, *FLAG, agent=None, code=2)
    assert not batch.output.exists()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("api", "size", "kills"),
    [
        ("anthropic", 20, [0, 3]),
        *(pytest.param(api, 10_000, range(5), marks=pytest.mark.slow) for api in MODELS),
    ],
)
def test_a_job_that_is_killed_pays_for_each_request_once(batch, serve, api, size, kills):
    def replies():
        with closing(sqlite3.connect(record_of(batch), timeout=60)) as db:
            return db.execute("SELECT count(reply) FROM requests").fetchone()[0]

    seconds, interval = (0.4, 0.05) if size < 100 else (20, 0.5)
    provider = serve(batch_seconds=seconds, batch_faults=["stall"])
    moments = [
        lambda: provider.stats().batches,  # The provider has a batch, and has not given its id.
        lambda: provider.stats().batched > 0.6 * size,  # The first round is running.
        lambda: replies() >= size,  # Its replies are in, and tools are running.
        lambda: provider.stats().batched > 1.2 * size,  # The second round is running.
        lambda: batch.written(),  # Results are being written.
    ]
    app = batch.input.with_name("app.py")
    app.write_text(APP.format(api=api, url=provider.url))
    batch.rows(*rows(size))
    command = "--provider-batch", "--poll-interval", interval
    for moment in kills:
        with batch.child(*command, agent=f"{app}:agent") as process:
            while not moments[moment]():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
        assert process.returncode == -signal.SIGKILL
    with batch.child(*command, agent=f"{app}:agent") as process:
        said = process.stderr.read()
        assert process.wait() == 0, said
    outputs = [text for _, text in sorted(batch.outputs().items())]
    assert [text.partition(": ticket ")[0] for text in outputs] == rows(size)
    stats = provider.stats()
    assert (stats.batched, stats.batched_again, stats.requests) == (2 * size, 0, 0)
    assert not record_of(batch).exists()
    print(f"{api}: {stats.batched} requests were paid for, in {stats.batches} batches")
