"""`enfold bench`: what each hook of an agent costs, with no model, tool or store in the way."""

from __future__ import annotations

import argparse
import math
import platform
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from .._errors import CommandError, UsageError
from .._loading import TARGET_HELP
from .._terminal import one_line, safe
from ._baseline import read_baseline, regressions
from ._job import Failure, Job, Samples, Workload
from ._report import FORMAT, Report, summed_up, table

PRODUCTION = f"{__name__}._production:agent"
CONFIRMATIONS = 2  # a rise must show in this many more measurements; a slow spell passes
PATIENCE = 300  # seconds that a process gets on top of its measuring


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", nargs="?", help=f"{TARGET_HELP} (default: a production stack of built-ins)")
    add("--loop", choices=["asyncio", "trio"], help="only this event loop (default: both)")
    add("--seconds", type=float, default=3, help="of measuring, for each loop (default: 3)")
    add("--processes", type=int, default=3, metavar="N", help="that share them (default: 3)")
    repeated: dict[str, Any] = {"action": "append", "metavar": "NAME"}
    add("--without", default=[], help="leave this middleware out (repeatable)", **repeated)
    add("--allow-network", action="store_true", help="let hooks open connections")

    add = parser.add_argument_group("the report").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--save", type=Path, metavar="FILE", help="write the JSON there, as a baseline")
    add("--compare", type=Path, metavar="FILE", help="exit with 1 if a cost has risen since then")
    add(
        "--tolerance",
        type=float,
        default=25,
        metavar="PERCENT",
        help="the rise that is allowed, beyond the spread (default: 25)",
    )

    add = parser.add_argument_group("the scripted run").add_argument
    add("--prompt", default="What is the weather in Oslo today?", metavar="TEXT")
    add("--tool", help="a tool that the model calls (repeatable; default: the first)", **repeated)
    add("--no-tools", action="store_true", help="have the model answer at once")
    add("--result", default="Sunny, 18 degrees.", metavar="TEXT", help="what every tool returns")
    add("--reply", metavar="TEXT", help="the model's answer; JSON if there is an output type")
    add("--history", type=int, default=0, metavar="N", help="earlier messages (default: 0)")
    add("--stream", action="store_true", help="stream the run, word by word")
    add("--context", help="JSON, or module:name (default: made up from the context schema)")
    add("--state", metavar="JSON", help="state keys to set at the start")
    add("--answer", metavar="JSON", help="to each pause but an approval (default: made up)")


def main(args: argparse.Namespace) -> int:
    job = _job(args)
    notes: list[str] = []
    loops = [args.loop] if args.loop else ["asyncio", "trio"]
    if not args.loop and find_spec("trio") is None:
        loops, notes = ["asyncio"], ['For trio as well, in a checkout: pip install ".[trio]"']
    baseline = args.compare and read_baseline(args.compare, job.workload, loops)
    if baseline:
        notes += [f"The baseline has no {loop}." for loop in loops if loop not in baseline.loops]
        if baseline.python.split(".")[:2] != [*platform.python_version_tuple()[:2]]:
            notes.append(f"The baseline is from Python {baseline.python}, whose costs differ.")

    required = [loops[0], *(baseline.loops if baseline else ())]
    measure = partial(_measure, job, loops, required, args.processes, notes)
    report = measure()
    if baseline:
        risen = regressions(baseline, report, args.tolerance / 100)
        for _ in range(CONFIRMATIONS):
            if risen:
                report = measure()
                again = regressions(baseline, report, args.tolerance / 100)
                risen = {name: line for name, line in again.items() if name in risen}
        report = msgspec.structs.replace(report, regressions=[*risen.values()])
    return _deliver(report, args)


def _measure(
    job: Job, loops: list[str], required: list[str], processes: int, notes: list[str]
) -> Report:
    found: dict[str, list[Samples]] = {loop: [] for loop in loops}
    for _ in range(processes):  # the loops take turns, so that a slow spell falls on both
        for loop in [*found]:
            try:
                found[loop].append(_in_process(msgspec.structs.replace(job, loop=loop)))
            except CommandError as error:
                if loop in required:
                    raise
                notes = [*notes, f"Not measured on {loop}: {error}"]  # hooks may need asyncio
                del found[loop]
    samples = [one for group in found.values() for one in group]
    calls = ", ".join(samples[0].tools) or "no tool"
    notes = [f"The model calls {calls}.", *(n for one in samples for n in one.notes), *notes]
    return Report(
        format=FORMAT,
        agent=job.target,
        enfold=version("enfold"),
        python=platform.python_version(),
        workload=job.workload,
        loops={loop: summed_up(group) for loop, group in found.items()},
        notes=[*dict.fromkeys(notes)],
    )


def _deliver(report: Report, args: argparse.Namespace) -> int:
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


def _job(args: argparse.Namespace) -> Job:
    if not (0 < args.seconds <= 3600 and 1 <= args.processes <= 100):
        raise UsageError("--seconds is above 0 and up to 3600, and --processes from 1 to 100.")
    if not (0 <= args.history <= 100_000 and 0 <= args.tolerance < math.inf):
        raise UsageError("--history is from 0 to 100000, and --tolerance starts at 0.")
    if args.tool and args.no_tools:
        raise UsageError("Pass --tool or --no-tools, not both.")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise UsageError(f"--save needs a file in a folder that exists, not {args.save}.")
    tools = [] if args.no_tools else args.tool
    return Job(
        target=PRODUCTION if args.agent is None else args.agent,
        loop="",
        seconds=args.seconds / args.processes,
        workload=Workload(args.prompt, args.reply, args.result, tools, args.history, args.stream),
        context=args.context,
        state=_json("--state", args.state, dict),
        answer=_json("--answer", args.answer, Any),
        without=args.without,
        allow_network=args.allow_network,
    )


def _json(option: str, text: str | None, kind: Any) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text, type=kind)
    except ValueError as error:
        raise UsageError(f"{option} is not fitting JSON: {error}") from None


def _in_process(job: Job) -> Samples:
    """What the agent prints or logs there is shown only if the process fails."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w+b") as output:
        try:
            Path(name, "job.json").write_bytes(msgspec.json.encode(job))
            subprocess.run(
                [sys.executable, "-P", "-m", f"{__name__}._worker", name],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=job.seconds + PATIENCE,
                check=False,
            )
            data = Path(name, "outcome.json").read_bytes()
        except UnicodeEncodeError:
            raise UsageError("An argument is not UTF-8 text.") from None
        except subprocess.TimeoutExpired:
            raise CommandError(f"Measuring on {job.loop} hung for {PATIENCE} s.") from None
        except FileNotFoundError:
            output.seek(max(0, output.tell() - 4000))
            print(safe(output.read().decode(errors="replace")), end="", file=sys.stderr)
            raise CommandError("The measuring process failed. Its last output is above.") from None
    outcome: Samples | Failure = msgspec.json.decode(data, type=Samples | Failure)
    if isinstance(outcome, Failure):
        raise (UsageError if outcome.misuse else CommandError)(outcome.message)
    return outcome
