"""The driver: it steps wrap hooks around a call, as the generator protocol says.

A run of generator hooks is one flat loop over a stack, so a layer costs its generator and
little else. A hook in handler form splits the chain in two.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from anyio.lowlevel import checkpoint_if_cancelled

from .._support.asyncio_backend import cancel_requests
from .._support.concurrency import reraise, unwrap
from .._support.introspection import is_flow
from .._support.pause import Pause
from ..errors import MiddlewareError

Call = Callable[[Any], Awaitable[Any]]
Flow = AsyncGenerator[Any, Any]


class Around(Protocol):
    """Hooks around a call that is yet to be named."""

    def __call__(self, request: Any, inner: Call) -> Awaitable[Any]: ...


class Hook(Protocol):
    """What the driver needs of a wrap hook. Its `str` names it in errors."""

    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def types(self) -> tuple[type, type]: ...


def compose(hooks: Sequence[Hook], core: Call) -> Call:
    """`core` inside `hooks`, of which the first is outermost. With no hooks, `core` itself."""
    for group in reversed(_groups(hooks)):
        core = _around(group, core)
    return core


def layers(hooks: Sequence[Hook]) -> list[Around]:
    """`hooks`, outermost first, for a core that is different in each run."""
    return [_around(group) for group in _groups(hooks)]


def _groups(hooks: Sequence[Hook]) -> list[list[Hook]]:
    """Generator hooks that are next to each other form one group. Any other hook is alone."""
    groups: list[list[Hook]] = []
    for hook in hooks:
        if groups and is_flow(hook.function) and is_flow(groups[-1][0].function):
            groups[-1].append(hook)
        else:
            groups.append([hook])
    return groups


def _around(group: Sequence[Hook], core: Any = None) -> Callable[..., Awaitable[Any]]:
    return _generators(group, core) if is_flow(group[0].function) else _handler(group[0], core)


def as_handler(hook: Hook) -> Around:
    """A wrap hook of either form, as `around(request, inner)`."""
    return _around([hook])


def _generators(hooks: Sequence[Hook], core: Any = None) -> Callable[..., Awaitable[Any]]:
    starts = [hook.function for hook in hooks]
    request_type, response_type = hooks[0].types

    async def drive(request: Any, inner: Call = core) -> Any:
        __tracebackhide__ = True
        cancels = cancel_requests()
        flows: list[Flow] = []
        response: Any = None
        error: BaseException | None = None
        while True:
            # Inwards: start hooks for as long as each passes a request on.
            try:
                for start in starts[len(flows) :] if flows else starts:
                    flow = start(request)
                    try:
                        request = await flow.asend(None)
                    except StopAsyncIteration:
                        raise _no_response(hooks[len(flows)], None) from None
                    if type(request) is not request_type:
                        response = await _finish(hooks[len(flows)], flow, request, response_type)
                        break
                    flows.append(flow)
                else:
                    response = await inner(request)
            except BaseException as raised:
                error = unwrap(raised)

            # Outwards: give each hook the outcome, until one of them calls again.
            while flows:
                flow = flows.pop()
                try:
                    if error is None:
                        try:
                            request = await flow.asend(response)
                        except StopAsyncIteration:
                            continue
                    else:
                        request = await _throw(hooks[len(flows)], flow, error, cancels)
                        error = None
                    if type(request) is request_type:
                        flows.append(flow)
                        break
                    response = await _finish(hooks[len(flows)], flow, request, response_type)
                except BaseException as raised:
                    error = unwrap(raised)
            else:
                if error is None:
                    return response
                try:
                    reraise(error)
                finally:
                    del error  # its traceback holds this frame: avoid a cycle

    return drive


async def _throw(hook: Hook, flow: Flow, error: BaseException, cancels: int) -> Any:
    """Raise `error` at the hook's `yield`, and return what it yields next."""
    __tracebackhide__ = True
    try:
        # A hook that swallows a pause or a cancellation has it thrown in once more.
        for _ in range(2):
            try:
                yielded = await flow.athrow(error)
            except StopAsyncIteration:
                raise (await _outstanding(error, cancels) or _no_response(hook, error)) from error
            except Exception:
                if signal := await _outstanding(error, cancels):
                    raise signal  # noqa: B904 - the hook's own error stays as its context
                raise
            if (signal := await _outstanding(error, cancels)) is None:
                return yielded
            error = signal
        await _close(flow)
        raise await _outstanding(error, cancels) or MiddlewareError(
            f"{hook} keeps swallowing its own cancellation. Catch Exception, not BaseException."
        )
    finally:
        del error  # its traceback holds this frame: avoid a cycle


async def _outstanding(error: BaseException, cancels: int) -> BaseException | None:
    """After a hook absorbed `error`: the pause or cancellation that must still go on, if any."""
    if isinstance(error, Exception):
        return None
    if isinstance(error, Pause | GeneratorExit):
        return error
    try:
        await checkpoint_if_cancelled()
    except BaseException as cancelled:
        return cancelled
    return error if cancel_requests() > cancels else None


async def _finish(hook: Hook, flow: Flow, answer: Any, response_type: type) -> Any:
    """Let a hook that has answered run to its end. Closing it would roll back its `with`."""
    __tracebackhide__ = True
    if not isinstance(answer, response_type):
        problem = (
            f"yielded {type(answer).__name__}. Yield the request to call the next layer, "
            f"or a {response_type.__name__} to answer."
        )
    else:
        try:
            await flow.asend(answer)
        except StopAsyncIteration:
            return answer
        problem = "yielded again after it had answered. Add a `return` after the answer."
    await _close(flow)
    raise MiddlewareError(f"{hook} {problem}")


async def _close(flow: Flow) -> None:
    with suppress(RuntimeError):  # it yielded even now, and its caller is about to say so
        await flow.aclose()


def _no_response(hook: Hook, swallowed: BaseException | None) -> MiddlewareError:
    if swallowed is None:
        return MiddlewareError(f"{hook} ended before it yielded. Yield the request, or an answer.")
    return MiddlewareError(
        f"{hook} swallowed {type(swallowed).__name__} and ended with no response to pass on. "
        "Raise it again, yield the request again, or yield an answer."
    )


def _handler(hook: Hook, core: Any = None) -> Callable[..., Awaitable[Any]]:
    function = hook.function
    request_type, response_type = hook.types

    async def around(request: Any, inner: Call = core) -> Any:
        __tracebackhide__ = True
        cancels = cancel_requests()
        signal: BaseException | None = None

        async def handler(request: Any) -> Any:
            __tracebackhide__ = True
            nonlocal signal
            if type(request) is not request_type:
                raise MiddlewareError(
                    f"{hook} called its handler with {type(request).__name__}. Pass the request."
                )
            if signal is not None and (again := await _outstanding(signal, cancels)):
                raise again
            try:
                return await inner(request)
            except BaseException as raised:
                error = unwrap(raised)
                if not isinstance(error, Exception) and not isinstance(signal, Pause):
                    signal = error
                reraise(error)

        try:
            response = await function(request, handler)
        except BaseException as raised:
            error = unwrap(raised)
            if signal is not None and isinstance(error, Exception):
                error = await _outstanding(signal, cancels) or error
            reraise(error)
        if signal is not None and (again := await _outstanding(signal, cancels)):
            raise again
        if not isinstance(response, response_type):
            raise MiddlewareError(
                f"{hook} returned {type(response).__name__}. Return what the handler returned, "
                f"or another {response_type.__name__}."
            )
        return response

    return around
