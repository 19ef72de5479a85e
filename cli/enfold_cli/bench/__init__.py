"""`enfold bench`: what each hook of an agent costs, with no model, tool or store in the way."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .._errors import CommandError, UsageError
from .._terminal import one_line
from ._baseline import caveats, read_baseline, regressions
from ._options import TOLERANCE, add_arguments, configs_from
from ._protocol import Config, Crash, Samples, measure_in_subprocess
from ._report import FORMAT, Report, summed_up
from ._tables import as_text

__all__ = ["add_arguments", "main"]

# A regression must show in this many more measurements, which rules out a briefly busy machine.
CONFIRMATIONS = 2


def main(args: argparse.Namespace) -> int:
    configs = configs_from(args)
    if args.chart:
        from ._chart import draw  # A missing extra is reported before the measuring.
    notes: list[str] = []
    loops = [args.loop] if args.loop else ["asyncio", "trio"]
    if not args.loop and find_spec("trio") is None:
        loops, notes = ["asyncio"], ['For trio as well, in a checkout: pip install ".[trio]"']
    baseline = args.compare and read_baseline(args.compare, configs[0].workload, loops)
    required = [*baseline.loops] if baseline else []
    measure = partial(_measure, configs, loops, required, args.processes, notes)
    if baseline or (args.against and args.tolerance is not None):
        tolerance = TOLERANCE if args.tolerance is None else args.tolerance
        reports = _compared(measure, baseline, tolerance / 100)
    else:
        reports = measure()
    _print(reports, args)
    risen = reports[-1].regressions
    # A failed comparison must not become the baseline of the next one.
    if args.save and not (risen and args.save.resolve() == args.compare.resolve()):
        with _writing(args.save):
            args.save.write_text(_json(reports) + "\n", "utf-8")
    if args.chart:
        with _writing(args.chart):
            draw(reports, args.chart)
    if risen and baseline:
        raise CommandError(f"Costs have risen since {args.compare}. If that is meant, --save anew.")
    if risen:
        raise CommandError(f"Costs have risen since {args.against}.")
    return 0


def _compared(
    measure: Callable[[], list[Report]], baseline: Report | None, tolerance: float
) -> list[Report]:
    """Measure, and give the last report its rises over `baseline`, or else over the first."""
    reports = measure()
    risen = regressions(baseline or reports[0], reports[-1], tolerance)
    for _ in range(CONFIRMATIONS):
        if risen:
            reports = measure()
            again = regressions(baseline or reports[0], reports[-1], tolerance)
            risen = {name: line for name, line in again.items() if name in risen}
    *others, last = reports
    notes = last.notes + (caveats(baseline, last) if baseline else [])
    return [*others, replace(last, notes=notes, regressions=[*risen.values()])]


def _measure(
    configs: list[Config], loops: list[str], required: list[str], processes: int, notes: list[str]
) -> list[Report]:
    found: dict[str, list[list[Samples]]] = {loop: [[] for _ in configs] for loop in loops}
    failures: dict[str, CommandError] = {}
    # The loops and the configs take turns, so that a busy period affects all alike.
    for _ in range(processes):
        for loop in [*found]:
            try:
                for config, group in zip(configs, found[loop], strict=True):
                    group.append(measure_in_subprocess(replace(config, loop=loop)))
            except CommandError as error:
                if loop in required or isinstance(error, UsageError | Crash):
                    raise
                failures[loop] = error  # the hooks may be written for the other loop
                del found[loop]
    if not found:
        raise failures[loops[0]]
    notes = [*notes, *(f"Not measured on {loop}: {error}" for loop, error in failures.items())]
    return [
        _report(config, {loop: groups[n] for loop, groups in found.items()}, notes)
        for n, config in enumerate(configs)
    ]


def _report(config: Config, found: dict[str, list[Samples]], notes: list[str]) -> Report:
    samples = [one for group in found.values() for one in group]
    calls = ", ".join(samples[0].called) or "no tool"
    notes = [f"The model calls {calls}.", *(n for one in samples for n in one.notes), *notes]
    return Report(
        format=FORMAT,
        agent=config.target,
        enfold=version("enfold"),
        python=platform.python_version(),
        workload=config.workload,
        loops={loop: summed_up(group) for loop, group in found.items()},
        notes=[*dict.fromkeys(notes)],
        tools=samples[0].tools,
    )


def _print(reports: list[Report], args: argparse.Namespace) -> None:
    print(_json(reports) if args.json else as_text(reports))
    if not args.json and (risen := reports[-1].regressions) is not None:
        lines = risen or [f"No cost has risen since {args.compare or args.against}."]
        print("", *map(one_line, lines), sep="\n")


def _json(reports: list[Report]) -> str:
    data = msgspec.json.encode(reports if len(reports) > 1 else reports[0])
    return msgspec.json.format(data).decode()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
