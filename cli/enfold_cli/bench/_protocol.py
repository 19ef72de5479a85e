"""What the command asks of a measuring process, and what it gets back."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from .._errors import CommandError, UsageError
from .._terminal import tell

EXTRA_SECONDS = 300  # seconds that a process gets on top of its measuring
MOST_DELAY = 4  # on a busy machine, measuring takes up to this many times its `seconds`


class Workload(Struct, frozen=True):
    """The scripted run. Two measurements compare only if theirs are equal."""

    prompt: str
    reply: str | None
    result: str
    tools: list[str] | None
    history: int
    stream: bool


class Config(Struct, frozen=True):
    target: str
    loop: str
    seconds: float
    workload: Workload
    context: str | None
    state: dict[str, Any] | None
    answer: Any
    without: list[str]
    allow_network: bool


class Time(NamedTuple):
    """Microseconds for which a hook held the loop: on the CPU, and blocked off it."""

    cpu: float
    blocked: float


class HookBatch(Struct):
    """Each hook's time in one run, as the mean of a few.

    `yardstick` and `bare`, the run without middleware, tell how fast the machine was meanwhile.
    """

    yardstick: float
    runs: int
    bare: float
    hooks: dict[str, Time]


class RunBatch(Struct):
    """Likewise, the CPU microseconds of a run without the middleware and with it."""

    yardstick: float
    runs: int
    bare: float
    whole: float


class Samples(Struct, tag=True):
    """`calls` has every hook, with its calls in all of the `runs` in which hooks were timed.

    `histograms` counts each hook's runs by their time, CPU and blocked together, to three digits.
    """

    hook_batches: list[HookBatch] = []
    run_batches: list[RunBatch] = []
    histograms: dict[str, dict[float, int]] = {}
    calls: dict[str, int] = {}
    runs: int = 0
    tools: list[str] = []
    called: list[str] = []
    notes: list[str] = []


class Failure(Struct, tag=True):
    message: str
    misuse: bool


class Crash(CommandError):
    """The process hung or died, as when the agent's module cannot be imported."""


def measure_in_subprocess(config: Config) -> Samples:
    """What the agent prints or logs there is shown only if the process fails."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w+b") as output:
        try:
            Path(name, "config.json").write_bytes(msgspec.json.encode(config))
            ended = subprocess.run(
                [sys.executable, "-P", "-m", f"{__package__}._worker", name],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=config.seconds * MOST_DELAY * 2 + EXTRA_SECONDS,
                check=False,
            )
            data = Path(name, "outcome.json").read_bytes()
        except UnicodeEncodeError:
            raise UsageError("An argument is not UTF-8 text.") from None
        except subprocess.TimeoutExpired:
            raise Crash(f"Measuring on {config.loop} hung for {EXTRA_SECONDS} s.") from None
        except FileNotFoundError:
            output.seek(max(0, output.tell() - 4000))
            tell(output.read().decode(errors="replace").rstrip())
            raise Crash(
                f"The measuring process ended early, with code {ended.returncode}. "
                "Its last output is above."
            ) from None
    outcome: Samples | Failure = msgspec.json.decode(data, type=Samples | Failure)
    if isinstance(outcome, Failure):
        raise (UsageError if outcome.misuse else CommandError)(outcome.message)
    return outcome
