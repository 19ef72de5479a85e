"""The inside of a model call: bound hooks, attempt hooks, and the attempt itself."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from threading import get_ident
from typing import TYPE_CHECKING, Any

from .._api.driver import Call, compose
from .._api.hook_checks import as_middleware, checked_hooks
from .._api.middleware import Hook, Middleware
from .._api.requests import ModelRequest
from .._api.run import Run, current_run
from .._api.scope import SCOPED, inherited_from
from .._launch.sessions import conduct, lifespans
from .._run.tools_by_name import ToolsByName
from .._run.turn import Turn
from .._support.asyncio_backend import native_checkpoint
from .._support.trio_backend import trio_checkpoint
from .._values.history import is_valid, repaired
from ..errors import MiddlewareError
from ..events import Emit
from ..messages import NO_USAGE, AssistantMessage, Message
from ..models import Model, resolve_model

if TYPE_CHECKING:
    from .._launch.plans import Plans


def dispatch(request: ModelRequest) -> Awaitable[AssistantMessage]:
    """Innermost in `wrap_model_call`: go through the model's own hooks, then the attempt hooks."""
    model = request.model
    if isinstance(model, BoundModel):
        return model.call(request.replace(model=model.model))
    if not isinstance(model, Model):
        return dispatch(request.replace(model=resolve_model(model)))
    return request.run._turn.plan.attempt_model(request)


def dispatch_unless(usual: Model, attempt: Call) -> Call:
    """`dispatch`, with a short cut for a model that is known to have no hooks of its own."""
    return lambda request: attempt(request) if request.model is usual else dispatch(request)


def around_attempts(hooks: Sequence[Hook]) -> Call:
    """`generate` inside the attempt hooks."""
    if not hooks:
        return generate
    call = compose(hooks, generate)

    def attempt(request: ModelRequest) -> Awaitable[AssistantMessage]:
        if request.purpose == "reply":  # a hook may answer in the model's place, as a cache does
            request.run._turn.offered = () if request.tool_choice == "none" else request.tools
        return call(request)

    return attempt


async def generate(request: ModelRequest) -> AssistantMessage:
    """One attempt. No hook is inside this, so the history that it checks is the one sent."""
    run, model, messages = request.run, request.model, request.messages
    turn = run._turn
    # An in-process model may never yield to the loop by itself.
    await (trio_checkpoint() if turn.cancels is None else native_checkpoint())
    if messages is not turn.messages or turn.valid != len(messages):
        if not all(isinstance(message, Message) for message in messages):
            raise MiddlewareError(
                "A hook put something that is not a message into request.messages. "
                "Use UserMessage, AssistantMessage, SystemMessage or ToolMessage."
            )
        if not is_valid(messages):
            request = request.replace(messages=repaired(messages))
    if request.output is not None and not model.supports_output_schema(request):
        choice = request.tool_choice or "required"
        tools = [*request.tools, request.output.tool]
        request = request.replace(output=None, tools=tools, tool_choice=choice)
    narrator = None
    if request.purpose == "reply":
        run._inner_ran, narrator = True, turn.narrator
        turn.offered = () if request.tool_choice == "none" else request.tools
    if narrator is None:
        reply = await model.generate(request, None)
    else:
        reply = await narrator.generate(request)
    if not isinstance(reply, AssistantMessage):
        raise TypeError(f"{model!r} returned {type(reply).__name__}, not an AssistantMessage.")
    if reply.usage is not NO_USAGE:
        turn.add_usage(reply.usage)
    return reply


@cache
def _lone_plans() -> Plans:
    from .._launch.plans import Plan, Plans

    return Plans((), Plan)


async def ask(model: Model, make_request: Callable[[Run], ModelRequest]) -> AssistantMessage:
    """A side call, within the current run or else in a run of its own."""
    if (run := current_run()) is not None and run._turn.os_thread == get_ident():
        return await dispatch(make_request(run))

    async def alone(run: Run) -> AssistantMessage:
        bound = model.lifespans if isinstance(model, BoundModel) else ()
        async with lifespans(bound, turn.resources) as turn.resources:
            return await dispatch(make_request(run))

    plan = _lone_plans().get(SCOPED.get(), (), inherited_from(run))
    turn = Turn(None, plan, ToolsByName(), None, run and run.context)
    return await conduct(turn, None, alone)


class BoundModel(Model):
    """A model inside hooks of its own."""

    def __init__(self, model: Model, middleware: Sequence[Middleware]) -> None:
        self.model, self.middleware = model, as_middleware(middleware)
        self.provider, self.name = model.provider, model.name
        self.context_window = model.context_window
        hooks = [hook for one in self.middleware for hook in checked_hooks(one)]
        for one in self.middleware:
            _check_bindable(one, [hook for hook in hooks if hook.owner is one])
        kinds = ("wrap_model_call", "wrap_model_attempt")
        self._hooks = [hook for kind in kinds for hook in hooks if hook.name == kind]
        self.lifespans = [hook for hook in hooks if hook.name == "lifespan"]
        for other in (model, *(used for one in self.middleware for used in one.models)):
            self.lifespans += other.lifespans if isinstance(other, BoundModel) else ()
        self.call = compose(self._hooks, dispatch)

    @property
    def id(self) -> str:
        return self.model.id

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundModel, (self.model, self.middleware)

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return self.model.supports_output_schema(request)

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        """Reached only past `dispatch`, as when an attempt hook swaps this model in."""
        call = compose(self._hooks, lambda request: request.model.generate(request, emit))
        reply: AssistantMessage = await call(request.replace(model=self.model))
        return reply


def _check_bindable(middleware: Middleware, hooks: Sequence[Any]) -> None:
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
