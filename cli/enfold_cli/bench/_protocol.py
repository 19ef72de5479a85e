"""What the command asks of a measuring process, and what it gets back."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from .._errors import CommandError, UsageError
from .._terminal import tell

EXTRA_SECONDS = 300  # seconds that a process gets on top of its measuring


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


class Batch(Struct):
    """Microseconds for one run, as the mean of a few. `yardstick` is the machine's speed."""

    yardstick: float
    bare: float
    whole: float
    hooks: dict[str, float]


class Samples(Struct, tag=True):
    """`calls` has every hook, with its calls in all of the `runs` in which hooks were timed."""

    batches: list[Batch] = []
    calls: dict[str, int] = {}
    runs: int = 0
    tools: list[str] = []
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
                timeout=config.seconds + EXTRA_SECONDS,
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
