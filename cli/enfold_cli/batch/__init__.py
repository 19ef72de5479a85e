"""`enfold batch`: a file of rows through an agent. Run it again, and it resumes."""

from __future__ import annotations

import argparse
from contextlib import closing

from enfold.batch import BatchStoppedError

from .._loops import run_on
from .._terminal import one_line, tell
from ._agent import batch_options, build_agent
from ._cap import Cap
from ._job import Job
from ._options import add_arguments
from ._output import open_output
from ._progress import Progress
from ._results import Result, Tally
from ._rows import Source
from ._template import Template
from ._todo import Todo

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
        """Asking a stored thread costs nothing, and it may have been answered meanwhile."""
        if result.status == "paused" and durable:
            return True
        return result.status != "done" and bool(args.retry_failed)

    tally = Tally()
    with closing(Todo()) as todo:
        source = Source(args.input, args.format, args.encoding, template, args.max_row_size)
        todo.fill(source, settings=[args.system, args.context])
        with (
            open_output(args.output, todo, tally, again) as output,
            closing(Progress(tally, todo.count)) as progress,
        ):
            capped = args.max_cost or args.token_budget
            cap = Cap(tally, args.max_cost, args.token_budget) if capped else None
            job = Job(todo, output, tally, progress, cap, args.context, threads)
            try:
                with job.catching_signals():
                    if tally.rows < todo.count:
                        run_on(args.loop, job.run, agent, options)
            except BatchStoppedError as error:
                job.stopped = f"{one_line(str(error), 400)} (--keep-going runs the rest anyway)"
    progress.summarize()
    return _conclude(job, durable)


def _conclude(job: Job, durable: bool) -> int:
    """Say what to do next, and return the exit code."""
    statuses, resumable = job.tally.statuses, job.output.resumable
    unfinished = job.tally.rows < job.todo.count
    if job.stopped:
        tell(job.stopped)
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
    if job.signal and unfinished:
        tell("Interrupted. Run the same command to resume." if resumable else "Interrupted.")
        return 128 + job.signal
    if statuses["failed"]:
        return FAILED
    return UNFINISHED if unfinished or statuses["paused"] else 0
