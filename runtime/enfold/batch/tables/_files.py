"""From the paths that a user gives to pages: which files, and in which format."""

from __future__ import annotations

import glob
import gzip
import io
import itertools
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from ..._support.extras import needs_extra
from ._delimited import delimited_records
from ._json import document_records, line_records
from ._lines import apparent_format, read_lines, text_records
from ._page import HEADER_WITHIN, BadFile, Page, TableError, Wanted, paged

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet", "xlsx", "files")

_TABLES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
_TABLES |= {".parquet": "parquet", ".pq": "parquet"}
_TABLES |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "xlsx")
_DOCUMENTS = {".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".doc", ".docx", ".pptx", ".odt"}
_DOCUMENTS |= {".rtf", ".md", ".html", ".htm", ".eml"}
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xlsx",
    b"%PDF-": "files",
}


class Files:
    """Files, folders and globs. If `documents` is true, each file is a row, and else has rows.

    `suffixes` names the format for some file endings, as `format` does for all. Files whose paths
    begin with `output` belong to the job, and are left out of a folder or a glob.
    """

    def __init__(
        self,
        paths: Sequence[str],
        format: str | None = None,
        *,
        encoding: str = "utf-8",
        sheet: str | None = None,
        max_row_size: int = 1_000_000,
        suffixes: Mapping[str, str] | None = None,
        output: Path | None = None,
    ) -> None:
        self.name = _name(paths[0]) if len(paths) == 1 else "the input"
        self._format, self._suffixes = format, suffixes or {}
        self._encoding, self._sheet, self._limit = encoding, sheet, max_row_size
        self.paths = [*dict.fromkeys(one for path in paths for one in _expand(path, output))]
        listed = self.paths == [os.path.expanduser(path) for path in paths]
        self.documents = format == "files" or (format is None and self._are_documents(listed))

    def _are_documents(self, listed: bool) -> bool:
        suffixes = {_suffix(path) for path in self.paths}
        if suffixes <= _TABLES.keys():
            return False
        if listed and len(self.paths) == 1:
            return suffixes <= _DOCUMENTS and not self._suffixes
        if suffixes & _TABLES.keys() or (listed and not suffixes & _DOCUMENTS):
            kinds = ", ".join(sorted(suffix or "no ending" for suffix in suffixes))
            raise TableError(
                f"Each of these files ({kinds}) could be one row, or have rows in it. For the "
                "first, use --format files. For the second, give files of one kind, and name "
                "their --format, such as text."
            )
        return True

    def pages(self, wanted: Wanted) -> Iterator[Page]:
        if self.documents:
            records = ((n, {"file": path}, None, 0) for n, path in enumerate(self.paths, 1))
            for page in paged(records, "file"):
                page.source = self.name
                yield page
            return
        for path in self.paths:
            try:
                with _opened(path) as file:
                    for page in self._read(file, _suffix(path), wanted):
                        page.source, page.folder = _name(path), Path(path).parent
                        yield page
            except BadFile as error:
                raise TableError(f"{_name(path)}{error}") from None
            except (OSError, EOFError, zlib.error) as error:
                reason = getattr(error, "strerror", None) or error
                raise TableError(f"Cannot read {_name(path)}: {reason}.") from None

    def _read(self, file: IO[bytes], suffix: str, wanted: Wanted) -> Iterator[Page]:
        named = self._format or self._suffixes.get(suffix)
        format = named or ("text" if suffix == ".txt" else _TABLES.get(suffix, "jsonl"))
        start = file.read(8)
        file.seek(0)
        signed = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
        if signed not in (None, format):
            raise _other_format(signed, format)
        if format == "parquet":
            with needs_extra("tables"):
                from ._parquet import parquet_pages
            return parquet_pages(file)
        if format == "xlsx":
            with needs_extra("tables"):
                from ._workbooks import workbook_records
            return paged(workbook_records(file, self._sheet, wanted), "row")
        return self._read_text(file, format, named is not None, wanted)

    def _read_text(
        self, file: IO[bytes], format: str, named: bool, wanted: Wanted
    ) -> Iterator[Page]:
        with self._decoded(file) as text:

            def lines() -> Iterator[str]:
                text.seek(0)
                return read_lines(text, self._limit)

            if not named and format in ("text", "csv", "tsv"):
                seems = apparent_format([*itertools.islice(lines(), HEADER_WITHIN)])
                if seems is not None and (seems != "tsv" or format == "text"):
                    raise _other_format(seems, format)
            if format == "json":
                records = document_records(text, wanted, self._limit)
            elif format == "jsonl":
                records = line_records(lines())
            elif format == "text":
                if wanted.absent_from(["input"]):
                    raise BadFile(
                        None,
                        "a line of text has only the field {input}. For a table, use --format csv "
                        "or --format tsv.",
                    )
                records = text_records(lines())
            else:
                records = delimited_records(
                    lines, format, named=named, wanted=wanted, limit=self._limit
                )
            yield from paged(records)

    def _decoded(self, file: IO[bytes]) -> TextIO:
        try:
            return io.TextIOWrapper(file, self._encoding, "surrogateescape")
        except LookupError:
            raise TableError(
                f"There is no encoding {self._encoding!r}. Common ones are cp1252 and utf-16."
            ) from None


def _other_format(seems: str | None, format: str) -> BadFile:
    return BadFile(
        None, f"this does not look like {format}. Say what it is, as in --format {seems}."
    )


def _name(path: str) -> str:
    return "stdin" if path == "-" else path


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _expand(given: str, output: Path | None) -> list[str]:
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        pattern = os.path.join(glob.escape(path), "**")
    elif given != "-" and not os.path.exists(path) and glob.escape(path) != path:
        pattern = path
    else:
        if output is not None and Path(path).resolve() == output:
            raise TableError(f"{given} is both the input and the output. Choose another output.")
        if given != "-" and not os.path.exists(path):
            raise TableError(f"Cannot read {given}: there is no such file.")
        return [path]
    found = [one for one in sorted(glob.glob(pattern, recursive=True)) if _is_input(one, output)]
    if not found:
        raise TableError(f"There is no file in {given}.")
    return found


def _is_input(path: str, output: Path | None) -> bool:
    """A glob leaves hidden files out. These are those that Spark, Office and Windows add."""
    name = os.path.basename(path)
    if name.startswith("~$") or name in ("_SUCCESS", "Thumbs.db", "desktop.ini"):
        return False
    is_own = output is not None and f"{os.path.realpath(path)}.".startswith(f"{output}.")
    return os.path.isfile(path) and not is_own


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    """The file's bytes, which can be read again. So a pipe or a gzip file is copied first."""
    with ExitStack() as stack:

        def copied(source: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            return copy

        file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        if path == "-" or not file.seekable():
            file = copied(file)
        is_packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield copied(stack.enter_context(gzip.GzipFile(fileobj=file))) if is_packed else file
