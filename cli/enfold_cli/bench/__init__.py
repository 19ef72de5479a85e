"""`enfold bench`: what each hook of an agent costs, with no model, tool or store in the way."""

from __future__ import annotations

import argparse
import platform
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import msgspec

from .._errors import CommandError, UsageError
from .._terminal import one_line
from ._baseline import caveats, read_baseline, regressions
from ._options import add_arguments, config_from
from ._protocol import Config, Crash, Samples, measure_in_subprocess
from ._report import FORMAT, Report, summed_up, table

__all__ = ["add_arguments", "main"]

# A regression must show in this many more measurements, which rules out a briefly busy machine.
CONFIRMATIONS = 2


def main(args: argparse.Namespace) -> int:
    config = config_from(args)
    notes: list[str] = []
    loops = [args.loop] if args.loop else ["asyncio", "trio"]
    if not args.loop and find_spec("trio") is None:
        loops, notes = ["asyncio"], ['For trio as well, in a checkout: pip install ".[trio]"']
    baseline = args.compare and read_baseline(args.compare, config.workload, loops)
    required = [*baseline.loops] if baseline else []
    measure = partial(_measure, config, loops, required, args.processes, notes)
    report = measure()
    if baseline:
        risen = regressions(baseline, report, args.tolerance / 100)
        for _ in range(CONFIRMATIONS):
            if risen:
                report = measure()
                again = regressions(baseline, report, args.tolerance / 100)
                risen = {name: line for name, line in again.items() if name in risen}
        report = msgspec.structs.replace(
            report, notes=report.notes + caveats(baseline, report), regressions=[*risen.values()]
        )
    return _print_report(report, args)


def _measure(
    config: Config, loops: list[str], required: list[str], processes: int, notes: list[str]
) -> Report:
    found: dict[str, list[Samples]] = {loop: [] for loop in loops}
    failures: dict[str, CommandError] = {}
    # Alternate between the loops, so that a busy period affects both alike.
    for _ in range(processes):
        for loop in [*found]:
            try:
                found[loop].append(
                    measure_in_subprocess(msgspec.structs.replace(config, loop=loop))
                )
            except CommandError as error:
                if loop in required or isinstance(error, UsageError | Crash):
                    raise
                failures[loop] = error  # the hooks may be written for the other loop
                del found[loop]
    if not found:
        raise failures[loops[0]]
    notes = [*notes, *(f"Not measured on {loop}: {error}" for loop, error in failures.items())]
    samples = [one for group in found.values() for one in group]
    calls = ", ".join(samples[0].tools) or "no tool"
    notes = [f"The model calls {calls}.", *(n for one in samples for n in one.notes), *notes]
    return Report(
        format=FORMAT,
        agent=config.target,
        enfold=version("enfold"),
        python=platform.python_version(),
        workload=config.workload,
        loops={loop: summed_up(group) for loop, group in found.items()},
        notes=[*dict.fromkeys(notes)],
    )


def _print_report(report: Report, args: argparse.Namespace) -> int:
    risen = report.regressions
    data = msgspec.json.format(msgspec.json.encode(report))
    print(data.decode() if args.json else table(report))
    if args.compare and not args.json:
        print("", *map(one_line, risen or [f"No cost has risen since {args.compare}."]), sep="\n")
    # A failed comparison must not become the baseline of the next one.
    if args.save and not (risen and args.save.resolve() == args.compare.resolve()):
        try:
            args.save.write_bytes(data + b"\n")
        except OSError as error:
            raise CommandError(f"Cannot write {args.save}: {error.strerror}.") from None
    if risen:
        raise CommandError(f"Costs have risen since {args.compare}. If that is meant, --save anew.")
    return 0
