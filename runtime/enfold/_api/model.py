"""The contract between the loop and a model, and models that wrap others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol

from .._values.input import Input, to_messages
from ..errors import MiddlewareError
from ..events import Emit
from ..messages import AssistantMessage, File
from .driver import compose
from .hook_checks import as_middleware, checked_hooks
from .middleware import Hook, Middleware
from .output import OutputSchema
from .requests import ModelRequest
from .run import Run, current_run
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
    batched: bool = False
    """Whether calls go through a provider's batch API, which costs half and may take hours."""

    @property
    def id(self) -> str:
        return f"{self.provider}:{self.name}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @abstractmethod
    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        """Make one attempt, with no retry, and raise a `ModelError` if it fails.

        The history in `request` is valid. If `emit` is given, await it with each delta as it
        arrives. An empty `TextDelta` is a sign of life while something that is not shown is
        being written. Get connections from `request.run.connection`.
        """
        raise NotImplementedError(f"{type(self).__name__} is a Model, so define `generate`.")

    def supports_output_schema(self, request: ModelRequest) -> bool:
        """Whether `generate` can enforce `request.output`. If not, a tool stands in for it."""
        return False

    def supports_file(self, file: File) -> bool:
        """Whether `generate` takes this file as it is. It is never given one that it does not.

        Otherwise a text file reaches it as text, and any other is refused before it is stored.
        """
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
        fields = self, to_messages(input), system_prompt, [*tools], output, settings or {}

        def make_request(run: Run) -> ModelRequest:
            return ModelRequest(run, *fields, purpose=purpose)

        if (run := current_run()) is not None and run._is_on_this_loop():
            return await dispatch(make_request(run))
        # The call needs a run of its own, and runs start in a layer above this one.
        lone_call: _LoneCall = import_module("enfold._launch.lone_call").LoneCall(
            self, make_request
        )
        return await lone_call.run()

    def with_middleware(self, *middleware: Middleware) -> Model:
        """This model with hooks that see every call to it, whoever makes the call."""
        return BoundModel(self, middleware)

    @property
    def unwrapped(self) -> Model:
        """The model inside any `WrappedModel`s, which is the one that a provider knows."""
        return self


class _LoneCall(Protocol):
    async def run(self) -> AssistantMessage: ...


class WrappedModel(Model):
    """A model that passes its calls on to `model`. Subclass it, and override what you change.

    Override `generate` to get between a model and its deltas. `RateLimit`, `CircuitBreaker` and
    `ModelFallback` treat a wrapper as the model inside. `Cache` keeps separate entries for it, by
    its class and attributes, unless it sets `changes_replies = False`.
    """

    changes_replies: bool = True
    """Set it to False if the wrapper only watches, so that it shares its model's cache entries."""

    middleware: Sequence[Middleware] = ()
    """Those that `with_middleware` has bound to the model, if that made this wrapper."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.provider, self.name = model.provider, model.name
        self.context_window = model.context_window
        self.batched = model.batched

    @property
    def id(self) -> str:
        return self.model.id

    @property
    def unwrapped(self) -> Model:
        return self.model.unwrapped

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return self.model.supports_output_schema(request)

    def supports_file(self, file: File) -> bool:
        return self.model.supports_file(file)

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        return await self.model.generate(request.replace(model=self.model), emit)


def dispatch(request: ModelRequest) -> Awaitable[AssistantMessage]:
    """Innermost in `wrap_model_call`: go through the model's own hooks, then the attempt hooks."""
    if isinstance(model := request.model, BoundModel):
        return model.call(request.replace(model=model.model))
    return request.run._attempt(request)


class BoundModel(WrappedModel):
    """A model inside hooks of its own."""

    def __init__(self, model: Model, middleware: Sequence[Middleware]) -> None:
        super().__init__(model)
        self.middleware = as_middleware(middleware)
        hooks = [hook for one in self.middleware for hook in checked_hooks(one)]
        for one in self.middleware:
            _check_bindable(one, [hook for hook in hooks if hook.owner is one])
        kinds = ("wrap_model_call", "wrap_model_attempt")
        self._hooks = [hook for kind in kinds for hook in hooks if hook.name == kind]
        self.lifespans = [hook for hook in hooks if hook.name == "lifespan"]
        for other in (model, *(used for one in self.middleware for used in one.models)):
            self.lifespans += other.lifespans if isinstance(other, BoundModel) else ()
        self.call = compose(self._hooks, dispatch)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundModel, (self.model, self.middleware)

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        """Reached only past `dispatch`, as when an attempt hook swaps this model in."""
        call = compose(self._hooks, lambda request: request.model.generate(request, emit))
        reply: AssistantMessage = await call(request.replace(model=self.model))
        return reply


def _check_bindable(middleware: Middleware, hooks: Sequence[Hook]) -> None:
    """Hooks around other calls, as a logger has, simply have no such call to see."""
    for hook in hooks:
        if not hook.name.startswith("wrap_") and hook.name != "lifespan":
            raise MiddlewareError(
                f"{hook} would never run on a model, which only has calls to wrap. "
                "Put this middleware on the agent."
            )
    if middleware.guard or middleware.tools:
        raise MiddlewareError(
            f"{middleware.name} is a guard or brings tools, so it belongs on the agent."
        )
    if hooks and not any(hook.name.startswith("wrap_model") for hook in hooks):
        raise MiddlewareError(
            f"{hooks[0]} would never run on a model. Put this middleware on the agent."
        )
