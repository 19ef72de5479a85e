"""The lines of a text file, and the format in which each line is a row."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

import msgspec

from ._page import BadFile, Record

_UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of bad bytes


def read_lines(file: TextIO, limit: int) -> Iterator[str]:
    """The lines, of which none is read far past the limit."""
    for number in itertools.count(1):
        try:
            line = file.readline(limit + 2)
        except UnicodeError:
            raise not_text(number, file) from None
        if not line:
            return
        check_text(line, number, file)
        line = line.removeprefix("\ufeff")  # on any line, since files get joined
        if len(line) - line.endswith("\n") > limit:
            raise too_long(number, limit)
        yield line


def check_text(text: str, line: int, file: TextIO) -> None:
    """`text` begins on that line."""
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        raise not_text(line + text.count("\n", 0, bad.start()), file)
    if (at := text.find("\0")) >= 0:
        raise BadFile(
            line + text.count("\n", 0, at),
            "there is a NUL character. Remove it, or name the encoding, as in "
            "--encoding utf-16-le.",
        )


def not_text(line: int, file: TextIO) -> BadFile:
    return BadFile(
        line,
        f"this is not {file.encoding} text. Name the file's encoding, as in --encoding cp1252 or "
        "--encoding utf-16.",
    )


def too_long(line: int, limit: int) -> BadFile:
    return BadFile(line, f"the row has over {limit:,} characters. See --max-row-size.")


def text_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            yield number, {"input": text}, None, len(text)


def apparent_format(head: Sequence[str]) -> str | None:
    """The format that the first lines of a file plainly have, if any."""
    lines = [line for line in head if line.strip()]
    if not lines:
        return None
    if all(map(_is_object, lines)):
        return "jsonl"
    if re.match(r'\s*\[\s*\{\s*"', "".join(lines)):
        return "json"
    tabs = {line.lstrip().count("\t") for line in lines}
    return "tsv" if len(lines) > 1 and len(tabs) == 1 and tabs != {0} else None


def _is_object(line: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(line), dict)
    except (ValueError, RecursionError):
        return False
