"""`Threads` and `Actors` with methods that block, and that keep their signatures."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..actors import Actors
from ..actors._turn_events import TurnEvents
from ..threads import Threads
from .host import Host
from .stream import BlockingStream

P = ParamSpec("P")
T = TypeVar("T")


class _View:
    def __init__(self, find_host: Callable[[], Host], target: Any) -> None:
        self._find_host, self._target = find_host, target


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_View, P], T]:
    @wraps(method)
    def call(view: _View, /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound = getattr(view._target, method.__name__)
        result: T = view._find_host().call(partial(bound, *args, **kwargs))
        return result

    return call


def _streaming(
    method: Callable[Concatenate[Any, P], TurnEvents[Any]],
) -> Callable[Concatenate[_View, P], BlockingStream[Any]]:
    @wraps(method)
    def stream(view: _View, /, *args: P.args, **kwargs: P.kwargs) -> BlockingStream[Any]:
        bound = getattr(view._target, method.__name__)
        return BlockingStream(view._find_host, partial(bound, *args, **kwargs))

    return stream


class BlockingThreads(_View):
    """The methods of `Threads`."""

    get = _blocking(Threads.get)
    list = _blocking(Threads.list)
    update = _blocking(Threads.update)
    originals = _blocking(Threads.originals)
    fork = _blocking(Threads.fork)
    rewind = _blocking(Threads.rewind)
    prune = _blocking(Threads.prune)
    delete = _blocking(Threads.delete)
    mail = _blocking(Threads.mail)
    timers = _blocking(Threads.timers)
    cancel = _blocking(Threads.cancel)


class BlockingActors(_View):
    """The methods of `Actors`."""

    tell = _blocking(Actors[Any].tell)
    ask = _blocking(Actors[Any].ask)
    resume = _blocking(Actors[Any].resume)
    result = _blocking(Actors[Any].result)
    cancel = _blocking(Actors[Any].cancel)
    retry = _blocking(Actors[Any].retry)
    timers = _blocking(Actors[Any].timers)
    drain = _blocking(Actors[Any].drain)
    stream = _streaming(Actors[Any].stream)
    stream_resume = _streaming(Actors[Any].stream_resume)
    attach = _streaming(Actors[Any].attach)
