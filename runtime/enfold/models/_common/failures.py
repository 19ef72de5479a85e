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

MAX_DETAIL = 2000

# An error inside a 200 has no status of its own, but its type or code implies one.
_STATUSES = {
    "invalid_request_error": 400,
    "validationexception": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "throttlingexception": 429,
    "too_many_requests": 429,
}
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|exceeds? (the )?(available )?context"
    r"|(prompt|input) (is )?too long|maximum (context|prompt) length|range of input length"
    r"|reduce the length of the messages|too large for model with|context size has been exceeded"
    r"|input token count.{0,40} exceeds the maximum"
)
# Limits other than the window, which a request meets only by shrinking.
_TOO_LARGE = re.compile(
    r"(request|payload|entity|body|image|img)( size)?( is)?[ _]too[ _](large|big)"
    r"|string too long|string_above_max_length|'(messages|input)': array too long"
    r"|image (size |dimensions? )?exceeds? |image.{0,40}(must|should) be (below|less than|under)"
    r"|too many images|too much media|too many total text bytes|(payload|request) size exceeds"
    r"|more than \d+ documents|maximum document size|maximum of \d+ pdf pages"
    r"|string value length.{0,20} exceeds the maximum"
)
# A tool's description or a call's id can be too long as well, and no shorter history helps then.
_NOT_CONTENT = re.compile(r"invalid '(?!(messages|input)\b)|invalid '[^']*(id|name)'")
_QUOTA = re.compile(
    r"credit_balance_exhausted|spend_limit_(exceeded|reached)|usage_limit_exceeded"
    r"|credit balance is too low|reached your specified .{0,20}usage limits|arrearage"
    r"|billing_hard_limit|servicequotaexceeded"
)
_REFUSAL = re.compile(r"content_filter|_policy\b|policy_violation|data_inspection_failed")
_BAD_GENERATION = re.compile(r"tool_use_failed|json_validate_failed|output_parse_failed")
# These providers say "insufficient_quota" when they are only throttling.
_QUOTA_MEANS_RATE = re.compile(r"dashscope|aliyun|alibabacloud|scaleway")
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def error_from_body(
    body: Any,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    *,
    source: str = "",
) -> ModelError:
    """The error that a body, raw or parsed, stands for. `source` is the provider and its host."""
    error = _error_object(body)
    metadata = _mapping(error.get("metadata"))
    nested = {k.lower(): str(v) for k, v in _mapping(metadata.get("headers")).items()}
    headers = nested | {k.lower(): v for k, v in (headers or {}).items()}
    detail = error.get("message") or error.get("Message") or error.get("detail") or error or ""
    message = f"{detail} {metadata.get('raw') or ''}".strip() or "The provider gave no reason."
    codes = [
        str(code).lower()
        for code in (
            error.get("code"),
            error.get("type"),
            _mapping(error.get("details")).get("error_code"),
            headers.get("x-amzn-errortype", "").partition(":")[0],
        )
        if code
    ]
    implied = status or _implied_status(error, codes)
    kind = _kind(implied, " ".join(codes), message[:MAX_DETAIL].lower(), source)
    delay = _advised_delay(headers, error, message, implied)
    return kind(
        f"HTTP {status}: {message}" if status else message,
        status=implied,
        retry_after=None if delay is None else max(delay, 0.0),
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    )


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
    if not isinstance(body, dict):
        return {"message": body} if body else {}
    return {"message": body["error"], **body} if body.get("error") else body


def _implied_status(error: dict[str, Any], codes: list[str]) -> int | None:
    for code in (str(error.get("status_code")), *codes):
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
        if code in _STATUSES:
            return _STATUSES[code]
        if code.startswith(("invalid_", "image_")):
            return 400
    return None


def is_too_large(text: str) -> bool:
    """Whether an error's text refuses a request for its sheer size."""
    text = text[:MAX_DETAIL].lower()
    return bool(_TOO_LARGE.search(text)) and not _NOT_CONTENT.search(text)


def _kind(status: int | None, codes: str, message: str, source: str) -> type[ModelError]:
    text = f"{codes} {message}"
    if status == 402 or _QUOTA.search(text):
        return QuotaError
    if "insufficient_quota" in codes and not _QUOTA_MEANS_RATE.search(f"{source} {message}"):
        return QuotaError
    # This request alone is over the limit for a minute, so waiting would not help.
    if status == 429 and "request too large" in message:
        return ContextOverflowError
    # Test this before the overflow, because throttling can also speak of too many tokens.
    if status == 429:
        return RateLimitError
    if status == 413 or _OVERFLOW.search(text) or is_too_large(text):
        return ContextOverflowError
    if _REFUSAL.search(codes):
        return RefusalError
    if status in (401, 403) or re.search(r"api key not valid|pass a valid api key", message):
        return AuthError
    if _BAD_GENERATION.search(codes):
        return BadReplyError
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
