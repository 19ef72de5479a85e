"""Sorting the providers' error bodies into the `ModelError` family."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from ...errors import (
    AuthError,
    BadReplyError,
    BadRequestError,
    ContextOverflowError,
    ModelError,
    QuotaError,
    RateLimitError,
    RefusalError,
    ServerError,
)
from .._profiles import Traits, wordings

MAX_DETAIL = 2000

_MESSAGE_FIELDS = ("message", "Message", "detail", "msg", "error_msg", "status_msg")
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def error_from_body(
    body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelError:
    """The error that a body, raw or parsed, stands for. Its text ends with the provider's codes."""
    error = _error_object(body)
    metadata = _mapping(error.get("metadata"))
    nested = {k.lower(): str(v) for k, v in _mapping(metadata.get("headers")).items()}
    headers = nested | {k.lower(): v for k, v in (headers or {}).items()}
    detail = next(filter(None, map(error.get, _MESSAGE_FIELDS)), error or "")
    message = f"{detail} {metadata.get('raw') or ''}".strip() or "The provider gave no reason."
    codes = [
        str(code).lower()
        for code in (
            error.get("code"),
            error.get("type"),
            error.get("error_code"),
            _mapping(error.get("details")).get("error_code"),
            headers.get("x-amzn-errortype", "").partition(":")[0],
        )
        if code
    ]
    implied = status or _implied_status(error, codes)
    about = f"{message[:MAX_DETAIL]} {str(error.get('details') or '')[:MAX_DETAIL]}"
    kind = _kind(implied, " ".join(codes), about.lower())
    delay = _advised_delay(headers, error, message, implied)
    if named := [code for code in dict.fromkeys(codes) if code not in (str(status), "error")]:
        message = f"{message} ({', '.join(named)})"
    return kind(
        f"HTTP {status}: {message}" if status else message,
        status=implied,
        retry_after=None if delay is None else max(delay, 0.0),
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    )


def as_profile_says(error: ModelError, traits: Traits) -> ModelError:
    """The error, or one of the class that the model's profile gives to its wording."""
    for wording, kind in traits.errors.items():
        if re.search(wording, str(error), re.IGNORECASE):
            if type(error) is not kind:
                error = kind(str(error), status=error.status, retry_after=error.retry_after)
            break
    return error


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _error_object(body: Any) -> dict[str, Any]:
    if isinstance(body, bytes):
        try:
            body = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            body = " ".join(body.decode(errors="replace").split())
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    while isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    if isinstance(body, dict) and _mapping(body.get("base_resp")).get("status_code"):  # MiniMax
        return {"code": body["base_resp"]["status_code"], **body["base_resp"]}
    if not isinstance(body, dict):
        return {"message": body} if body else {}
    return {"message": body["error"], **body} if body.get("error") else body


def _implied_status(error: dict[str, Any], codes: list[str]) -> int | None:
    for code in (str(error.get("status_code")), *codes):
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
        if code in wordings.STATUSES:
            return wordings.STATUSES[code]
        if wordings.BAD_REQUEST_CODE.search(code):
            return 400
    return None


def is_too_large(text: str) -> bool:
    """Whether an error's text refuses a request for its sheer size."""
    text = text[:MAX_DETAIL].lower()
    return bool(wordings.TOO_LARGE.search(text)) and not wordings.NOT_CONTENT.search(text)


def _kind(status: int | None, codes: str, message: str) -> type[ModelError]:
    text = f"{codes} {message}"
    if status == 402 or wordings.QUOTA.search(text):
        return QuotaError
    if "insufficient_quota" in codes and not wordings.QUOTA_MEANS_RATE.search(message):
        return QuotaError
    # This request alone is over the limit for a minute, so waiting would not help.
    if status == 429 and "request too large" in message:
        return ContextOverflowError
    # Test this before the overflow, because throttling can also speak of too many tokens.
    if status == 429 or (status is None and wordings.THROTTLED.search(text)):
        return RateLimitError
    if status == 413 or wordings.OVERFLOW.search(text) or is_too_large(text):
        return ContextOverflowError
    if wordings.REFUSAL_CODE.search(codes) or wordings.REFUSAL.search(message):
        return RefusalError
    if status in (401, 403) or wordings.BAD_KEY.search(message):
        return AuthError
    if wordings.BAD_GENERATION_CODE.search(codes):
        return BadReplyError
    if wordings.HOPELESS.search(message):
        return BadRequestError
    if status is None or status >= 500 or status in (408, 409, 424):
        return ServerError
    return BadRequestError


def _advised_delay(
    headers: dict[str, str], error: dict[str, Any], message: str, status: int | None
) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    if (delay := _seconds(headers.get("retry-after", ""))) is not None:
        return delay
    if status != 429:
        return None
    resets = [
        delay
        for name, value in headers.items()
        if "ratelimit" in name
        and "reset" in name
        and headers.get(name.replace("reset", "remaining"), "0") == "0"
        and (delay := _seconds(value)) is not None
    ]
    if resets:
        return max(resets)
    advice = re.search(
        r"(?:try again in |retry in |retryDelay': ')([\d.hms]+)",
        f"{error.get('details')} {message[:MAX_DETAIL]}",
    )
    return _seconds(advice[1].rstrip(".")) if advice else None


def _seconds(text: str) -> float | None:
    """A delay from any form that providers use: 2.5, an epoch time, 6m0s or a date."""
    try:
        number = float(text)
    except ValueError:
        pass
    else:
        if not math.isfinite(number):
            return None
        if number > 1e9:
            return (number / 1000 if number > 1e12 else number) - time.time()
        return number
    if text and not _DURATION.sub("", text):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION.findall(text))
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            return parse(text).timestamp() - time.time()
        except (ValueError, OverflowError):
            continue
    return None
