"""`enfold batch`: a file of rows through an agent. Run it again, and it resumes."""

from __future__ import annotations

import argparse
from contextlib import closing

from enfold.batch import BatchStoppedError

from .._loops import run_on
from .._terminal import one_line, tell
from ._agent import batch_options, build_agent
from ._cap import SpendingCap
from ._options import add_arguments
from ._output import open_output
from ._pending import PendingRows
from ._progress import Progress
from ._results import Result, Totals
from ._rows import Source
from ._runner import RowRunner
from ._template import Template

__all__ = ["add_arguments", "main"]

FAILED, UNFINISHED = 1, 3


def main(args: argparse.Namespace) -> int:
    if args.input is None:
        args.agent, args.input = None, args.agent
    template = None if args.prompt is None else Template(args.prompt)
    agent = build_agent(args)
    options = batch_options(args, agent)
    durable = agent.store.durable
    may_pause = args.agent is not None and bool(agent.tools or agent.middleware)
    threads = (durable or may_pause) and not args.no_threads

    def again(result: Result) -> bool:
        """Whether to run a row again. A paused thread may have been answered since the last run."""
        if result.status == "paused" and durable:
            return True
        return result.status != "done" and bool(args.retry_failed)

    totals = Totals()
    with closing(PendingRows()) as pending:
        source = Source(args.input, args.format, args.encoding, template, args.max_row_size)
        pending.fill(source, settings=[args.system, args.context])
        with (
            open_output(args.output, pending, totals, again) as output,
            closing(Progress(totals, pending.count)) as progress,
        ):
            capped = args.max_cost or args.token_budget
            cap = SpendingCap(totals, args.max_cost, args.token_budget) if capped else None
            runner = RowRunner(pending, output, totals, progress, cap, args.context, threads)
            try:
                with runner.catching_signals():
                    if totals.rows < pending.count:
                        run_on(args.loop, runner.run, agent, options)
            except BatchStoppedError as error:
                runner.stopped = f"{one_line(str(error), 400)} (--keep-going runs the rest anyway)"
    progress.summarize()
    return _exit_code(runner, durable)


def _exit_code(runner: RowRunner, durable: bool) -> int:
    """Say what to do next, and return the exit code."""
    statuses, resumable = runner.totals.statuses, runner.output.resumable
    unfinished = runner.totals.rows < runner.pending.count
    if runner.stopped:
        tell(runner.stopped)
    if statuses["failed"] and resumable:
        tell("To run the failed rows again, add --retry-failed.")
    if statuses["paused"] and not durable:
        tell(
            "The paused threads were in memory only. To keep them, add --store and --retry-failed."
        )
    elif statuses["paused"] and resumable:
        tell(
            "Answer the paused threads, as in `enfold chat`, then run this again for their output."
        )
    if runner.signal and unfinished:
        tell("Interrupted. Run the same command to resume." if resumable else "Interrupted.")
        return 128 + runner.signal
    if statuses["failed"]:
        return FAILED
    return UNFINISHED if unfinished or statuses["paused"] else 0
