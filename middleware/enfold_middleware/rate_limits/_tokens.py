"""How many tokens to reserve for a request, before anyone knows."""

from __future__ import annotations

import msgspec

from enfold import AssistantMessage, Model, ModelRequest, Usage

from ..context import estimate_tokens


class Estimator:
    """Guesses a request's input from its text, and its output from the calls before it."""

    def __init__(self) -> None:
        self.output = 256.0  # a moving average of what calls use beyond their estimated input
        self._last_tools: tuple[object, int] = None, 0

    def input(self, request: ModelRequest) -> int:
        tools, tokens = self._last_tools
        if request.tools is not tools:  # An agent offers the same read-only list in each call.
            tokens = _json_tokens([(t.name, t.description, t.parameters) for t in request.tools])
            self._last_tools = request.tools, tokens
        if request.output is not None:
            tokens += _json_tokens(request.output.schema)
        if request.system_prompt:
            tokens += estimate_tokens(request.system_prompt)
        return tokens + estimate_tokens(request.messages)

    def learn(self, output: float) -> None:
        # Quick to rise and slow to fall, since too little is a 429 and too much is refunded.
        self.output += (max(0.0, output) - self.output) * (0.5 if output > self.output else 0.05)


def _json_tokens(value: object) -> int:
    return estimate_tokens(msgspec.json.encode(value).decode()) if value else 0


def free_tokens(model: Model, usage: Usage) -> int:
    """The tokens that the provider does not count against its limits: at some, cache reads."""
    return usage.cache_read_tokens if _has_free_cache_reads(model) else 0


def expected_free_tokens(model: Model, request: ModelRequest) -> int:
    """What the model's last call left in the provider's cache, which this one is likely to read.

    If it is gone after all, the difference is charged when the reply comes.
    """
    for last in reversed(request.messages) if _has_free_cache_reads(model) else ():
        if isinstance(last, AssistantMessage):
            cached = last.usage.cache_read_tokens + last.usage.cache_write_tokens
            return cached if last.model == model.id else 0
    return 0


def _has_free_cache_reads(model: Model) -> bool:
    traits = getattr(model, "traits", None)  # a model of the user's own has no profile
    return not getattr(traits, "cache_reads_are_limited", True)
