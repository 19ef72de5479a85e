"""The output file, which is also the record of what is done.

Beside it, `NAME.job` says which input it belongs to, and `NAME.lock` keeps a second writer out.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock
import msgspec
from msgspec import Struct

from .._errors import CommandError, UsageError
from ._results import Result, Tally, decode_result
from ._todo import Todo

_SYNC_EVERY = 1.0  # seconds


class _Job(Struct):
    """`tokens` and `cost` are those of the lines that were removed to try their rows again."""

    name: str
    fingerprint: str
    tokens: int = 0
    cost: float = 0.0
    format: int = 1


class Output:
    """Where result lines go. `job` is a name that stays the same when the job is resumed."""

    def __init__(self, file: BinaryIO, job: str, path: Path | None = None) -> None:
        self.job = job
        self.resumable = path is not None
        self._file = file
        self._path = path
        self._synced = time.monotonic()

    def write(self, lines: bytes, *, sync: bool = False) -> None:
        """Once this returns, the lines outlive the process. Syncing is for a power cut."""
        with _reported(self._path or "the output"):
            while lines:
                lines = lines[self._file.write(lines) :]
            self._file.flush()
            if self._path and (sync or time.monotonic() - self._synced > _SYNC_EVERY):
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()


@contextmanager
def open_output(
    name: str, todo: Todo, tally: Tally, again: Callable[[Result], bool]
) -> Iterator[Output]:
    """Take up where the output ends. The lines that `again` chooses are removed, to be redone."""
    if name == "-":
        yield Output(sys.stdout.buffer, _new_name())
        return
    path = Path(name).expanduser()
    with ExitStack() as stack:
        with _reported(path):
            if path.exists() and not path.is_file():  # a pipe or a device: nothing to resume
                output = Output(stack.enter_context(path.open("wb", buffering=0)), _new_name())
            else:
                path = path.resolve()
                stack.enter_context(_lock(path))
                job = _resume(path, todo, tally, again)
                output = Output(stack.enter_context(path.open("ab", buffering=0)), job.name, path)
        yield output
        output.write(b"", sync=True)


@contextmanager
def _reported(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(
            f"Cannot write {path}: {error.strerror or error}. Mend that, and run this again."
        ) from None


def _new_name() -> str:
    return os.urandom(4).hex()


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _lock(path: Path) -> AbstractContextManager[object]:
    try:
        return filelock.FileLock(_beside(path, "lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise CommandError(
            f"Another `enfold batch` is already writing to {path}. Wait for it, or choose "
            "another output."
        ) from None


def _resume(path: Path, todo: Todo, tally: Tally, again: Callable[[Result], bool]) -> _Job:
    job = _read_job(path) if path.exists() else None
    if not path.exists() or not path.stat().st_size:
        if job is None or job.fingerprint != todo.fingerprint:
            job = _Job(_new_name(), todo.fingerprint)
            _write_job(path, job)
    elif job is None:
        raise UsageError(
            f"{path} exists, and there is no {path.name}.job beside it to say which input it "
            "belongs to. Put that back, or choose another output."
        )
    elif job.fingerprint != todo.fingerprint:
        raise UsageError(
            f"The input has changed since {path} was begun, or --prompt, --system or --context "
            "has. Undo the change to resume, or choose another output."
        )
    else:
        _read_results(path, job, todo, tally, again)
    tally.tokens += job.tokens
    tally.cost += job.cost
    return job


def _read_results(
    path: Path, job: _Job, todo: Todo, tally: Tally, again: Callable[[Result], bool]
) -> None:
    """Nothing is changed until every line has been checked."""
    redone, end, unended = 0, 0, False
    with path.open("rb") as file:
        for number, line, result in _lines(file):
            if result is not None and again(result):
                redone += 1
                job.tokens += result.tokens if result.error else 0  # a pause brings its own back
                job.cost += result.cost or 0
            elif result is not None:
                if not todo.tick_off(result.id):
                    raise UsageError(
                        f"{path}, line {number}: the id {result.id!r} is on an earlier line too, "
                        "or is not in the input. Remove the line."
                    )
                tally.add(result)
            end, unended = end + len(line), not line.endswith(b"\n")
    os.truncate(path, end)  # past it, there is at most a torn line
    if unended:
        with path.open("ab") as file:
            file.write(b"\n")
    if redone:
        with _replacing(path) as new, path.open("rb") as old:
            new.writelines(line for _, line, result in _lines(old) if result and not again(result))
            shutil.copymode(path, new.name)
        _write_job(path, job)


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes, Result | None]]:
    """Each line but a torn last one, with its number and, unless it is blank, its result."""
    for number, line in enumerate(file, 1):
        try:
            text = line.removeprefix(b"\xef\xbb\xbf").strip()
            yield number, line, decode_result(text) if text else None
        except ValueError as error:
            if line.endswith(b"\n"):
                raise UsageError(
                    f"{file.name}, line {number}: this is not a result ({error}). Remove the "
                    "line, and its row will run again."
                ) from None


def _read_job(path: Path) -> _Job | None:
    try:
        job = msgspec.json.decode(_beside(path, "job").read_bytes(), type=_Job)
    except (FileNotFoundError, ValueError):
        return None
    if job.format != 1:
        raise UsageError(f"{path} was begun by a newer enfold. Upgrade to resume it.")
    return job


def _write_job(path: Path, job: _Job) -> None:
    with _replacing(_beside(path, "job")) as file:
        file.write(msgspec.json.encode(job) + b"\n")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, or not at all."""
    draft = _beside(path, "draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
