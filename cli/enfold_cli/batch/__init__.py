"""`enfold batch`: rows through an agent. Run it again, and only new rows are paid for."""

from __future__ import annotations

import argparse
from contextlib import closing

from enfold.batch import BatchStoppedError, CapReachedError
from enfold.batch.jobs import EngineOptions, Job
from enfold.batch.tables import TableError

from .._errors import UsageError
from .._loops import run_on
from .._terminal import one_line, tell
from ._agent import batch_options, build_agent
from ._dry_run import dry_run
from ._job import complete, open_job
from ._options import add_arguments
from ._progress import Progress
from ._provider_batch import cancel_batches, reporting_batches, with_provider_batch
from ._runner import Runner, imports_frozen

__all__ = ["add_arguments", "main"]

FAILED, UNFINISHED = 1, 3


def main(args: argparse.Namespace) -> int:
    complete(args)
    try:
        agent = with_provider_batch(build_agent(args), args)
        if args.cancel_batches:
            cancel_batches(agent, args)
            return 0
        options = batch_options(args, agent)
        with open_job(args, agent) as job:
            if args.dry_run:
                dry_run(job, options.get("price"), args.settings)
                return 0
            with reporting_batches(agent, args):
                return _run(args, job, options)
    except TableError as error:
        raise UsageError(str(error)) from None


def _run(args: argparse.Namespace, job: Job, options: EngineOptions) -> int:
    # A file is sorted at the end, so there no row has to wait for a slower one.
    options["ordered"] = args.ordered and job.output is None
    with closing(Progress(job)) as progress:
        runner, stopped = Runner(job, progress), None
        try:
            with runner.catching_signals(), imports_frozen():
                if job.remaining:
                    run_on(args.loop, runner.run, options)
        except CapReachedError as error:
            stopped = str(error).replace("max_cost", "--max-cost")
            stopped = stopped.replace("token_budget", "--token-budget")
        except BatchStoppedError as error:
            stopped = f"{one_line(str(error), 400)} (--keep-going runs the rest anyway)"
    progress.summarize()
    for note in filter(None, [*job.export(ordered=args.ordered), stopped]):
        tell(note)
    return _exit_code(job, runner.signal)


def _exit_code(job: Job, signal: int | None) -> int:
    """Say what to do next, and return the exit code."""
    statuses, resumable = job.totals.statuses, job.output is not None
    unfinished, bad_rows = job.remaining > 0, job.totals.errors["RowError"]
    if bad_rows and resumable:
        tell("Mend the rows with a RowError, and run this again. Only they will run.")
    if statuses["failed"] > bad_rows and resumable:
        tell("To run the failed rows again, add --retry-failed.")
    if statuses["paused"] and not job.agent.store.durable:
        tell(
            "The paused threads were in memory only. To keep them, add --store and --retry-failed."
        )
    elif statuses["paused"] and resumable:
        tell(
            "Answer the paused threads, as in `enfold chat`, then run this again for their output."
        )
    if signal and unfinished:
        tell("Interrupted. Run the same command to resume." if resumable else "Interrupted.")
        return 128 + signal
    if statuses["failed"]:
        return FAILED
    return UNFINISHED if unfinished or statuses["paused"] else 0
