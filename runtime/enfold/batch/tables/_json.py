"""JSON Lines, and a JSON array of rows."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from ._lines import check_text, not_text, too_long
from ._page import BadFile, Record, Wanted

_CHUNK = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")
_lenient = json.JSONDecoder()  # Unlike msgspec, it reads the NaN and Infinity that Python writes.


def line_records(lines: Iterator[str]) -> Iterator[Record]:
    first = True
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if first and line.startswith("["):
            raise BadFile(
                number,
                "this is a JSON array, and JSON Lines has one object on each line. Use --format "
                "json, or for lines of text, --format text.",
            )
        try:
            yield _record(number, _decode(line), len(line))
        except (ValueError, RecursionError) as error:
            problem = f"this is not JSON ({getattr(error, 'msg', error)})."
            if first:
                raise BadFile(
                    number,
                    f"{problem} JSON Lines has one whole object on each line. For another kind "
                    "of file, use --format json, csv, tsv or text.",
                ) from None
            yield number, {}, problem, 0
        first = False


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Half of a surrogate pair, as in a text that was cut inside an emoji, becomes "?".
        mended = json.dumps(_lenient.decode(text), ensure_ascii=False).encode(errors="replace")
        return _lenient.decode(mended.decode())


def _record(line: int, value: Any, size: int) -> Record:
    if isinstance(value, dict):
        return line, value, None, size
    if isinstance(value, str) or value is None:
        return line, {"input": value} if value else {}, None, size
    return line, {}, 'a row is an object, as in {"input": "Hello"}.', 0


def document_records(file: TextIO, wanted: Wanted, limit: int) -> Iterator[Record]:
    """The rows of an array, or objects one after the other. Only one is in memory at a time."""
    scanner = _Scanner(file, limit)
    first = True
    while scanner.peek():
        if scanner.peek() == "[":
            yield from _array(scanner)
        elif first and scanner.peek() == "{":
            yield from _first_object(scanner, wanted)
        else:
            yield _record(*scanner.value())
        first = False


def _array(scanner: _Scanner) -> Iterator[Record]:
    scanner.expect("[")
    while scanner.peek() != "]":
        yield _record(*scanner.value())
        if scanner.peek() != "]":
            scanner.expect(",")
    scanner.expect("]")


def _first_object(scanner: _Scanner, wanted: Wanted) -> Iterator[Record]:
    """An object that is the whole file may hold the rows, or the columns, and not be a row."""
    line, value, size = scanner.value()
    if not scanner.peek() and value:
        lists = [one for one in value.values() if isinstance(one, list) and one]
        tables = [one for one in lists if all(isinstance(row, dict) for row in one)]
        if len(tables) == 1 and wanted.absent_from(value):
            yield from ((line, row, None, size // len(tables[0])) for row in tables[0])
            return
        if not tables and all(isinstance(one, dict | list) for one in value.values()):
            raise BadFile(
                line,
                "this object could be one row, or a table by columns. Save the table as an array "
                'of rows, as pandas does with orient="records". For one row, use --format jsonl.',
            )
    yield line, value, None, size


class _Scanner:
    def __init__(self, file: TextIO, limit: int) -> None:
        self._file, self._limit = file, limit
        self._text, self._at, self._line = "", 0, 1

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        line = self._line + rest.count("\n")
        try:
            more = self._file.read(max(_CHUNK, len(rest)))
        except UnicodeError:
            raise not_text(line, self._file) from None
        check_text(more, line, self._file)
        self._text, self._at = rest + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._bad(self._line, f"Expecting {mark!r}")
        self._at += 1

    def value(self) -> tuple[int, Any, int]:
        """The next value, after its line and before its size."""
        self.peek()
        while True:
            try:
                end = _lenient.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self._bad(self._line, "It is nested too deeply") from None
            except ValueError as error:
                line = self._line + self._text.count("\n", self._at, getattr(error, "pos", 0))
                if len(self._text) - self._at > self._limit:
                    raise BadFile(
                        self._line,
                        f"no JSON value ends within {self._limit:,} characters of here. Mend the "
                        f"JSON near line {line}, or see --max-row-size.",
                    ) from None
                if not self._read_more():
                    raise self._bad(line, getattr(error, "msg", str(error))) from None
                continue
            text = self._text[self._at : end]
            if len(text) > self._limit:
                raise too_long(self._line, self._limit)
            if end < len(self._text) or not self._read_more():  # A number may go on.
                line = self._line
                self._advance(self._at + len(text))
                return line, _decode(text), len(text)

    def _bad(self, line: int, problem: str) -> BadFile:
        return BadFile(
            line,
            f"this is not JSON ({problem}). Mend it, or for another kind of file, use --format "
            "jsonl, csv, tsv or text.",
        )
