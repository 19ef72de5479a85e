"""CSV, in which quotes enclose cells, and TSV, in which they are ordinary characters."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence

from ._page import HEADER_WITHIN, BadFile, Record, Wanted, distinct, field_name

Lines = Callable[[], Iterator[str]]
"""Reads the file from its start."""

Cells = Iterator[tuple[int, list[str]]]


def delimited_records(
    read: Lines, format: str, *, named: bool, wanted: Wanted, limit: int
) -> Iterator[Record]:
    """`named` says whether the user chose the format, or else the file's name did."""
    lines = read()
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(head).strip():
        if any(line.strip() for line in lines):
            raise BadFile(1, f"the header must be within the first {HEADER_WITHIN} lines.")
        return
    csv.field_size_limit(2**31 - 1)  # the limit on a row stands in for it
    start, delimiter = _find_header(head, wanted, "\t,;|" if format == "tsv" else ",;\t|")
    quoted = format == "csv" or delimiter != "\t"
    if not quoted and not named:
        quoted = _has_quoted_cells(itertools.islice(read(), start, None), start + 1, limit)
    lines = itertools.islice(read(), start, None)
    if quoted:
        rows = _quoted_cells(lines, start + 1, delimiter, limit)
    else:
        rows = ((n, _split(line)) for n, line in enumerate(lines, start + 1))
    yield from _records(rows, wanted, delimiter)


def _records(rows: Cells, wanted: Wanted, delimiter: str) -> Iterator[Record]:
    line, header = next(rows)
    if wanted.absent_from(header):
        raise BadFile(line, wanted.lacking(header))
    if problem := wanted.repeated_in(header):
        raise BadFile(line, problem)
    width = max(n for n, cell in enumerate(header) if cell.strip()) + 1
    names = distinct(header[:width])
    empty: list[int] = []  # Empty rows wait here, because those at the end are no rows.
    for line, cells in rows:
        text = "".join(cells)
        if not text.strip():
            # Under one column, a blank line is how Excel and Polars write an empty cell.
            if width == 1 or len(cells) > 1:
                empty.append(line)
            continue
        if width > 1 and cells == header:
            continue  # files were joined here
        yield from ((one, dict.fromkeys(names, ""), None, width) for one in empty)
        empty.clear()
        problem = None
        if len(cells) > width and "".join(cells[width:]).strip():
            problem = (
                f"the row has {len(cells)} cells and the header {width}. Put double quotes around "
                f"a cell that has a {delimiter!r}."
            )
            cells[width - 1 :] = [delimiter.join(cells[width - 1 :])]
        # Space around a value is padding, but in a text of several lines it is indentation.
        values = [cell if "\n" in cell else cell.strip() for cell in cells]
        yield line, dict(zip(names, values, strict=False)), problem, len(text)


def _find_header(head: Sequence[str], wanted: Wanted, delimiters: str) -> tuple[int, str]:
    """The first line that names the required columns, and the delimiter with which it does."""
    found, widest, line = [], list[str](), 1
    for start, delimiter in itertools.product(range(len(head)), delimiters):
        cells = next(csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True))
        names = [field_name(cell) for cell in cells if cell.strip()]
        if not wanted.absent_from(names):
            found.append((len(names) == 1, start, delimiters.index(delimiter)))
        if len(names) > len(widest) and len(widest) < 2:
            widest, line = names, start + 1
    if not found:
        raise BadFile(line, wanted.lacking(widest))
    # A lone word above a table is its title, even if that word is a column's name.
    _, start, choice = min(found)
    return start, delimiters[choice]


def _split(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _quoted_cells(lines: Iterator[str], first: int, delimiter: str, limit: int) -> Cells:
    start, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > limit + 1:
                raise _OpenQuote(
                    start,
                    f"the row has over {limit:,} characters. Close its open quote, or allow "
                    "longer rows with --max-row-size.",
                )
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = first + reader.line_num, 0
    except csv.Error as error:
        other = " If quotes are ordinary characters here, use --format tsv." * (delimiter == "\t")
        raise _OpenQuote(
            start,
            f"a quote is not closed, or has text after it ({error}). Inside a quoted cell, "
            f'write a quote as "".{other}',
        ) from None


class _OpenQuote(BadFile):
    """The rows cannot be told apart from here on."""


def _has_quoted_cells(lines: Iterator[str], first: int, limit: int) -> bool:
    """Whether a TSV file was written by CSV's rules, as Excel and pandas write it.

    It was if the header is in quotes. Otherwise every row must keep to those rules, and some must
    need them: for a tab or a line break in a cell, or for a quote that is doubled.
    """
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    width, needs_quotes, merges, doubt = 0, None, None, None
    try:
        for line, cells in _quoted_cells(noted(), first, "\t", limit):
            plain = [_split(one) for one in taken]
            has_quote = any('"' in one for one in taken)
            taken.clear()
            if not width and plain[0][0].startswith('"'):
                return True
            width = width or len(cells)
            if not has_quote:
                continue
            if len(plain) > 1 and width > 1 and all(len(row) == width for row in plain):
                merges = merges or line
            elif len(plain[0]) != len(cells) or (len(plain) > 1 and width > 1):
                needs_quotes = needs_quotes or line
            elif len(plain) > 1:
                doubt = doubt or line
            else:
                for written, cell in zip(plain[0], cells, strict=True):
                    if not written.lstrip().startswith('"'):
                        if '"' in written:
                            return False  # Those rules would have put this cell in quotes.
                    elif '"' in cell or not cell:
                        needs_quotes = needs_quotes or line
                    elif "," in cell:  # Excel puts quotes around it, but so might its author.
                        doubt = doubt or line
    except _OpenQuote:
        return False
    if unclear := (merges if needs_quotes else None if merges else doubt):
        raise BadFile(
            unclear,
            "the quotes here can be read in two ways. If they enclose cells, as Excel and pandas "
            "write them, use --format csv. If they are part of the text, use --format tsv.",
        )
    return needs_quotes is not None
