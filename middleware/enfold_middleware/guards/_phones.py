"""Phone numbers: a pattern finds candidates, and the phonenumbers library judges them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import phonenumbers

from ._patterns import PatternDetector

_GAPS = r" .\u00a0\u2010-\u2013－\-"
_GROUP = r"(?:\d{1,15}+|[(（]\+?\d{1,5}+[)）])"
_DASH = r" [\u2010-\u2013-] "
_CANDIDATE = (
    rf"(?=[+＋(（\d])(?:(?=[+＋(（])|(?<!\d)(?<!\d[.-])(?!\d[{_GAPS}]\d[{_GAPS}]))"
    rf"(?=(?:[+＋()（）{_GAPS}]{{0,4}}+\d){{7}})"  # at least seven digits lie ahead
    rf"[+＋]?{_GROUP}(?:(?:{_DASH}|[{_GAPS}])?{_GROUP}){{0,6}}(?<=\d)(?!\d)(?![.-]\d)"
)
_SPACED_DASH = re.compile(_DASH)
_DIGITS = re.compile(r"\d+")
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}")
_DATED = re.compile(r"20[0-3]\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_LABELLED = re.compile(
    r"(?:(?<![a-z])(?:order|ord|invoice|inv|tracking|ticket|ref|reference|sku|serial|product|item)"
    r"(?:[ _]?(?:id|no|number))?(?: is)?|订单|单号|编号"
    r"|(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"  # the last word of a key, as in productId
    r"(?:ids?|timestamp|amount|price|total|count|size|bytes))"
    r"[ .:：#\"'=是为-]{0,4}$",
    re.IGNORECASE,
)
_PHONE_WORD = re.compile(
    r"(?<![a-z])(?:tel|cell|mob|call|fax|sms|wa(?![a-z])|whatsapp)|phone|msisdn", re.IGNORECASE
)
_LIST = re.compile(r"\[[\d\s,\"']*\Z")
_LIST_WIDTH = 256
_LABEL_WIDTH = 28
_WORD_WIDTH = 24
_TOUCHING = re.compile(r"[A-Za-z\d]*")
_WORD = re.compile(r"(?![a-f]+\Z)(?:[A-Z][a-z]++|[a-z]{2,}+)++|(?i:x|ext)\d*")
_UNFINISHED_WORD = re.compile(rf"(?<=\d)[A-Za-z][A-Za-z\d]{{0,{_WORD_WIDTH}}}\Z")
_KINDS = ("fixed_line", "mobile", "toll_free", "shared_cost", "personal_number", "voip", "uan")


def phone_detector(regions: Sequence[str]) -> PatternDetector:
    return _Phones(_CANDIDATE, _Judge(regions), context=_LIST_WIDTH + _LABEL_WIDTH + 1, needs=r"\d")


class _Phones(PatternDetector):
    def settled(self, text: str) -> int:
        """A number that runs into a word is judged by that word, so it waits for its end."""
        word = _UNFINISHED_WORD.search(text, max(0, len(text) - _WORD_WIDTH - 1))
        return super().settled(text[: word.start()] if word else text)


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
            is_found = text[-1].isdigit() and self._is_number(_SPACED_DASH.sub("-", text))
            if is_found and not _is_order_number(text, match) and not _is_in_code(text, match):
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
    if not text.isdigit():
        return False
    whole, end = match.string, match.start()
    if listed := _LIST.search(whole, max(0, end - _LIST_WIDTH), end):
        end = listed.start()
    label = _LABELLED.search(whole, max(0, end - _LABEL_WIDTH), end)
    if label and _PHONE_WORD.search(whole, max(0, label.start() - 9, end - _LABEL_WIDTH), end):
        return False  # as in caller_id
    return bool(label or _DATED.match(text))


def _is_in_code(text: str, match: re.Match[str]) -> bool:
    """Digits that touch letters which make no word, as in a hash or a part number."""
    if not text[0].isdigit() or _NORTH_AMERICAN.fullmatch(text):
        return False
    whole, start = match.string, match.start()
    before = whole[max(0, start - _WORD_WIDTH) : start]
    before = _touching(re.sub(r"\\[nrt]", " ", before)[::-1])[::-1]
    after = _touching(whole[start + len(text) : start + len(text) + _WORD_WIDTH])
    return any(
        word and not _WORD.fullmatch(word) and not (word.isalpha() and _PHONE_WORD.search(word))
        for word in (before, after)
    )


def _touching(text: str) -> str:
    match = _TOUCHING.match(text)
    assert match is not None
    return match[0]
