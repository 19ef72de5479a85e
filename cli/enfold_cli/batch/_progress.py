"""What the user sees on stderr: a bar or plain lines while the job runs, then a summary."""

from __future__ import annotations

import sys
import time

from tqdm import tqdm

from .._terminal import tell
from ._results import Totals

_LINE_EVERY = 10.0  # seconds, when stderr is no terminal
_WORDS = "{n}/{total} rows, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    def __init__(self, totals: Totals, total: int) -> None:
        self._totals, self._total, self._before = totals, total, totals.rows
        self._began = self._said = time.monotonic()
        self._bar = None
        if self._before:
            tell(f"Resuming: {self._before:,} of {total:,} rows have a result.")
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
        elif time.monotonic() - self._said >= _LINE_EVERY:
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
        counts["not run"] = self._total - totals.rows
        parts = [f"{n:,} {word}" for word, n in counts.items() if n or word in ("done", "failed")]
        tell(
            f"{self._total:,} rows: {', '.join(parts)}; {self._spent()}. "
            f"Ran {totals.rows - self._before:,} in {tqdm.format_interval(seconds)}."
        )
        for kind, count in totals.errors.most_common():
            tell(f"  {count:,} {kind}, first at {totals.first_errors[kind]}")
        for pause in totals.first_pauses:
            tell(f"  paused at {pause}")
        if more := counts["paused"] - len(totals.first_pauses):
            tell(f"  and {more:,} more paused, whose threads are in the output")
