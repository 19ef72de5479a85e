"""A page of rows, which every reader gives and every writer takes, and the values in it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from uuid import UUID

import msgspec
from msgspec import Struct

from .._items import BatchError

PAGE_ROWS, PAGE_SIZE = 1024, 2**20  # A page ends at this many rows, or this many characters.
HEADER_WITHIN = 20  # lines
MISSING: Any = ...
"""Stands for a field that a row does not have. A field that it has, and is null, is None."""


class TableError(BatchError):
    """The input, the prompt or the output was refused. No result has changed."""


class BadFile(Exception):
    """Why a whole file cannot be read. The caller adds its name."""

    def __init__(self, line: int | None, problem: str, unit: str = "line") -> None:
        super().__init__(f": {problem}" if line is None else f", {unit} {line}: {problem}")


class Page(Struct):
    """Some rows of one source, by column.

    `places` are the rows' line numbers, or whatever `unit` says. `problems` says, by index in the
    page, why a row cannot be read. Paths in the cells are relative to `folder`.
    """

    places: Sequence[int]
    columns: Mapping[str, Sequence[Any]]
    problems: dict[int, str] = {}
    unit: str = "line"
    source: str = "the input"
    folder: Path | None = None

    def __len__(self) -> int:
        return len(self.places)

    def where(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.places[index]}"


class Formatted(Struct, frozen=True):
    """A number in a workbook, with its number format and the text which that makes of it."""

    text: str
    number: float
    format: str


class Wanted(Struct, frozen=True):
    """The fields that will be used, by which a reader knows the header. See `field_name`."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    def absent_from(self, header: Iterable[str]) -> list[str]:
        """A field such as `user.name` may be a column, or be inside the column `user`."""
        names = {field_name(cell) for cell in header}
        return [one for one in self.required if not {one, path_of(one)[0]} & names]

    def lacking(self, header: Sequence[str]) -> str:
        absent = ", ".join(map(repr, self.absent_from(header)))
        names = ", ".join(repr(name[:40]) for name in header[:12]) or "none"
        return (
            f"there is no field {absent}. The fields are {names}. Name one `input`, or use those "
            'that there are in a prompt such as "Summarize: {title}".'
        )

    def repeated_in(self, header: Sequence[str]) -> str | None:
        names = [field_name(cell) for cell in header]
        for name in (*self.required, *self.optional):
            if names.count(name) > 1:
                return f"two fields are named {name!r}. Rename one."
        return None


class Source(Protocol):
    @property
    def name(self) -> str: ...
    def pages(self, wanted: Wanted) -> Iterator[Page]: ...


@lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    """One spelling for "Thread ID", " thread-id " and "thread_id"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def path_of(field: str) -> list[str]:
    """The steps to a nested field, as in `user.name` or `tags[0]`."""
    return re.sub(r"\[([^\]]*)\]", r".\1", field).split(".")


def distinct(header: Sequence[str]) -> list[str]:
    """A name for each column. One that is blank or taken gets the column's number."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column_{number}"
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return [*names]


Record = tuple[int, Mapping[str, Any], str | None, int]
"""A row's place, its fields, why it cannot be read, and about how many characters it has."""


def paged(records: Iterable[Record], unit: str = "line") -> Iterator[Page]:
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += record[3]
        if len(held) == PAGE_ROWS or size > PAGE_SIZE:
            yield _page(held, unit)
            held, size = [], 0
    if held:
        yield _page(held, unit)


def _page(records: Sequence[Record], unit: str) -> Page:
    places, rows, problems, _ = zip(*records, strict=True)
    names = {name: None for row in rows for name in row}
    columns = {name: [row.get(name, MISSING) for row in rows] for name in names}
    return Page(places, columns, {n: one for n, one in enumerate(problems) if one}, unit)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | dict | bytes):
        return not value
    return value is None or value is MISSING or (isinstance(value, float) and value != value)


def as_text(value: Any) -> str:
    """A value as a person would see it in a cell. A list or an object is JSON."""
    if isinstance(value, str):
        return value
    if value is None or value is MISSING or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, Formatted):
        return value.text
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    data = msgspec.json.encode(value, enc_hook=_plain)
    if isinstance(value, bytes) or data.startswith(b'"'):
        return str(msgspec.json.decode(data))
    return msgspec.json.format(data, indent=0).decode()


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)
