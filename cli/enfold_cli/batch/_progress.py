"""What the user sees on stderr: a bar or plain lines while the job runs, then a summary."""

from __future__ import annotations

import sys
import time

from tqdm import tqdm

from enfold.batch.jobs import Job

from .._terminal import one_line, tell

_LINE_EVERY = 10.0  # seconds, when stderr is no terminal
_WORDS = "{n}/{total} rows, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    def __init__(self, job: Job) -> None:
        total = job.totals.rows + job.remaining
        self._job, self._totals, self._total, self._before = job, job.totals, total, job.totals.rows
        self._began = self._said = time.monotonic()
        self._bar = None
        # A provider's batch shows no progress for hours, which should not fill a log.
        self._line_every = _LINE_EVERY * (60 if job.agent.model.batched else 1)
        if self._before:
            tell(f"Resuming: {self._before:,} of {job.rows.count:,} rows have a result.")
        if sys.stderr.isatty():
            self._bar = tqdm(
                total=total,
                initial=self._before,
                unit="",
                bar_format="{percentage:3.0f}%|{bar}| " + _WORDS,
                postfix=self._figures(),
                dynamic_ncols=True,
                miniters=0,
                smoothing=0,
                leave=False,
            )
        else:
            self._say_line()

    def show(self) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._bar.update(self._totals.rows - self._bar.n)
        elif time.monotonic() - self._said >= self._line_every:
            self._say_line()

    def _say_line(self) -> None:
        self._said = time.monotonic()
        tell(
            tqdm.format_meter(
                self._totals.rows,
                self._total,
                self._said - self._began,
                unit="",
                bar_format=_WORDS,
                postfix=self._figures(),
                initial=self._before,
            )
        )

    def _figures(self) -> str:
        return f"{self._spent()}, {self._totals.statuses['failed']:,} errors"

    def _spent(self) -> str:
        totals = self._totals
        cost = f", ${totals.cost:,.{4 if totals.cost < 1 else 2}f}" if totals.cost else ""
        return f"{totals.tokens:,} tokens{cost}{' or more' if cost and totals.unpriced else ''}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summarize(self) -> None:
        totals, seconds = self._totals, time.monotonic() - self._began
        counts = {status: totals.statuses[status] for status in ("done", "failed", "paused")}
        counts["not run"] = self._job.rows.count - totals.rows
        parts = [f"{n:,} {word}" for word, n in counts.items() if n or word in ("done", "failed")]
        tell(
            f"{self._job.rows.count:,} rows: {', '.join(parts)}; {self._spent()}. "
            f"Ran {totals.rows - self._before:,} in {tqdm.format_interval(seconds)}."
        )
        for kind, count in totals.errors.most_common():
            first = totals.first_errors[kind]
            problem = (first.error or "").partition(": ")[2]
            where = problem if kind == "RowError" else f"row {first.id}: {problem}"
            tell(f"  {count:,} {kind}, first at {one_line(where, 300)}")
        for pause in totals.first_pauses:
            tell("  paused at " + one_line(f"row {pause.id}: thread {pause.thread_id}", 400))
        if more := counts["paused"] - len(totals.first_pauses):
            tell(f"  and {more:,} more paused, whose threads are in the output")
        self._tell_makers()
        if totals.unused and self._job.output:
            tell(
                f"{totals.unused:,} result(s) belong to rows that have left the input or changed. "
                f"They are kept in {self._job.output.unused.name}, in case the rows come back."
            )

    def _tell_makers(self) -> None:
        makers = self._totals.makers
        if not self._job.maker.others_in(self._totals):
            return
        mixed = len(makers) > 1
        tell(
            "The output mixes models or settings:"
            if mixed
            else "The output was made with another model or other settings than this run has:"
        )
        for (model, settings), count in makers.most_common():
            made_by = f"{model or 'a model that was not recorded'} {settings.decode()}"
            tell(f"  {count:,} by {one_line(made_by.removesuffix(' {}'), 300)}")
