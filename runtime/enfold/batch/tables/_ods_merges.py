"""The merged cells of an OpenDocument workbook, which calamine gives only for Excel's formats."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

Merge = tuple[int, int, int]
"""The column, first row and last row of a merged cell, from 0."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def merges_in(file: IO[bytes]) -> dict[str, list[Merge]]:
    """By the name of the sheet."""
    sheets, row = {}, 0
    found: list[Merge] = []
    with zipfile.ZipFile(file) as book, book.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            if element.tag == f"{_TABLE}table-row":
                found += _starting_in(element, row)
                row += _count(element, "rows-repeated")
                element.clear()
            elif element.tag == f"{_TABLE}table":
                sheets[element.get(f"{_TABLE}name", "")] = found
                row, found = 0, []
    return sheets


def _starting_in(cells: ElementTree.Element, row: int) -> Iterator[Merge]:
    column = 0
    for cell in cells:
        if (height := _count(cell, "rows-spanned")) > 1:
            yield column, row, row + height - 1
        column += _count(cell, "columns-repeated")


def _count(element: ElementTree.Element, what: str) -> int:
    text = element.get(f"{_TABLE}number-{what}", "1")
    try:
        return int(text)
    except ValueError:
        raise ElementTree.ParseError(f"number-{what} is {text!r}") from None
