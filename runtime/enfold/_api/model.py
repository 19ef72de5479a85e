"""The contract between the loop and a model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._values.input import Input
    from ..events import Emit
    from ..messages import AssistantMessage
    from .middleware import Middleware
    from .output import OutputSchema
    from .requests import ModelRequest
    from .tool import Tool


class Model:  # not an ABC, whose isinstance check is slow
    """A language model. To add one, implement `generate`; to call one, use `ask`.

    A model holds no connection and nothing about a run, so any number of agents, runs and
    event loops may share it.
    """

    provider: str = "custom"
    name: str = "model"
    context_window: int | None = None
    """The most tokens that a request may hold, where that is known."""

    @property
    def id(self) -> str:
        return f"{self.provider}:{self.name}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @abstractmethod
    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        """Make one attempt, with no retry, and raise a `ModelError` if it fails.

        The history in `request` is valid. If `emit` is given, await it with each delta as it
        arrives. An empty `TextDelta` is a sign of life while something else, such as a tool
        call, is being written. Get connections from `request.run.connection`.
        """
        raise NotImplementedError(f"{type(self).__name__} is a Model, so define `generate`.")

    def supports_output_schema(self, request: ModelRequest) -> bool:
        """Whether `generate` can enforce `request.output`. If not, a tool stands in for it."""
        return False

    async def ask(
        self,
        input: Input,
        *,
        system_prompt: str | None = None,
        tools: Iterable[Tool] = (),
        output: OutputSchema | None = None,
        settings: Mapping[str, Any] | None = None,
        purpose: str = "aside",
    ) -> AssistantMessage:
        """Call the model once, outside the loop.

        Inside a run the call is left out of the stream, counted in the run's usage, and seen
        by the run's `wrap_model_attempt` hooks.
        """
        from .._loop.model_call import ask
        from .._values.input import to_messages
        from .requests import ModelRequest

        messages = to_messages(input)
        fields = self, messages, system_prompt, [*tools], output, settings or {}
        return await ask(self, lambda run: ModelRequest(run, *fields, purpose=purpose))

    def with_middleware(self, *middleware: Middleware) -> Model:
        """This model with hooks that see every call to it, whoever makes the call."""
        from .._loop.model_call import BoundModel

        return BoundModel(self, middleware)
