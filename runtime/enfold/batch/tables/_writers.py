"""Writing a table as CSV, Parquet or xlsx."""

from __future__ import annotations

import csv
import gzip
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from msgspec import Struct

from ..._support.extras import needs_extra
from ._page import TableError, as_text

_XLSX_ROWS, _XLSX_COLUMNS = 1_048_575, 16_384
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?%?", re.ASCII | re.IGNORECASE)


class Table(Struct):
    """A table to write. `pages(names)` reads those columns from the start, a page at a time.

    `types` has the columns whose type is known beforehand. A writer adds to `notes` what the
    user should be told.
    """

    names: list[str]
    types: Mapping[str, type]
    pages: Callable[[Sequence[str]], Iterator[Mapping[str, Sequence[Any]]]]
    notes: list[str] = []

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for columns in self.pages(self.names):
            yield from zip(*(columns[name] for name in self.names), strict=True)


def _write_csv(file: IO[bytes], table: Table) -> None:
    # Without the BOM, Excel reads UTF-8 as the machine's legacy encoding.
    text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, table.names))
    writer.writerows(map(_csv_cell, row) for row in table.rows())
    text.detach()


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula. After a ' it does not."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_gzipped_csv(file: IO[bytes], table: Table) -> None:
    with gzip.GzipFile("", "wb", 6, file) as packed:
        _write_csv(packed, table)  # type: ignore[arg-type]


TABLE_WRITERS = (".csv", ".csv.gz", ".parquet", ".xlsx")


def _writer(suffix: str) -> Callable[[IO[bytes], Table], None]:
    with needs_extra("tables"):
        if suffix == ".parquet":
            from ._parquet import write_parquet

            return write_parquet
        if suffix == ".xlsx":
            from ._xlsx import write_xlsx

            return write_xlsx
    return _write_csv if suffix == ".csv" else _write_gzipped_csv


def check_writable(suffix: str, rows: int, columns: int) -> None:
    """Refuse now what would otherwise fail once the rows have been paid for."""
    _writer(suffix)
    if suffix == ".xlsx" and (rows > _XLSX_ROWS or columns > _XLSX_COLUMNS):
        raise TableError(
            f"A sheet holds at most {_XLSX_ROWS:,} rows and {_XLSX_COLUMNS:,} columns, and this "
            f"table has {rows:,} and {columns:,}. Write .parquet or .csv."
        )


def write_table(file: IO[bytes], suffix: str, table: Table) -> None:
    _writer(suffix)(file, table)
