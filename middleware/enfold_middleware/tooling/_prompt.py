"""Adding to the system prompt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from enfold import Middleware, MiddlewareError, ModelFlow, ModelRequest

from .._calling import maybe_await
from .._instructions import with_instructions

Instructions = Callable[[ModelRequest], Awaitable[str | None] | str | None]


class SystemPrompt(Middleware):
    """Add a paragraph to the system prompt: fixed text, or what `function(request)` returns.

    The function may be async, and may return None to add nothing. Nothing is stored.
    """

    def __init__(self, instructions: str | Instructions) -> None:
        if not isinstance(instructions, str) and not callable(instructions):
            raise TypeError("SystemPrompt takes a string, or a function of the request.")
        self.instructions = instructions

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        given = self.instructions
        text = given if isinstance(given, str) else await maybe_await(given(request))
        if not isinstance(text, str | None):
            raise MiddlewareError(
                f"The function of {self.name} returned {type(text).__name__}. "
                "Return a string or None."
            )
        yield with_instructions(request, text)
