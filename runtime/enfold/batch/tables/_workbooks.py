"""Reading a sheet of a workbook. calamine holds the whole sheet in memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import ParseError

import python_calamine as calamine

from ._number_formats import formats_in, shown
from ._ods_merges import Merge, merges_in
from ._page import HEADER_WITHIN, BadFile, Formatted, Record, Wanted, as_text, distinct, is_empty


class _Sheet(NamedTuple):
    name: str
    cells: calamine.CalamineSheet
    merges: list[Merge]


def workbook_records(file: IO[bytes], name: str | None, wanted: Wanted) -> Iterator[Record]:
    try:
        with calamine.CalamineWorkbook.from_filelike(file) as book:
            sheet = _choose(book, file, name, wanted)
        yield from _records(_rows(sheet, formats_in(file, sheet.name)), wanted)
    except (calamine.CalamineError, ParseError) as error:
        # In an open file, calamine cannot tell a password from damage.
        raise BadFile(
            None,
            f"this is no workbook that can be read ({error}). Save it again, without a password "
            "if it has one, or see --format.",
        ) from None


def _choose(
    book: calamine.CalamineWorkbook, file: IO[bytes], name: str | None, wanted: Wanted
) -> _Sheet:
    """The sheet of that name, or else the one visible sheet that has the columns."""
    load = _loader(book, file)
    if name is not None:
        if name not in book.sheet_names:
            names = ", ".join(map(repr, book.sheet_names))
            raise BadFile(None, f"there is no sheet {name!r}. Give --sheet one of {names}.")
        return load(name)
    sheets = [
        load(one.name)
        for one in book.sheets_metadata
        if one.visible == calamine.SheetVisibleEnum.Visible
        and one.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    fitting = [one for one in sheets if _header_row(_head(_rows(one, {})), wanted) is not None]
    if len(fitting) > 1:
        names = ", ".join(repr(one.name) for one in fitting)
        raise BadFile(None, f"the sheets {names} all have the columns. Choose one with --sheet.")
    if not sheets:
        raise BadFile(None, "the workbook has no visible sheet. Name one with --sheet.")
    return fitting[0] if fitting else max(sheets, key=lambda one: one.cells.height)


def _loader(book: calamine.CalamineWorkbook, file: IO[bytes]) -> Callable[[str], _Sheet]:
    ods_merges = cache(partial(merges_in, file))  # one reading serves all sheets

    def load(name: str) -> _Sheet:
        try:
            cells = book.get_sheet_by_name(name, load_merged_cells=True)
        except calamine.MergedCellsNotSupported:
            cells = book.get_sheet_by_name(name, load_merged_cells=False)
            return _Sheet(name, cells, ods_merges().get(name, []))
        merges = [(column, top, bottom) for (top, column), (bottom, _) in cells.merged_cell_ranges]
        return _Sheet(name, cells, merges)

    return load


def _rows(sheet: _Sheet, formats: dict[tuple[int, int], str]) -> Iterator[list[Any]]:
    """Every row from the sheet's first, without the empty columns on the left."""
    if sheet.cells.start is None:
        return
    left = sheet.cells.start[1]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, top, bottom in sheet.merges:
        merged.setdefault(top, []).append((column - left, bottom))
    spanning: dict[int, tuple[Any, int]] = {}  # A merged cell is seen beside each of its rows.
    for number, cells in enumerate(sheet.cells.iter_rows()):
        row = [_value(cell, formats.get((number, n))) for n, cell in enumerate(cells, left)]
        spanning = {n: one for n, one in spanning.items() if one[1] >= number}
        spanning |= {n: (row[n], end) for n, end in merged.get(number, ()) if 0 <= n < len(row)}
        for n, (value, _) in spanning.items():
            row[n] = value
        yield row


def _value(cell: Any, format: str | None) -> Any:
    if type(cell) not in (float, int):
        return None if cell == "" else cell
    # A workbook has only floats, and shows 15 digits of them.
    number = int(cell) if cell % 1 == 0 and abs(cell) < 2**63 else float(f"{cell:.15g}")
    text = None if format is None else shown(number, format)
    return number if text is None or format is None else Formatted(text, number, format)


def _head(rows: Iterator[list[Any]]) -> list[list[str]]:
    return [[*map(as_text, row)] for row in itertools.islice(rows, HEADER_WITHIN)]


def _filled(row: Sequence[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _header_row(head: Sequence[Sequence[str]], wanted: Wanted) -> int | None:
    """A lone word above a table is its title, even if that word is a column's name."""
    found = [n for n, row in enumerate(head) if not wanted.absent_from(_filled(row))]
    return min(found, key=lambda n: len(_filled(head[n])) == 1, default=None)


def _records(rows: Iterator[list[Any]], wanted: Wanted) -> Iterator[Record]:
    first = list(itertools.islice(rows, HEADER_WITHIN))
    if not (head := _head(iter(first))):
        return
    start = _header_row(head, wanted)
    if start is None:
        start = max(range(len(head)), key=lambda n: len(_filled(head[n])))
        raise BadFile(start + 1, wanted.lacking(_filled(head[start])), "row")
    header = head[start]
    if problem := wanted.repeated_in(header):
        raise BadFile(start + 1, problem, "row")
    names = distinct(header)
    named = [bool(cell.strip()) for cell in header]
    empty: list[int] = []  # Empty rows wait here, because those at the end are no rows.
    for number, row in enumerate(itertools.chain(first[start + 1 :], rows), start + 2):
        if all(map(is_empty, row)):
            empty.append(number)
        elif sum(named) == 1 or row != first[start]:  # or else the header is here again
            blank = dict.fromkeys(itertools.compress(names, named))
            yield from ((one, blank, None, 0) for one in empty)
            empty.clear()
            cells = zip(names, row, named, strict=True)
            fields = {name: value for name, value, keep in cells if keep or value is not None}
            yield number, fields, None, sum(len(one) for one in row if isinstance(one, str))
