"""How many tokens to reserve for a request, before anyone knows."""

from __future__ import annotations

import msgspec

from enfold import ModelRequest

from ..context import estimate_tokens

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def input_tokens(request: ModelRequest) -> int:
    schemas: list[object] = [(t.name, t.description, t.parameters) for t in request.tools]
    if request.output is not None:
        schemas.append(request.output.schema)
    rest = (request.system_prompt or "", msgspec.json.encode(schemas).decode() if schemas else "")
    return estimate_tokens(request.messages) + sum(map(estimate_tokens, rest))


def output_limit(request: ModelRequest) -> int:
    """The most that the reply may take, or zero if the request does not say."""
    for settings in (request.settings, getattr(request.model.unwrapped, "settings", {})):
        for name in _OUTPUT_LIMITS:
            if isinstance(limit := settings.get(name), int):
                return limit
    return 0


class OutputEstimate:
    """A moving average of the tokens that calls use beyond their estimated input."""

    def __init__(self) -> None:
        self.tokens = 256.0

    def learn(self, tokens: float) -> None:
        # Quick to rise and slow to fall, since too little is a 429 and too much is refunded.
        self.tokens += (max(0.0, tokens) - self.tokens) * (0.5 if tokens > self.tokens else 0.05)
