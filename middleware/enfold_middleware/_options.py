"""Reading the options that several middleware have."""

from __future__ import annotations

import math

from enfold import ModelRequest

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def check_numbers(*, zero: bool = False, none: bool = True, **options: float | None) -> None:
    """Each must be finite and above zero. `zero` and `none` say whether those will do too."""
    for name, value in options.items():
        if value is None and none:
            continue
        in_range = isinstance(value, int | float) and 0 <= value < math.inf and (zero or value)
        if not in_range or isinstance(value, bool):
            bound = "from zero up" if zero else "above zero"
            raise ValueError(f"{name} is {value!r}. Give a finite number {bound}.")


def output_limit(request: ModelRequest) -> int:
    """The most that the reply may take, or zero if the request does not say."""
    for settings in (request.settings, getattr(request.model.unwrapped, "settings", {})):
        for name in _OUTPUT_LIMITS if settings else ():
            if isinstance(limit := settings.get(name), int):
                return limit
    return 0


def check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} up.")


def one_of(option: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{option} is {value!r}. Give one of: {', '.join(map(repr, choices))}.")
