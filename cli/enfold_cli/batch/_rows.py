"""Reading the input file into rows."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct

from .._errors import UsageError
from ._formats import BadRow, Record, csv_records, json_records, missing, read_lines, text_records
from ._template import Template

_FORMATS = {".csv": "csv", ".tsv": "csv", ".txt": "text"}  # all else is JSON Lines


class Row(Struct, array_like=True):
    id: str | int
    input: Any
    thread_id: str | None = None
    context: Any = None


class Source(Struct):
    """An input file, and how to read it."""

    path: str
    format: str | None
    encoding: str
    template: Template | None
    max_row_size: int

    @property
    def name(self) -> str:
        return "stdin" if self.path == "-" else self.path

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each row, after the number of its first line."""
        try:
            with self._open() as file:
                for position, (line, fields) in enumerate(self._records(file)):
                    yield line, self._row(position, line, fields)
        except BadRow as error:
            raise UsageError(f"{self.name}, {error}") from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.name}: {error.strerror}.") from None

    def _open(self) -> TextIO:
        stdin = self.path == "-"
        file = sys.stdin.fileno() if stdin else Path(self.path).expanduser()
        try:
            return open(file, encoding=self.encoding, errors="surrogateescape", closefd=not stdin)
        except LookupError:
            raise UsageError(
                f"There is no encoding {self.encoding!r}. Common ones are cp1252 and utf-16."
            ) from None

    @property
    def _required(self) -> list[str]:
        return self.template.fields if self.template else ["input"]

    def _records(self, file: TextIO) -> Iterator[Record]:
        lines = read_lines(file, self.max_row_size)
        wanted = [*self._required, "id"] + ([] if self.template else ["thread_id", "context"])
        match self.format or _FORMATS.get(Path(self.path).suffix.lower()):
            case "csv":
                return csv_records(lines, self._required, wanted, self.max_row_size)
            case "text":
                return text_records(lines)
            case _:
                return json_records(lines, wanted)

    def _row(self, position: int, line: int, fields: dict[str, Any]) -> Row:
        required = self._required
        if not all(name in fields for name in required):
            raise missing(line, required, [*fields])
        if all(_is_blank(fields[name]) for name in required):
            raise BadRow(line, f"{' and '.join(required)} is empty. Fill it in, or remove the row.")
        id = _name(line, fields, "id")
        id = position if id is None else id
        if self.template:  # the other fields are data, whatever they are called
            return Row(id, self.template.fill(fields))
        if not isinstance(fields["input"], str | list | dict):
            raise BadRow(line, "input is text, or a list of messages. Put quotes around it.")
        thread, context = _name(line, fields, "thread_id"), fields.get("context")
        thread = None if thread is None else str(thread)
        return Row(id, fields["input"], thread, None if context == "" else context)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _name(line: int, fields: dict[str, Any], key: str) -> str | int | None:
    value = fields.get(key)
    if value is None or value == "":
        return None
    if isinstance(value, float) and value.is_integer():  # as a data frame with gaps writes it
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadRow(line, f"{key} is text or a whole number, not {str(value)[:40]}.")
    return value
