"""The kinds of personal data that `PII` knows by name.

No pattern uses `\\b`, which finds no edge between a value and the Chinese text that touches it.
Every repeat that can fail is bounded, so time is linear in the text.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from functools import cache

from ._identifiers import cn_resident_id, iban, ssn
from ._patterns import PatternDetector

# In quoted code, such as the repr of a string, a value may follow \n. JSON is read unescaped.
_AFTER_ESCAPE = r"(?<=\\[nrt])"
_OUTSIDE_ESCAPE = r"(?!(?<=\\)[nrt])"
_START = rf"(?:(?<![A-Za-z\d]){_OUTSIDE_ESCAPE}|{_AFTER_ESCAPE})"
_LETTER = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0386-\u052f"  # Latin, Greek, Cyrillic


@cache
def _email() -> PatternDetector:
    local = rf"[{_LETTER}0-9_][{_LETTER}0-9_.%+'-]{{0,63}}+"
    domain = rf"(?:[{_LETTER}0-9-]{{1,63}}+\.){{1,8}}(?:xn--[a-z0-9-]{{1,59}}|[{_LETTER}]{{2,24}})"
    path = r"(?=(?P<path>[:/][\w.~/-]{1,100}+)|)"
    # The look ahead spares a word with no % the slow repeat of a group.
    in_url = r"(?=[A-Za-z0-9_.+-]{1,64}+%)[A-Za-z0-9_](?:[A-Za-z0-9_.+-]|%2[Bb]){0,63}+%40"
    pattern = rf"{_OUTSIDE_ESCAPE}(?:{local}[@＠]|{in_url})(?P<host>{domain}){path}"
    return PatternDetector(pattern, _email_end, context=80, needs="[@＠%]")


_SSH_LOGIN = re.compile(r"ssh://[\w.-]{1,64}\Z")
_GIT_LOGIN = re.compile(r"(?<![\w.%+'-])git\Z")
_FORGES = ("github.com", "gitlab.com", "bitbucket.org")


def _email_end(match: re.Match[str]) -> int | None:
    """A Git remote, such as git@example.com:team/repo.git, has the form of an address."""
    text, at, path = match.string, match.start("host") - 1, match["path"] or ""
    if path or match["host"] in _FORGES:
        before = text[max(0, at - 72) : at]
        is_repository = path.startswith(":") and path.rstrip("./").endswith(".git")
        if is_repository or _GIT_LOGIN.search(before) or _SSH_LOGIN.search(before):
            return None
    return match.end()


_ISSUED = re.compile(
    r"""4(\d{12}|\d{15}|\d{18})                                   # Visa
    | (5[1-5]|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d*(?<=^\d{16})  # Mastercard
    | 3[47]\d{13}                                                 # American Express
    | 3[0689]\d{12,17}                                            # Diners Club
    | (35\d\d|220[0-4]|8[12]\d\d)\d{12,15}                        # JCB, Mir, UnionPay, RuPay
    | (5[06-8]|6\d)\d{10,17}                                      # Maestro, Discover, UnionPay
    """,
    re.VERBOSE,
)
_DIGITS = re.compile(r"\d+")


@cache
def _credit_card() -> PatternDetector:
    gap = r"[ .\u00a0\u3000\u2010-\u2014－-]"
    grouped = rf"\d{{4,8}}+(?:{gap}{{1,3}}\d{{3,13}}+){{1,4}}(?:{gap}{{1,3}}\d{{1,2}}+)?"
    start = rf"(?=\d)(?:(?<!\d)(?<!\d\.){_OUTSIDE_ESCAPE}|{_AFTER_ESCAPE})"
    return PatternDetector(rf"{start}(?:\d{{12,19}}+|{grouped})(?!\d)", _card_end, needs=r"\d")


def _card_end(match: re.Match[str]) -> int | None:
    """Of the groups that follow each other, the last may be an expiry date or a code."""
    digits, ends = "", {}
    for group in _DIGITS.finditer(match.string, *match.span()):
        digits += group[0] if group[0].isascii() else "".join(str(int(d)) for d in group[0])
        if 12 <= len(digits) <= 19:
            ends[digits] = group.end()
    for number in reversed(ends):
        if _ISSUED.fullmatch(number) and _passes_luhn(number):
            return ends[number]
    return None


_DOUBLED = str.maketrans("0123456789", "0246813579")


def _passes_luhn(number: str) -> bool:
    return sum(map(int, number[-1::-2] + number[-2::-2].translate(_DOUBLED))) % 10 == 0


@cache
def _ip() -> PatternDetector:
    byte = r"(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]?[0-9])"
    v4 = rf"(?<![0-9]\.)(?:{byte}\.){{3}}{byte}(?![0-9])(?!\.[0-9])"
    v6 = rf"(?P<v6>(?:[0-9A-Fa-f]{{0,4}}+:){{2,8}}(?:{v4}|[0-9A-Fa-f]{{0,4}}+))(?![A-Za-z0-9])"
    return PatternDetector(rf"(?=[0-9A-Fa-f:]){_START}(?:{v6}|{v4})", _ip_end, needs="[0-9]")


def _ip_end(match: re.Match[str]) -> int | None:
    if (text := match["v6"]) is None:
        return match.end()
    if not text.endswith("::"):
        text = text.removesuffix(":")
    # `items[1::2]` and `Face::add` are well-formed addresses too.
    if not (re.search("[0-9A-Fa-f]{4}", text) and re.search("[0-9]", text)):
        return None
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return None
    return match.start() + len(text)


@cache
def _mac_address() -> PatternDetector:
    pair = "[0-9A-Fa-f]{2}"
    forms = rf"(?:{pair}:){{5}}{pair}|(?:{pair}-){{5}}{pair}|(?:{pair}{pair}\.){{2}}{pair}{pair}"
    return PatternDetector(rf"(?=[0-9A-Fa-f]){_START}(?:{forms})(?![A-Za-z0-9])", needs="[:.-]")


@cache
def _url() -> PatternDetector:
    rest = rf"[{_LETTER}0-9._~:/?#\[\]@!$&'()*+,;=%|-]*+"
    marked = r"(?:(?:https?|ftps?|wss?)://[\w\[]|www\.[a-z0-9])"
    bare = r"(?<![@./-])(?:[a-z0-9-]{1,63}+\.){1,4}(?:com|org|net|edu|gov|io|dev|cn|uk|de|jp)/"
    pattern = re.compile(rf"(?:{marked}|{_START}{bare}){rest}", re.IGNORECASE | re.ASCII)
    return PatternDetector(pattern, _url_end, needs="[./]", head=300)


def _url_end(match: re.Match[str]) -> int:
    """Punctuation at the end is the sentence's, and so is a bracket that the URL did not open."""
    url = match[0]
    spare = {right: url.count(right) - url.count(left) for left, right in ("()", "[]")}
    end = len(url)
    while end > len(url) - 64 and ((last := url[end - 1]) in ".,;:!?'*" or spare.get(last, 0) > 0):
        spare[last] = spare.get(last, 0) - 1
        end -= 1
    return match.start() + end


_KEYS = (
    r"sk-[\w-]{20,}",  # OpenAI, Anthropic, DeepSeek and others
    r"[sr]k_(?:live|test)_\w{16,}",  # Stripe
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"AIza[\w-]{35,}",  # Google
    r"gh[pousr]_\w{30,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
    r"xox[abeprs]-[\w-]{10,}",  # Slack
    r"(?:hf|gsk|npm)_[A-Za-z0-9]{30,}|xai-[A-Za-z0-9]{30,}|pypi-AgE[\w-]{30,}",
    r"eyJ[\w-]{8,512}+\.eyJ[\w-]{8,}+(?:\.[\w-]*)?",  # a JSON Web Token
)


@cache
def _api_key() -> PatternDetector:
    pattern = re.compile(rf"(?=[Aeghnprsx]){_START}(?:{'|'.join(_KEYS)})", re.ASCII)
    return PatternDetector(pattern, head=600)


KINDS: dict[str, Callable[[], PatternDetector]] = {
    "email": _email,
    "credit_card": _credit_card,
    "ip": _ip,
    "mac_address": _mac_address,
    "url": _url,
    "api_key": _api_key,
    "ssn": ssn,
    "iban": iban,
    "cn_resident_id": cn_resident_id,
}
