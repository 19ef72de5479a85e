"""The inside of a model call: the attempt hooks, and the attempt itself."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence

from .._api.driver import Call, compose
from .._api.middleware import Hook
from .._api.model import Model, dispatch
from .._api.requests import ModelRequest
from .._run.view import RunView
from .._support.asyncio_backend import native_checkpoint
from .._support.trio_backend import trio_checkpoint
from .._values.files import has_files, with_readable_files
from .._values.history import is_valid, repaired
from ..errors import ContextOverflowError, MiddlewareError
from ..messages import NO_USAGE, AssistantMessage, Message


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
            assert isinstance(request.run, RunView)
            request.run.turn.calls.note_offer(request)
        return call(request)

    return attempt


async def with_shorter_results(
    call: Call, request: ModelRequest, overflow: ContextOverflowError
) -> AssistantMessage:
    """After an overflow that no middleware has mended, cut the tool results until they fit."""
    from ..tokens import Shortener

    shorter = Shortener(request)
    while True:
        request = shorter(overflow)
        try:
            reply: AssistantMessage = await call(request)
            return reply
        except ContextOverflowError as error:
            overflow = error


async def generate(request: ModelRequest) -> AssistantMessage:
    """One attempt. No hook is inside this, so the history that it checks is the one sent."""
    run, model, messages = request.run, request.model, request.messages
    assert isinstance(run, RunView)
    turn = run.turn
    # An in-process model may never yield to the loop by itself.
    await (trio_checkpoint() if turn.cancels is None else native_checkpoint())
    if turn.conversation.is_known_valid(messages):
        with_files = turn.conversation.has_files
    else:
        if not all(isinstance(message, Message) for message in messages):
            raise MiddlewareError(
                "A hook put something that is not a message into request.messages. "
                "Use UserMessage, AssistantMessage, SystemMessage or ToolMessage."
            )
        if not is_valid(messages):
            request = request.replace(messages=repaired(messages))
        with_files = has_files(messages)
    if with_files:
        readable = with_readable_files(request.messages, model.supports_file)
        request = request.replace(messages=readable)
    if request.output is not None and not model.supports_output_schema(request):
        choice = request.tool_choice or "required"
        tools = [*request.tools, request.output.tool]
        request = request.replace(output=None, tools=tools, tool_choice=choice)
    streamer = None
    if request.purpose == "reply":
        run.may_pause, streamer = False, turn.streamer
        turn.calls.note_offer(request)
    if streamer is None:
        reply = await model.generate(request, None)
    else:
        reply = await streamer.generate(run, request)
    if not isinstance(reply, AssistantMessage):
        raise TypeError(f"{model!r} returned {type(reply).__name__}, not an AssistantMessage.")
    if reply.usage is not NO_USAGE:
        turn.add_usage(reply.usage)
    return reply
