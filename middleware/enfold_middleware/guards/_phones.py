"""Phone numbers: a pattern finds candidates, and the phonenumbers library judges them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import phonenumbers

from ._kinds import START
from ._patterns import PatternDetector

_GAPS = r" .\u00a0\u2010-\u2013－\-"
_GROUP = r"(?:\d{1,15}+|[(（]\+?\d{1,5}+[)）])"
_CANDIDATE = (
    rf"(?=[+＋(（\d])(?:(?=[+＋(（])|{START}(?<!\d[.-])(?!\d[{_GAPS}]\d[{_GAPS}]))"
    rf"(?=(?:[+＋()（）{_GAPS}]{{0,3}}+\d){{7}})"  # at least seven digits lie ahead
    rf"[+＋]?{_GROUP}(?:[{_GAPS}]?{_GROUP}){{0,6}}(?<=\d)(?![\dA-Za-wyz])(?![.-]\d)"
)
_DIGITS = re.compile(r"\d+")
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}")
_DATED = re.compile(r"20[0-3]\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_LABELLED = re.compile(
    r"(?:(?<![a-z])(?:order|ord|invoice|inv|tracking|ticket|ref|reference|sku)"
    r"(?:[ _]?(?:id|no|number))?(?: is)?|订单|单号|编号)[ .:：#\"'=是为-]{0,4}$",
    re.IGNORECASE,
)
_LABEL_WIDTH = 28
_KINDS = ("fixed_line", "mobile", "toll_free", "shared_cost", "personal_number", "voip", "uan")


def phone_detector(regions: Sequence[str]) -> PatternDetector:
    return PatternDetector(_CANDIDATE, _Judge(regions), context=_LABEL_WIDTH + 1)


class _Judge:
    def __init__(self, regions: Sequence[str]) -> None:
        self._national: dict[str, re.Pattern[str]] = {}  # a quick test, ahead of the slow one
        for region in map(str.upper, regions):
            plan = phonenumbers.PhoneMetadata.metadata_for_region(region)
            if plan is None:
                raise ValueError(f'{region!r} is not a region. Use codes such as "US" or "GB".')
            kinds = [one for name in _KINDS if (one := getattr(plan, name)) is not None]
            numbers = "|".join(filter(None, (one.national_number_pattern for one in kinds)))
            self._national[region] = re.compile(
                rf"(?:{plan.international_prefix})\d{{8,}}"
                rf"|(?:{plan.country_code})?(?:{plan.national_prefix or ''})?(?:{numbers})"
            )

    def __call__(self, match: re.Match[str]) -> int | None:
        """Where the longest number ends. What follows a space may be another number."""
        text, start = match[0], match.start()
        while text:
            is_found = text[-1].isdigit() and self._is_number(text)
            if is_found and not _is_order_number(text, match):
                return start + len(text)
            text = text.rpartition(" ")[0]
        return None

    def _is_number(self, text: str) -> bool:
        digits = "".join(_DIGITS.findall(text))
        if not 7 <= len(digits) <= 17:
            return False
        if "+" in text or "＋" in text:
            try:
                reason = phonenumbers.is_possible_number_with_reason(phonenumbers.parse(text))
            except phonenumbers.NumberParseException:
                return False
            return reason == phonenumbers.ValidationResult.IS_POSSIBLE
        if "US" in self._national and _NORTH_AMERICAN.fullmatch(text):
            return True  # the form is unmistakable, whether or not the number is in service
        if not digits.isascii():
            digits = phonenumbers.normalize_digits_only(digits)
        return any(
            quick.fullmatch(digits) and _is_national(text, region)
            for region, quick in self._national.items()
        )


def _is_national(text: str, region: str) -> bool:
    """Valid there and grouped as is usual there, which dates and lists of figures are not."""
    matches = phonenumbers.PhoneNumberMatcher(
        text, region, phonenumbers.Leniency.STRICT_GROUPING, max_tries=1
    )
    return any(match.raw_string == text for match in matches)


def _is_order_number(text: str, match: re.Match[str]) -> bool:
    """Bare digits that start with a date, or that the words before them call something else."""
    before = max(0, match.start() - _LABEL_WIDTH), match.start()
    return text.isdigit() and bool(_DATED.match(text) or _LABELLED.search(match.string, *before))
