"""The file that results are appended to, as they finish."""

from __future__ import annotations

import os
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..tables import TableError
from ._output import reported
from ._results import Result, decode_result

NO_RESULT = -1
BOM = b"\xef\xbb\xbf"
_SYNC_EVERY = 1.0  # seconds


def no_offsets(rows: int) -> array[int]:
    """For each row, where its line begins. These 8 bytes are all that a row takes in memory."""
    return array("q", [NO_RESULT]) * rows


class Log:
    """Lines are added on the event loop, and written from a thread.

    With no `path`, the file is a stream or a temporary one, and is never synced.
    """

    def __init__(self, file: IO[bytes], offsets: array[int], path: Path | None = None) -> None:
        self.file, self.offsets = file, offsets
        self.unwritten: list[bytes] = []
        self._path = path
        self._end = path.stat().st_size if path else 0
        self._synced = time.monotonic()

    def add(self, position: int, line: bytes) -> None:
        self.offsets[position] = self._end
        self._end += len(line)
        self.unwritten.append(line)

    def take(self) -> bytes:
        lines, self.unwritten = self.unwritten, []
        return b"".join(lines)

    def write(self, lines: bytes, sync: bool = False) -> None:
        """Once this returns, the lines outlive the process. Syncing is for a power cut."""
        with reported(self._path or "the output"):
            while lines:
                lines = lines[self.file.write(lines) :]
            self.file.flush()
            if self._path and (sync or time.monotonic() - self._synced > _SYNC_EVERY):
                os.fsync(self.file.fileno())
                self._synced = time.monotonic()


def line_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


def scan(file: IO[bytes]) -> Iterator[tuple[int, int, Result | None]]:
    """Each line's number, offset and result. A blank line or a torn last one has no result."""
    offset = len(BOM) if file.read(len(BOM)) == BOM else 0
    file.seek(offset)
    for number, line in enumerate(file, 1):
        result = None
        try:
            result = decode_result(line)
        except ValueError as error:
            if line.endswith(b"\n") and line.strip():
                raise TableError(
                    f"{file.name}, line {number}: this is not a result ({error}). Remove the "
                    "line, and its row will run again."
                ) from None
        yield number, offset, result
        offset += len(line)
