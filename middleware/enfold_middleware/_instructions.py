"""Adding to a request's system prompt."""

from __future__ import annotations

from enfold import ModelRequest


def with_instructions(request: ModelRequest, text: str | None) -> ModelRequest:
    """The request with a paragraph added to its system prompt."""
    if not text:
        return request
    earlier = request.system_prompt
    return request.replace(system_prompt=f"{earlier}\n\n{text}" if earlier else text)
