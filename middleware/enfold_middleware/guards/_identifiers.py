"""Numbers that a state or a bank issues, each with the check that its issuer defines."""

from __future__ import annotations

import re
import unicodedata
from functools import cache

from ._patterns import PatternDetector

_GAP = r"(?:[ .\u00a0\u3000]| ?[\u2010-\u2014－-] ?)"
_NUMBER_START = r"(?<!\d)(?<!\d[.-])"
_SSN_LABEL = re.compile(r"(?:(?<![a-z])ssn|(?-i:S)sn|ss ?#|social[ _-]?security)\D{0,24}$", re.I)


@cache
def ssn() -> PatternDetector:
    pattern = rf"(?=\d){_NUMBER_START}\d{{3}}({_GAP}?)\d\d({_GAP}?)\d{{4}}(?!\d)(?![.-]\d)"
    return PatternDetector(pattern, _ssn_end, context=48, needs=r"\d")


def _ssn_end(match: re.Match[str]) -> int | None:
    """It has no check digit, so digits that lack the usual groups need a label."""
    digits, start = _compact(match[0]), match.start()
    area, group, serial = digits[:3], digits[3:5], digits[5:]
    if area in ("000", "666") or area >= "900" or group == "00" or serial == "0000":
        return None
    is_grouped = match[1] and match[1] == match[2]
    if is_grouped or _SSN_LABEL.search(match.string, max(0, start - 46), start):
        return match.end()
    return None


# The countries of the IBAN registry, by the length of their numbers.
_IBAN_COUNTRIES = {
    15: "NO", 16: "BE", 18: "DK FI FK FO NL SD", 19: "MK SI", 20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV", 22: "BG BH CR DE GB GE IE ME RS VA", 23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG", 25: "LY PT ST", 26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM", 28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA", 30: "JO KW MU YE", 31: "MT SC", 32: "LC", 33: "RU",
}  # fmt: skip
_IBAN_LENGTHS = {code: size for size, codes in _IBAN_COUNTRIES.items() for code in codes.split()}


@cache
def iban() -> PatternDetector:
    pattern = rf"[A-Za-z]{{2}} ?[0-9]{{2}}(?:{_GAP}?[A-Za-z0-9]){{11,29}}"
    return _Iban(pattern, _iban_end, needs="[0-9]")


class _Iban(PatternDetector):
    """Prose is made of the pattern's characters, so a stream waits only where one may begin."""

    _beginning = re.compile(r"[A-Za-z]{2} ?[0-9]|[A-Za-z]{1,2} ?\Z")

    def settled(self, text: str) -> int:
        begun = self._beginning.search(text, super().settled(text))
        return begun.start() if begun else len(text)


def _iban_end(match: re.Match[str]) -> int | None:
    text, size = match[0], _IBAN_LENGTHS.get(match[0][:2].upper())
    if size is None or len(number := _compact(text)[:size]) < size:
        return None
    if int("".join(str(int(one, 36)) for one in number[4:] + number[:4])) % 97 != 1:
        return None
    end = [at for at, character in enumerate(text, match.start() + 1) if character.isalnum()]
    return None if match.string[end[size - 1] : end[size - 1] + 1].isdigit() else end[size - 1]


_RESIDENT = re.compile(
    r"(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])\d{4}"  # the province and the county
    r"(?:18|19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\d{3}[\dX]"  # the date of birth
)


@cache
def cn_resident_id() -> PatternDetector:
    groups = _GAP.join([r"\d{6}", r"?\d{4}", r"?\d\d", r"?\d\d", r"?\d{3}[\dXxＸｘ]"])
    return PatternDetector(rf"(?=\d)(?<!\d)(?<!\d\.){groups}(?!\d)", _resident_end, needs=r"\d")


def _resident_end(match: re.Match[str]) -> int | None:
    """The last character is a check by ISO 7064, MOD 11-2."""
    number = _compact(match[0])
    if not _RESIDENT.fullmatch(number):
        return None
    values = (10 if one == "X" else int(one) for one in reversed(number))
    return match.end() if sum(v << n for n, v in enumerate(values)) % 11 == 1 else None


def _compact(text: str) -> str:
    """Its letters and digits, in the usual width and in upper case."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text))).upper()
