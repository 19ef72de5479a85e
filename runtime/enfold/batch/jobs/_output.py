"""The files of a job. Beside the output `NAME`, these are:

- `NAME.results`, the results as JSON Lines, unless `NAME` is plain JSON Lines itself
- `NAME.unused`, the results of rows that have left the input
- `NAME.job`, the manifest
- `NAME.ids`, the rows' first ids, in a job that was begun in format 1
- `NAME.lock`, which keeps a second writer out
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import msgspec
from msgspec import Struct

from .._items import BatchError
from ..tables import TABLE_WRITERS, TableError

_LINES = (".jsonl", ".ndjson")
_PACKED_LINES = (".jsonl.gz", ".ndjson.gz")


class Manifest(Struct):
    """What a job asks of every row, and what it has spent on results that were redone.

    `name` is part of the rows' thread ids. `written` has digests of the output as the job wrote it,
    to tell whether someone has edited it since. Format 1 had a `fingerprint` of the whole input.
    """

    name: str
    fingerprint: str = ""
    tokens: int = 0
    cost: float = 0.0
    format: int = 1
    asked: dict[str, Any] = {}
    written: list[str] = []


def new_manifest(asked: dict[str, Any]) -> Manifest:
    return Manifest(os.urandom(4).hex(), format=2, asked=asked)


class Output:
    """An output file, whose name says its format. `suffix` is None for plain JSON Lines."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        given = Path(name).expanduser()
        self.path = given.resolve()
        ending = given.name.lower()
        self.suffix = next(filter(ending.endswith, (*TABLE_WRITERS, *_PACKED_LINES)), None)
        self.is_table = self.suffix in TABLE_WRITERS
        self.results = self.path if self.suffix is None else self.beside("results")
        self.unused, self.ids = self.beside("unused"), self.beside("ids")
        # Format 1 wrote JSON Lines under any name, and such a job goes on.
        if self.suffix is None and not ending.endswith(_LINES) and self.manifest() is None:
            raise TableError(
                f"The name {given.name!r} does not say which format to write. End it in .jsonl, "
                ".jsonl.gz, .csv, .csv.gz, .parquet or .xlsx."
            )

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def lock(self) -> AbstractContextManager[object]:
        try:
            with reported(self.path):
                lock = filelock.FileLock(self.beside("lock"), thread_local=False)
                return lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BatchError(
                f"Another batch is already writing to {self.path}. Wait for it, or choose "
                "another output."
            ) from None

    def manifest(self) -> Manifest | None:
        """None if there is no job here. Deleting a job's results starts it over."""
        if not self.path.is_file() and not self.results.is_file():
            return None
        try:
            manifest = msgspec.json.decode(self.beside("job").read_bytes(), type=Manifest)
        except (OSError, ValueError):
            return None
        if manifest.format > 2:
            raise TableError(f"{self.path} was begun by a newer enfold. Upgrade to resume it.")
        return manifest

    def save(self, manifest: Manifest) -> None:
        with replacing(self.beside("job")) as file:
            file.write(msgspec.json.encode(manifest) + b"\n")

    def check(self, manifest: Manifest | None) -> None:
        """Refuse to write over anything that could not be made again."""
        if manifest is None and (has_content(self.path) or has_content(self.results)):
            found = self.path if has_content(self.path) else self.results
            raise TableError(
                f"{found} exists, and there is no {self.path.name}.job beside it to say which "
                "job it belongs to. Put that back, or choose another output."
            )
        if (
            manifest is None
            or manifest.format == 1
            or not self.suffix
            or not has_content(self.path)
        ):
            return
        if not self.results.exists():
            raise TableError(
                f"{self.results} is missing, so every row would be paid for again. Put it back, "
                f"or to start over, delete {self.path.name}."
            )
        if digest_of(self.path) not in manifest.written:
            raise TableError(
                f"{self.path} has been edited since it was written, and would be replaced. Rename "
                f"or delete it, and run this again. Its results are safe in {self.results.name}."
            )

    @property
    def how_to_redo(self) -> str:
        files = " and ".join(dict.fromkeys([self.path.name, self.results.name]))
        return f"To redo every row, choose another output, or delete {files}."


def released_suffixes(output: Output | None) -> dict[str, str] | None:
    """A job that was begun in format 1 goes on reading these kinds of file as it did then."""
    manifest = output and output.manifest()
    if output and manifest and (manifest.format == 1 or output.ids.exists()):
        return {".tsv": "csv", ".txt": "text"}
    return None


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def reported(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, filelock.Timeout):
        raise
    except OSError as error:
        raise BatchError(
            f"Cannot write {path}: {error.strerror or error}. Mend that, and run this again."
        ) from None


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` whole, or not at all.

    It keeps the permissions of `path`, or if that is new, takes those of `like`.
    """
    draft = path.with_name(f"{path.name}.draft")
    with reported(path):
        try:
            with draft.open("wb") as file:
                if model := next((one for one in (path, like) if one and one.exists()), None):
                    shutil.copymode(model, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
