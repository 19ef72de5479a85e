"""The number formats of an xlsx file, which make `007` of 7 and `15%` of 0.15.

calamine applies those of dates, and tells nothing of the others.
"""

from __future__ import annotations

import posixpath
import re
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import IO
from xml.etree import ElementTree

_BUILT_IN = {
    "1": "0",
    "2": "0.00",
    "3": "#,##0",
    "4": "#,##0.00",
    "9": "0%",
    "10": "0.00%",
    "37": "#,##0 ;(#,##0)",
    "38": "#,##0 ;(#,##0)",
    "39": "#,##0.00;(#,##0.00)",
    "40": "#,##0.00;(#,##0.00)",
}
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.')
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def formats_in(file: IO[bytes], sheet: str) -> dict[tuple[int, int], str]:
    """The formats of a sheet's numbers by row and column, from 0. Other workbooks give none."""
    try:
        with zipfile.ZipFile(file) as book:
            styles = _styles(ElementTree.fromstring(book.read("xl/styles.xml")))
            if not styles:
                return {}
            with book.open(_sheet_path(book, sheet)) as cells:
                return dict(_styled_numbers(cells, styles))
    except (zipfile.BadZipFile, KeyError):
        return {}


def _styles(root: ElementTree.Element) -> dict[str, str]:
    own = root.iterfind("{*}numFmts/{*}numFmt")
    codes = _BUILT_IN | {one.get("numFmtId", ""): one.get("formatCode", "") for one in own}
    used = (codes.get(one.get("numFmtId", ""), "") for one in root.iterfind("{*}cellXfs/{*}xf"))
    return {str(n): code for n, code in enumerate(used) if shown(1, code) is not None}


def _sheet_path(book: zipfile.ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    attributes = {one.get("name"): one.attrib for one in sheets}[name]
    link = next(value for key, value in attributes.items() if key.endswith("}id"))
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = {one.get("Id"): one.get("Target", "") for one in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _styled_numbers(
    file: IO[bytes], styles: dict[str, str]
) -> Iterator[tuple[tuple[int, int], str]]:
    row = 0
    for _, element in ElementTree.iterparse(file):
        if element.tag.endswith("}row"):
            row, column = int(element.get("r", row + 1)), 0
            for cell in element:
                letters = cell.get("r", "").rstrip("0123456789")
                column = _column_number(letters) if letters else column + 1
                if cell.get("t", "n") == "n" and (code := styles.get(cell.get("s", "0"))):
                    yield (row - 1, column - 1), code
            element.clear()


def _column_number(letters: str) -> int:
    return sum((ord(one) - 64) * 26**power for power, one in enumerate(reversed(letters)))


def shown(number: float, code: str) -> str | None:
    """The text of a number, or None for a format with conditions, fractions or exponents."""
    sections = _sections(code)
    negative = number < 0 and len(sections) > 1
    tokens = sections[1 if negative else 0]
    marks = [token for token in tokens if len(token) == 1]
    if "0" not in marks or re.search(r"[A-Za-z/@]|,(?![0#?])", "".join(marks)):
        return None
    if any(re.match(r"\[[<>=]", token) for token in tokens):
        return None
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    places = sum(token in ("0", "#", "?") for token in after)
    exact = Decimal(f"{abs(number):.15g}").scaleb(2 * marks.count("%"))
    rounded = _EXACT.quantize(exact, Decimal(1).scaleb(-places))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").rjust(before.count("0"), "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    fraction = fraction.rstrip("0").ljust(after.count("0"), "0")
    text = (
        _fill(before[::-1], whole[::-1], -1)[::-1]
        + "." * bool(fraction)
        + _fill(after, fraction, 1)
    )
    return ("-" if number < 0 and not negative else "") + text.strip()


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _fill(tokens: list[str], digits: str, step: int) -> str:
    """Put a digit in each place, going away from the point. The last place takes the rest."""
    text, left = "", sum(token in ("0", "#", "?") for token in tokens)
    for token in tokens:
        if token in ("0", "#", "?"):
            left -= 1
            taken = 1 if left else len(digits)
            text, digits = text + digits[:taken], digits[taken:]
        else:
            text += _literal(token)[::step]
    return text


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*,":  # a colour, padding, or the mark for thousands
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]
