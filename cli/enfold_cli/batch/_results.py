"""A line of the output, and what many such lines add up to."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from enfold.batch import BatchItem

from .._terminal import one_line

_EXAMPLES = 10


class Result(Struct, omit_defaults=True):
    id: str | int
    status: Literal["done", "failed", "paused"]
    output: Any
    error: str | None
    usage: dict[str, int]
    cost: float | None = None
    thread_id: str | None = None
    interrupts: list[Any] | None = None
    stop_reason: str | None = None

    @classmethod
    def of(cls, item: BatchItem[Any]) -> Result:
        usage = structs.asdict(item.usage)
        line = cls(item.tag, "failed", None, None, usage, item.cost, item.thread_id)
        if item.error is not None:
            line.error = f"{type(item.error).__name__}: {item.error}"
        if (result := item.result) is not None:
            line.status = "failed" if result.status == "incomplete" else result.status
            line.output, line.stop_reason = result.output, result.stop_reason
            line.interrupts = [*result.interrupts] or None
        return line

    @property
    def tokens(self) -> int:
        return self.usage.get("input_tokens", 0) + self.usage.get("output_tokens", 0)

    def encode(self) -> bytes:
        try:
            return _encode(self) + b"\n"
        except UnicodeEncodeError:  # a lone surrogate, which no JSON reader should be given
            text = json.dumps(msgspec.to_builtins(self, enc_hook=_plain), ensure_ascii=False)
            return text.encode(errors="replace") + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            self.status, self.output, self.interrupts = "failed", None, None
            self.error = f"OutputError: the output has no JSON form: {error}"
            return self.encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
decode_result = msgspec.json.Decoder(Result).decode


class Totals:
    """Totals for the whole output, those of earlier runs of the command included."""

    def __init__(self) -> None:
        self.rows = self.tokens = 0
        self.cost = 0.0
        self.unpriced = 0  # rows that used tokens at no known price
        self.statuses = Counter[str]()
        self.errors = Counter[str]()
        self.first_errors: dict[str, str] = {}
        self.first_pauses: list[str] = []

    def add(self, result: Result) -> None:
        self.rows += 1
        self.statuses[result.status] += 1
        self.tokens += result.tokens
        if result.cost is not None:
            self.cost += result.cost
        elif result.tokens:
            self.unpriced += 1
        if result.error is not None:
            kind, _, message = result.error.partition(":")
            self.errors[kind] += 1
            if kind not in self.first_errors:
                self.first_errors[kind] = one_line(f"row {result.id}:{message}", 300)
        elif result.status == "paused" and len(self.first_pauses) < _EXAMPLES:
            self.first_pauses.append(one_line(f"row {result.id}: thread {result.thread_id}", 400))
