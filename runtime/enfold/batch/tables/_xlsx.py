"""Writing a workbook in which text stays text, and none of it is lost."""

from __future__ import annotations

import math
import tempfile
from datetime import date, datetime, time
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any

import xlsxwriter

from ..._values.input import encodable
from ._page import Formatted, as_text

if TYPE_CHECKING:
    from ._writers import Table

_LONG_SHEET = "Long values"
_CELL = 32_767  # A cell's limit, in which an emoji counts twice.
_PART = 16_000  # characters, so that even a part of only emoji fits
_DIGITS = 15  # Excel keeps no more of a number.
_TIMES = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss"}


def write_xlsx(file: IO[bytes], table: Table) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        try:
            with xlsxwriter.Workbook(file, options) as book:
                _Writer(book).write(table)
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


class _Writer:
    def __init__(self, book: Any) -> None:
        self._book = book
        self._sheet = book.add_worksheet("Results")
        self._long_sheet: Any = None
        self._long_rows = self._long_values = 0
        self._formats: dict[str, Any] = {}

    def write(self, table: Table) -> None:
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(table.names) - 1, 18)
        self._sheet.set_row(0, None, self._book.add_format({"bold": True}))
        for column, name in enumerate(table.names):
            self._cell(0, column, name, name)
        for row, values in enumerate(table.rows(), 1):
            for column, value in enumerate(values):
                self._cell(row, column, table.names[column], value)
        if self._long_values:
            table.notes.append(
                f"{self._long_values:,} value(s) are too long for a cell. Each is whole in the "
                f"sheet {_LONG_SHEET!r}."
            )

    def _cell(self, row: int, column: int, name: str, value: Any) -> None:
        sheet = self._sheet
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif isinstance(value, Formatted):
            sheet.write_number(row, column, value.number, self._format(value.format))
        elif _is_number(value):
            sheet.write_number(row, column, value)
        elif kind := _time_format(value):
            sheet.write_datetime(row, column, value, self._format(kind))
        elif text := encodable(as_text(value)):
            if len(text) > _PART and len(text.encode("utf-16-le")) > 2 * _CELL:
                text = self._move(row, name, text)
            _write_text(sheet, row, column, text)

    def _format(self, code: str) -> Any:
        if code not in self._formats:
            self._formats[code] = self._book.add_format({"num_format": code})
        return self._formats[code]

    def _move(self, row: int, name: str, text: str) -> str:
        """Write a long text in parts on a sheet of its own, and return what its cell shows."""
        if self._long_sheet is None:
            self._long_sheet = self._book.add_worksheet(_LONG_SHEET)
            self._long_sheet.write_row(0, 0, ["row", "column", "part", "text"])
        self._long_values += 1
        first = self._long_rows + 2
        for part, start in enumerate(range(0, len(text), _PART), 1):
            self._long_rows += 1
            self._long_sheet.write_number(self._long_rows, 0, row + 1)
            _write_text(self._long_sheet, self._long_rows, 1, name[:_PART])
            self._long_sheet.write_number(self._long_rows, 2, part)
            _write_text(self._long_sheet, self._long_rows, 3, text[start : start + _PART])
        note = f"[Too long for a cell. It is whole in the sheet {_LONG_SHEET!r}, from row {first}.]"
        return f"{note} {text[:_PART]}"


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take such a string for its own markup, and write it as XML.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)


def _is_number(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.as_tuple().digits) <= _DIGITS
    if isinstance(value, int):
        return bool(abs(value) < 10**_DIGITS)
    return isinstance(value, float) and math.isfinite(value)


def _time_format(value: Any) -> str | None:
    """Excel has no time zones, and no dates before March 1900 that it counts correctly."""
    if getattr(value, "tzinfo", None) is None and getattr(value, "year", 2000) > 1900:
        return next((code for kind, code in _TIMES.items() if isinstance(value, kind)), None)
    return None
