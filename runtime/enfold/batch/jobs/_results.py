"""A line of results, and what many such lines add up to."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, structs

from ..._launch.runner import Runnable
from ..._values.schema import encode_other
from ...errors import OutputError
from ...messages import AssistantMessage
from .._items import BatchItem
from ..tables import as_text

_NO_SETTINGS = Raw(b"{}")
_EXAMPLES = 10
_LONGEST_SETTING = 60  # characters


class Result(Struct, omit_defaults=True):
    """`row` is the row's position from 0, and `key` a digest of what the row asks.

    A row that cannot run has no key. The lines of format 1 have neither.
    """

    id: str | int
    status: Literal["done", "failed", "paused", "pending"]
    output: Any
    error: str | None
    usage: dict[str, int]
    cost: float | None = None
    thread_id: str | None = None
    interrupts: list[Any] | None = None
    stop_reason: str | None = None
    model: str | None = None
    settings: Raw = _NO_SETTINGS
    row: int | None = None
    key: str | None = None

    @classmethod
    def of(cls, item: BatchItem[Any], id: str | int) -> Result:
        line = cls(id, "failed", None, None, structs.asdict(item.usage), item.cost, item.thread_id)
        if (error := item.error) is not None:
            line.error = f"{type(error).__name__}: {error}"
            if isinstance(error, OutputError):
                line.output, line.stop_reason = error.reply, "length" if error.cut_off else None
        if (result := item.result) is not None:
            line.status = "failed" if result.status == "incomplete" else result.status
            line.output, line.stop_reason = result.output, result.stop_reason
            if result.interrupts:
                line.interrupts = [*result.interrupts]
            for message in reversed(result.messages):
                if type(message) is AssistantMessage:
                    line.model = message.model
                    break
        return line

    @property
    def tokens(self) -> int:
        return self.usage.get("input_tokens", 0) + self.usage.get("output_tokens", 0)

    def encode(self) -> bytes:
        try:
            try:
                return _encode(self) + b"\n"
            except UnicodeEncodeError:  # a lone surrogate, which no JSON reader should be given
                texts = [self.output, self.error, self.thread_id, self.interrupts]
                data = json.dumps(msgspec.to_builtins(texts, enc_hook=_plain), ensure_ascii=False)
                texts = json.loads(data.encode(errors="replace"))
                self.output, self.error, self.thread_id, self.interrupts = texts
                return _encode(self) + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            self.status, self.output, self.interrupts = "failed", None, None
            self.error = f"OutputError: the output has no JSON form: {error}"
            return _encode(self) + b"\n"


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    try:
        return encode_other(value)
    except TypeError:
        raise TypeError(f"it holds a {type(value).__name__}") from None


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
decode_result = msgspec.json.Decoder(Result).decode


class Maker:
    """The model and the settings that a result records. `extra` are those of each request."""

    def __init__(self, agent: Runnable, extra: Mapping[str, Any]) -> None:
        asked = {**extra}
        if agent.system_prompt is not None:
            asked["system_prompt"] = _short_digest(agent.system_prompt)
        if (output := agent.runner.plans.plain.output) is not None:
            asked["output_type"] = _short_digest(as_text(output.schema))
        own = getattr(agent.model.unwrapped, "settings", None)
        self.model = agent.model.id
        self.settings = _recorded({**own, **asked} if isinstance(own, Mapping) else asked)
        self._asked = _recorded(asked)

    def sign(self, result: Result) -> None:
        """Of another model, such as a fallback, only the settings of the request are known."""
        result.model = result.model or self.model
        result.settings = self.settings if result.model == self.model else self._asked

    def others_in(self, totals: Totals) -> int:
        """How many rows were done by another model, or with other settings."""
        return totals.makers.total() - totals.makers[self.model, bytes(self.settings)]


def _recorded(settings: Mapping[str, Any]) -> Raw:
    """A long setting may hold a secret or a whole tool, so only its digest is recorded."""
    short: dict[str, Any] = {}
    for name, value in settings.items():
        text = as_text(value)
        if len(text) > _LONGEST_SETTING:
            short[name] = _short_digest(text)
        elif isinstance(value, float) and value.is_integer():
            short[name] = int(value)  # A temperature of 0.0 is the same setting as one of 0.
        elif value is not None:
            short[name] = value
    data = msgspec.json.encode(short, enc_hook=str, order="sorted")
    return Raw(data) if short else _NO_SETTINGS


def _short_digest(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}"


class Totals:
    """Totals for a whole job, with its earlier runs.

    `tokens` and `cost` also count results that were set aside or redone. `makers` counts the rows
    that are done by model and settings.
    """

    def __init__(self) -> None:
        self.rows = self.tokens = self.output_tokens = 0
        self.cost = 0.0
        self.unpriced = 0  # rows that used tokens at no known price
        self.unused = 0  # results whose rows are no longer in the input
        self.statuses = Counter[str]()
        self.errors = Counter[str]()
        self.makers = Counter[tuple[str | None, bytes]]()
        self.first_errors: dict[str, Result] = {}
        self.first_pauses: list[Result] = []
        self.has_threads = self.has_structures = False

    def spend(self, result: Result) -> None:
        self.tokens += (tokens := result.tokens)
        if result.cost is not None:
            self.cost += result.cost
        elif tokens:
            self.unpriced += 1

    def add(self, result: Result) -> None:
        self.rows += 1
        self.statuses[result.status] += 1
        self.spend(result)
        if result.thread_id is not None:
            self.has_threads = True
        if result.status == "done":
            self.makers[result.model, bytes(result.settings)] += 1
            self.output_tokens += result.usage.get("output_tokens", 0)
            if type(result.output) is not str:
                self.has_structures = True
        elif result.error is not None:
            kind = result.error.partition(":")[0]
            self.errors[kind] += 1
            self.first_errors.setdefault(kind, result)
        elif len(self.first_pauses) < _EXAMPLES:
            self.first_pauses.append(result)
