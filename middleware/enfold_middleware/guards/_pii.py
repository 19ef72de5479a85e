"""Keeping personal data from the model, the store or the user."""

from __future__ import annotations

import hmac
import inspect
import re
import secrets
from collections.abc import Sequence
from typing import Literal, get_args

from enfold import (
    AgentFlow,
    AgentRequest,
    AgentSettings,
    Message,
    ModelRequest,
    Run,
    State,
    ToolRequest,
)

from .._options import one_of
from ._guard import M, Source
from ._kinds import KINDS
from ._patterns import Finder, FunctionDetector, PatternDetector
from ._placeholders import PlaceholderState, Vault
from ._reversible import PauseRedactor, Reverser
from ._scanning import Detector, Rewriter
from ._text_guard import TextGuard, rewrite_call, rewrite_message

Strategy = Literal["block", "redact", "mask", "hash", "reversible"]

_ONLY_TO_REVERSE = ("wrap_agent", "before_model")


class PII(TextGuard):
    """Finds one kind of personal data, and blocks or replaces it.

    `pii_type` is "email", "credit_card", "phone_number", "ip", "mac_address", "url", "api_key",
    "ssn", "iban", "cn_resident_id", or any name with a `detector`: a pattern, or a function that
    returns (start, end) pairs. `regions` are where phone numbers without a country code
    may be from.

    "hash" is keyed by `key`; without one, hashes agree only within this instance. "reversible"
    gives the model a placeholder, and tools and the user the value. The values are stored with
    the thread, sealed under `key` or ENFOLD_SECRET_KEY, or else are kept in the mapping that
    `vault(run)` returns. A durable store needs one or the other.
    """

    def __init__(
        self,
        pii_type: str,
        *,
        strategy: Strategy = "redact",
        detector: str | re.Pattern[str] | Finder | None = None,
        apply_to_input: bool = True,
        apply_to_output: bool = False,
        apply_to_tool_results: bool = True,
        key: str | bytes | None = None,
        vault: Vault | None = None,
        regions: Sequence[str] = ("US", "CN"),
    ) -> None:
        if not isinstance(pii_type, str) or not pii_type:
            raise TypeError('pii_type is one name, such as "email". Use one PII for each kind.')
        one_of("strategy", strategy, *get_args(Strategy))
        if key is not None and (strategy not in ("hash", "reversible") or not key):
            raise ValueError('key is for strategy="hash" or "reversible", and must not be empty.')
        if vault is not None and (strategy != "reversible" or not callable(vault)):
            raise ValueError('vault is for strategy="reversible", and is a function of the run.')
        self.name = f"PII[{pii_type}]"
        super().__init__(apply_to_input, apply_to_output, apply_to_tool_results)
        self.pii_type = self._category = pii_type
        self.strategy = strategy
        self._label = re.sub(r"\W", "_", pii_type.upper())
        self._detectors = [_detector(pii_type, detector, regions)]
        # "reversible" also looks for the values that tools were given, which have no hint.
        self._hint = None if strategy == "reversible" else self._detectors[0].hint
        key = key.encode() if isinstance(key, str) else key
        self._key = key or secrets.token_bytes(32)
        self._reverser: Reverser | None = None
        if strategy == "hash":
            self.volatile_text = [f"<{re.escape(pii_type)}_hash:[0-9a-f]{{16}}>"]
        if strategy == "reversible":
            self._reverser = Reverser(self.name, self._label, key, vault)
            self._edits_requests = True
            self.state_schema = PlaceholderState
            self.volatile_text = [self._reverser.pattern]
            detectors = self._detectors if apply_to_tool_results else ()
            self.redactor = PauseRedactor(self._reverser, detectors)

    def uses(self, hook: str) -> bool:
        if self._reverser is None:
            return hook not in _ONLY_TO_REVERSE and super().uses(hook)
        return hook != "wrap_model_call" or super().uses(hook)

    def check_agent(self, agent: AgentSettings) -> None:
        if self._reverser is not None:
            self._reverser.check_store(agent)

    def _replace(self, value: str) -> str:
        if self.strategy == "mask":
            return _masked(self.pii_type, value)
        if self.strategy == "hash":
            digest = hmac.digest(self._key, value.encode(errors="replace"), "sha256")
            return f"<{self.pii_type}_hash:{digest[:8].hex()}>"
        return f"[REDACTED_{self._label}]"

    async def transform_input(self, messages: list[Message], run: Run) -> list[Message]:
        if self._reverser is None:
            return await super().transform_input(messages, run)
        if (await self._reverser.placeholders(run)).parent is not None:
            return await self._hidden(messages, run)  # a child's task comes from a tool call
        if "input" not in self._sources:
            return messages
        hidden = iter(await self._hidden([one for one in messages if one.role != "system"], run))
        return [one if one.role == "system" else next(hidden) for one in messages]

    async def _screen(self, message: M, source: Source, run: Run) -> M:
        if self._reverser is None:
            return await super()._screen(message, source, run)
        return (await self._hidden([message], run, search=source in self._sources))[0]

    def _source_of(self, request: ToolRequest) -> Source | None:
        """The values that a tool was given never go back to the model, whatever the options."""
        return super()._source_of(request) or ("tool result" if self._reverser else None)

    async def _hidden(self, messages: Sequence[M], run: Run, *, search: bool = True) -> list[M]:
        assert self._reverser is not None
        placeholders = await self._reverser.placeholders(run)
        used: dict[str, str] = {}
        hider = self._reverser.hider(placeholders, self._detectors if search else (), used)
        hidden = [await rewrite_message(one, hider) for one in messages]
        await placeholders.keep(used)
        return hidden

    async def _stream_rewriter(self, run: Run) -> Rewriter:
        if self._reverser is None:
            return await super()._stream_rewriter(run)
        return await self._reverser.restorer(run)

    async def _to_model(self, request: ModelRequest) -> ModelRequest:
        """A model that is asked about a tool call must not get the values that the tool gets."""
        if request.run.tool_call is None:
            return request
        return request.replace(messages=await self._hidden(request.messages, request.run))

    async def _to_tool(self, request: ToolRequest) -> ToolRequest:
        """The middleware further in, and the tool, get the real values."""
        assert self._reverser is not None
        restorer = await self._reverser.restorer(request.run, for_tool=True)
        return request.replace(tool_call=await rewrite_call(request.tool_call, restorer))

    async def before_model(self, state: State, run: Run) -> None:
        """A thread that an earlier release paused has more values in the records of its calls."""
        assert self._reverser is not None
        await (await self._reverser.placeholders(run)).seal_old(run)

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        """Put the real values into the output or the questions. The store keeps placeholders."""
        assert self._reverser is not None
        run = request.run
        await (await self._reverser.placeholders(run)).seal_old(run)
        result = yield request
        yield await self._reverser.restored(result, run)


async def without_pii(message: M, source: Source, run: Run) -> M:
    """A copy for a third party, less what the run's `PII` guards have yet to take out of it."""
    # The owners of the hooks include the guards that are inside a switch, such as `When`.
    owners = {id(hook.owner): hook.owner for hooks in run.hooks.values() for hook in hooks}
    for one in owners.values():
        if isinstance(one, PII) and source in one._sources:
            message = await rewrite_message(message, one._replacer)
    return message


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
    value = value[-256:]  # so that a huge one does not hold up the loop
    if pii_type == "url":
        return "[MASKED_URL]"
    if pii_type == "email" and "@" in value:
        return f"{value[0]}***@***.{value.rpartition('.')[2]}"
    if pii_type in ("ip", "mac_address"):
        return re.sub(r"[0-9A-Fa-f]++(?=[.:-])", "*", value)
    places = [at for at, character in enumerate(value) if character.isalnum()]
    cut = places[-4] if len(places) >= 8 else len(value)
    return re.sub(r"[^\W_]", "*", value[:cut]) + value[cut:]
