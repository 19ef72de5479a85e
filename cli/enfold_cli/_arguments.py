"""Types of options that several commands have."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

import msgspec


def json_of(kind: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return msgspec.json.decode(text, type=kind)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"not JSON that fits: {error}") from None

    return parse


def number_of(kind: Callable[[str], float], *, zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if 0 < number < math.inf or (zero and number == 0):
            return number
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} {'from' if zero else 'above'} 0")

    return parse
