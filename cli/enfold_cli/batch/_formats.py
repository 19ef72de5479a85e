"""From the lines of a file to records: each a line number and its fields by name."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import msgspec

from ._template import field_name

Record = tuple[int, dict[str, Any]]

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines
_UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of bad bytes


class BadRow(Exception):
    """What is wrong with the input, and on which line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_lines(file: TextIO, limit: int) -> Iterator[str]:
    """The lines, of which none is read far past the limit."""
    for number in itertools.count(1):
        try:
            line = file.readline(limit + 2)
        except UnicodeError:
            raise _not_text(number, file) from None
        if not line:
            return
        if _UNDECODED.search(line):
            raise _not_text(number, file)
        if "\0" in line:
            raise BadRow(
                number,
                "there is a NUL character. Remove it, or name the encoding, as in "
                "--encoding utf-16-le. Save a workbook as CSV first.",
            )
        line = line.removeprefix("\ufeff")  # on any line, since files get joined
        if len(line) - line.endswith("\n") > limit:
            raise BadRow(number, f"the row has over {limit:,} characters. See --max-row-size.")
        yield line


def _not_text(line: int, file: TextIO) -> BadRow:
    return BadRow(
        line,
        f"this is not {file.encoding} text. Name the file's encoding, as in --encoding cp1252 or "
        "--encoding utf-16. Save a workbook as CSV first.",
    )


def text_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, {"input": line.strip()}


def json_records(lines: Iterator[str], wanted: Sequence[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if line.startswith("["):
            raise BadRow(
                number,
                "this is a JSON array, and JSON Lines has one object on each line. To convert "
                "the file, use jq -c '.[]'. For lines of text, use --format text.",
            )
        try:
            value = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRow(
                number,
                f"{error}. JSON Lines has one whole object on each line. For another kind of "
                "file, use --format csv or --format text.",
            ) from None
        if isinstance(value, str):
            value = {"input": value}
        if not isinstance(value, dict):
            raise BadRow(number, 'a row is an object, as in {"input": "Hello"}.')
        names = [field_name(name) for name in value]
        _check_distinct(number, names, wanted)
        yield number, dict(zip(names, value.values(), strict=True))


def csv_records(
    lines: Iterator[str], required: Sequence[str], wanted: Sequence[str], limit: int
) -> Iterator[Record]:
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(head).strip():
        if any(line.strip() for line in lines):
            raise BadRow(1, f"the header must be within the first {_HEADER_WITHIN} lines.")
        return
    csv.field_size_limit(2**31 - 1)  # the limit on a row stands in for it
    start, delimiter = _find_header(head, required)
    rows = _cells(itertools.chain(head[start:], lines), start + 1, delimiter, limit)
    _, header = next(rows)
    names = [field_name(cell) for cell in header]
    _check_distinct(start + 1, names, wanted)
    width = max(n for n, name in enumerate(names) if name) + 1
    needed = max(n for n, name in enumerate(names) if name in wanted) + 1
    for number, cells in rows:
        if not "".join(cells).strip() or (width > 1 and cells == header):
            continue  # an empty row, or the header again where files were joined
        if "".join(cells[width:]).strip() or len(cells) < needed:
            raise BadRow(
                number,
                f"the row has {len(cells)} cell(s) and the header {width}. Put double quotes "
                f"around a cell that has a {delimiter!r} or a line break, and remove any note "
                "below the table.",
            )
        # Space around a value is padding, but in a text of several lines it is indentation.
        values = (cell if "\n" in cell else cell.strip() for cell in cells)
        yield number, dict(zip(names, values, strict=False))


def _find_header(head: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    """The first line that names the required columns, and the delimiter with which it does."""
    found, widest = [], list[str]()
    for start, delimiter in itertools.product(range(len(head)), _DELIMITERS):
        cells = next(csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True))
        names = [field_name(cell) for cell in cells if cell.strip()]
        if set(required) <= set(names):
            found.append((len(names) == 1, start, _DELIMITERS.index(delimiter)))
        if len(names) > len(widest) and len(widest) < 2:
            widest, line = names, start + 1
    if not found:
        raise missing(line if widest else 1, required, widest)
    # A lone word above a table is its title, even if that word is a column's name.
    _, start, choice = min(found)
    return start, _DELIMITERS[choice]


def _cells(
    lines: Iterator[str], first: int, delimiter: str, limit: int
) -> Iterator[tuple[int, list[str]]]:
    start, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > limit + 1:
                raise BadRow(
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
        raise BadRow(
            start,
            f"a quote is not closed, or has text after it ({error}). Inside a quoted cell, "
            'write a quote as "".',
        ) from None


def missing(line: int, required: Sequence[str], found: Sequence[str]) -> BadRow:
    absent = ", ".join(repr(name) for name in required if name not in found)
    names = ", ".join(repr(name[:40]) for name in found[:12]) or "none"
    return BadRow(
        line,
        f"there is no field {absent}. The fields are {names}. Name one `input`, or use those "
        'that there are in a template, as in --prompt "Summarize: {title}".',
    )


def _check_distinct(line: int, names: Sequence[str], wanted: Sequence[str]) -> None:
    for name in wanted:
        if names.count(name) > 1:
            raise BadRow(line, f"two fields are named {name!r}. Rename one.")
