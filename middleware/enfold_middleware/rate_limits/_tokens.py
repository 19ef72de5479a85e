"""How many tokens to reserve for a request, before anyone knows."""

from __future__ import annotations

import msgspec

from enfold import AssistantMessage, Model, ModelRequest, Usage

from ..context import estimate_tokens


def input_tokens(request: ModelRequest) -> int:
    schemas: list[object] = [(t.name, t.description, t.parameters) for t in request.tools]
    if request.output is not None:
        schemas.append(request.output.schema)
    rest = (request.system_prompt or "", msgspec.json.encode(schemas).decode() if schemas else "")
    return estimate_tokens(request.messages) + sum(map(estimate_tokens, rest))


def free_tokens(model: Model, usage: Usage) -> int:
    """The tokens that the provider does not count against its limits: at some, cache reads."""
    return 0 if _limits_cache_reads(model) else usage.cache_read_tokens


def expected_free_tokens(request: ModelRequest) -> int:
    """What the model's last call left in the provider's cache, which this one is likely to read.

    If it is gone after all, the difference is charged when the reply comes.
    """
    model = request.model.unwrapped
    if _limits_cache_reads(model):
        return 0
    last = next((m for m in reversed(request.messages) if isinstance(m, AssistantMessage)), None)
    if last is None or last.model != model.id:
        return 0
    return last.usage.cache_read_tokens + last.usage.cache_write_tokens


def _limits_cache_reads(model: Model) -> bool:
    traits = getattr(model, "traits", None)  # a model of the user's own has no profile
    return getattr(traits, "cache_reads_are_limited", True)


class OutputEstimate:
    """A moving average of the tokens that calls use beyond their estimated input."""

    def __init__(self) -> None:
        self.tokens = 256.0

    def learn(self, tokens: float) -> None:
        # Quick to rise and slow to fall, since too little is a 429 and too much is refunded.
        self.tokens += (max(0.0, tokens) - self.tokens) * (0.5 if tokens > self.tokens else 0.05)
