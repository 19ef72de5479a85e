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
from ._pending import PendingRows
from ._results import Result, Totals, decode_result

_SYNC_EVERY = 1.0  # seconds


class _Manifest(Struct):
    """The content of `NAME.job`.

    `tokens` and `cost` were spent on rows whose lines have been removed, to be run again.
    """

    name: str
    fingerprint: str
    tokens: int = 0
    cost: float = 0.0
    format: int = 1


class Output:
    """Where result lines go. `job_name` stays the same when the job is resumed."""

    def __init__(self, file: BinaryIO, job_name: str, path: Path | None = None) -> None:
        self.job_name = job_name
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
    name: str, pending: PendingRows, totals: Totals, again: Callable[[Result], bool]
) -> Iterator[Output]:
    """Open the output for appending. The lines that `again` chooses are removed, to be redone."""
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
                manifest = _resume(path, pending, totals, again)
                output = Output(
                    stack.enter_context(path.open("ab", buffering=0)), manifest.name, path
                )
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


def _resume(
    path: Path, pending: PendingRows, totals: Totals, again: Callable[[Result], bool]
) -> _Manifest:
    manifest = _read_manifest(path) if path.exists() else None
    if not path.exists() or not path.stat().st_size:
        if manifest is None or manifest.fingerprint != pending.fingerprint:
            manifest = _Manifest(_new_name(), pending.fingerprint)
            _write_manifest(path, manifest)
    elif manifest is None:
        raise UsageError(
            f"{path} exists, and there is no {path.name}.job beside it to say which input it "
            "belongs to. Put that back, or choose another output."
        )
    elif manifest.fingerprint != pending.fingerprint:
        raise UsageError(
            f"The input has changed since {path} was begun, or --prompt, --system or --context "
            "has. Undo the change to resume, or choose another output."
        )
    else:
        _read_results(path, manifest, pending, totals, again)
    totals.tokens += manifest.tokens
    totals.cost += manifest.cost
    return manifest


def _read_results(
    path: Path,
    manifest: _Manifest,
    pending: PendingRows,
    totals: Totals,
    again: Callable[[Result], bool],
) -> None:
    """Nothing is changed until every line has been checked."""
    redone, end, unended = 0, 0, False
    with path.open("rb") as file:
        for number, line, result in _lines(file):
            if result is not None and again(result):
                redone += 1
                # A paused row reports its tokens again when it is resumed, so only a failed one's
                # are kept.
                manifest.tokens += result.tokens if result.error else 0
                manifest.cost += result.cost or 0
            elif result is not None:
                if not pending.mark_done(result.id):
                    raise UsageError(
                        f"{path}, line {number}: the id {result.id!r} is on an earlier line too, "
                        "or is not in the input. Remove the line."
                    )
                totals.add(result)
            end, unended = end + len(line), not line.endswith(b"\n")
    os.truncate(path, end)  # past it, there is at most a torn line
    if unended:
        with path.open("ab") as file:
            file.write(b"\n")
    if redone:
        with _replacing(path) as new, path.open("rb") as old:
            new.writelines(line for _, line, result in _lines(old) if result and not again(result))
            shutil.copymode(path, new.name)
        _write_manifest(path, manifest)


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


def _read_manifest(path: Path) -> _Manifest | None:
    try:
        manifest = msgspec.json.decode(_beside(path, "job").read_bytes(), type=_Manifest)
    except (FileNotFoundError, ValueError):
        return None
    if manifest.format != 1:
        raise UsageError(f"{path} was begun by a newer enfold. Upgrade to resume it.")
    return manifest


def _write_manifest(path: Path, manifest: _Manifest) -> None:
    with _replacing(_beside(path, "job")) as file:
        file.write(msgspec.json.encode(manifest) + b"\n")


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
