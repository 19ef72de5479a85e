"""Keeping personal data from the model, the store or the user."""

from __future__ import annotations

import hmac
import inspect
import re
import secrets
from collections.abc import Sequence
from typing import Any, Literal, get_args

import msgspec

from enfold import (
    AgentFlow,
    AgentRequest,
    AssistantMessage,
    Middleware,
    ModelRequest,
    OutputSchema,
    Run,
    ToolRequest,
)

from .._options import one_of
from ._guard import M, Source
from ._kinds import KINDS
from ._patterns import Finder, FunctionDetector, PatternDetector
from ._placeholders import Placeholders, PlaceholderState, Vault
from ._scanning import Detector, Rewriter
from ._text_guard import TextGuard, rewrite_call, rewrite_data, rewrite_message

Strategy = Literal["block", "redact", "mask", "hash", "reversible"]

_TO_REVERSE = ("transform_stream", "wrap_model_attempt", "wrap_tool_call")


class PII(TextGuard):
    """Finds one kind of personal data, and blocks or replaces it.

    `pii_type` is "email", "credit_card", "phone_number", "ip", "mac_address", "url", "api_key",
    or any name with a `detector`: a pattern, or a function that returns (start, end) pairs.
    `regions` are where phone numbers without a country code may be from.

    "hash" is keyed by `key`; without one, hashes agree only within this instance. "reversible"
    gives the model a placeholder, and tools and the user the value. It covers tool results
    unless told otherwise, and keeps the values in the state key "pii_placeholders", and so in
    the store, or else in the mapping that `vault(run)` returns.
    """

    def __init__(
        self,
        pii_type: str,
        *,
        strategy: Strategy = "redact",
        detector: str | re.Pattern[str] | Finder | None = None,
        apply_to_input: bool = True,
        apply_to_output: bool = False,
        apply_to_tool_results: bool | None = None,
        key: str | bytes | None = None,
        vault: Vault | None = None,
        regions: Sequence[str] = ("US", "CN"),
    ) -> None:
        if not isinstance(pii_type, str) or not pii_type:
            raise TypeError('pii_type is one name, such as "email". Use one PII for each kind.')
        one_of("strategy", strategy, *get_args(Strategy))
        if key is not None and (strategy != "hash" or not key):
            raise ValueError('key is for strategy="hash", and must not be empty.')
        if vault is not None and (strategy != "reversible" or not callable(vault)):
            raise ValueError('vault is for strategy="reversible", and is a function of the run.')
        self.name = f"PII[{pii_type}]"
        reversible = strategy == "reversible"
        tool_results = reversible if apply_to_tool_results is None else apply_to_tool_results
        super().__init__(apply_to_input, apply_to_output, tool_results)
        self.pii_type = self._category = pii_type
        self.strategy = strategy
        self._label = re.sub(r"\W", "_", pii_type.upper())
        self._detectors = [_detector(pii_type, detector, regions)]
        self._key = key.encode() if isinstance(key, str) else key or secrets.token_bytes(32)
        self._placeholders = Placeholders(self._label, vault) if reversible else None
        if reversible and vault is None:
            self.state_schema = PlaceholderState

    def uses(self, hook: str) -> bool:
        if hook == "wrap_agent":
            return self._placeholders is not None
        return (self._placeholders is not None and hook in _TO_REVERSE) or super().uses(hook)

    def _replace(self, value: str) -> str:
        if self.strategy == "mask":
            return _masked(self.pii_type, value)
        if self.strategy == "hash":
            digest = hmac.digest(self._key, value.encode(errors="replace"), "sha256")
            return f"<{self.pii_type}_hash:{digest[:8].hex()}>"
        return f"[REDACTED_{self._label}]"

    async def _screen(self, message: M, source: Source, run: Run) -> M:
        if (placeholders := self._placeholders) is None:
            return await super()._screen(message, source, run)
        new: dict[str, str] = {}
        hider = Rewriter(self._detectors, lambda value: placeholders.hide(value, run, new))
        message = await rewrite_message(message, hider)
        placeholders.keep(new, run)
        return message

    def _stream_rewriter(self, run: Run) -> Rewriter:
        if self._placeholders is None:
            return super()._stream_rewriter(run)
        return self._placeholders.restorer(run)

    async def _to_model(self, request: ModelRequest) -> ModelRequest:
        """A model that is asked about a tool call must not get the values that the tool gets."""
        run = request.run
        if self._placeholders is None or run.tool_call is None:
            return request
        messages = [await self._screen(one, "input", run) for one in request.messages]
        return request.replace(messages=messages)

    async def _to_tool(self, request: ToolRequest) -> ToolRequest:
        """The middleware further in, and the tool, get the real values."""
        if self._placeholders is None:
            return request
        restorer = self._placeholders.restorer(request.run)
        return request.replace(tool_call=await rewrite_call(request.tool_call, restorer))

    def unstored_values(self, run: Run) -> dict[str, str]:
        """The vault's values in this tool call, by placeholder. An approval stores only those."""
        return self._placeholders.in_vault(repr(run.tool_call), run) if self._placeholders else {}

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        """Put the real values into the output or the questions. The store keeps placeholders."""
        result = yield request
        run = request.run
        assert self._placeholders is not None
        restorer = self._placeholders.restorer(run)
        if result.status == "paused":
            outer = run.parent.hooks["wrap_agent"] if run.parent else ()
            if not any(hook.owner is self for hook in outer):  # or the parent would store them
                asked = [
                    msgspec.structs.replace(one, payload=await rewrite_data(one.payload, restorer))
                    for one in result.interrupts
                ]
                yield result.replace(interrupts=asked)
            return
        output_type = run.agent.output_type if run.agent else None
        if output_type is None:
            yield result.replace(output=await rewrite_data(result.output, restorer))
            return
        data = msgspec.to_builtins(result.output, enc_hook=_dump_model)
        if (restored := await rewrite_data(data, restorer)) != data:
            answer = AssistantMessage(msgspec.json.encode(restored).decode())
            yield result.replace(output=OutputSchema(output_type).parse(answer))


async def without_pii(message: M, source: Source, run: Run) -> M:
    """A copy for a third party, less what the run's `PII` guards have yet to take out of it."""
    for one in run.middleware:
        while isinstance(inner := getattr(one, "middleware", None), Middleware):
            one = inner  # under a switch such as `When`
        if isinstance(one, PII) and source in one._sources:
            message = await one._redacted(message)
    return message


def _dump_model(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True)


def _detector(pii_type: str, given: object, regions: Sequence[str]) -> Detector:
    if isinstance(given, str | re.Pattern):
        return PatternDetector(given)
    if inspect.iscoroutinefunction(given):
        raise TypeError("A detector cannot be async. To ask a service, use Moderation.")
    if callable(given):
        return FunctionDetector(given)
    if given is not None:
        raise TypeError(f"detector is a pattern or a function, not {type(given).__name__}.")
    if pii_type == "phone_number":
        from ._phones import phone_detector

        return phone_detector([regions] if isinstance(regions, str) else regions)
    if pii_type not in KINDS:
        raise ValueError(
            f"{pii_type!r} needs a detector. The built-in kinds are {', '.join(KINDS)} and "
            "phone_number."
        )
    return KINDS[pii_type]()


def _masked(pii_type: str, value: str) -> str:
    """Enough for the owner to recognize, and never more than half of the letters and digits."""
    if pii_type == "url":
        return "[MASKED_URL]"
    if pii_type == "email" and "@" in value:
        return f"{value[0]}***@***.{value.rpartition('.')[2]}"
    if pii_type in ("ip", "mac_address"):
        return re.sub(r"[0-9A-Fa-f]++(?=[.:-])", "*", value)
    places = [at for at, character in enumerate(value) if character.isalnum()]
    cut = places[-4] if len(places) >= 8 else len(value)
    return re.sub(r"[^\W_]", "*", value[:cut]) + value[cut:]
