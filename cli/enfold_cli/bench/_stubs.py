"""Cutting an agent off from what is real: models, tools, stores, cache files and the network.

Middleware hold these in any attribute or closure, so they are replaced for the whole process.
That cannot be undone, which is one reason why measuring has processes of its own.
"""

from __future__ import annotations

import gc
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from enfold import (
    Agent,
    AssistantMessage,
    Emit,
    Middleware,
    Model,
    ModelRequest,
    Tool,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    Toolset,
    WrappedModel,
)
from enfold.stores import MemoryStore, Store
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware.caching import Cache


class StubTools(Middleware):
    """Makes stubs of tools. Listed last, it also answers for a real tool that a hook brings in."""

    def __init__(self, result: str) -> None:
        self._result = result
        self._made: dict[Tool, Tool] = {}
        self._own: set[Tool] = set()

    def of(self, items: Iterable[Any]) -> list[Tool]:
        async def function(**arguments: Any) -> str:
            return self._result

        # An agent turns plain functions, and other libraries' tools, into its own.
        listed = Agent(ScriptedModel([]), tools=items).tools
        tools = [one for one in listed if isinstance(one, Tool)]
        for tool in tools:
            if tool not in self._made:
                self._made[tool] = Tool(
                    function,
                    name=tool.name,
                    description=tool.description,
                    parameters={},
                    return_direct=tool.return_direct,
                    idempotent=tool.idempotent,
                    run_alone=tool.run_alone,
                    subagents=tool.subagents,
                )
                # The schema is shown but not enforced: made-up arguments may miss a pattern, and
                # an approval would skip such a call.
                self._made[tool].parameters = tool.parameters
                self._own.add(self._made[tool])
        return [self._made[tool] for tool in tools]

    async def put_into(self, one: Middleware) -> list[Tool]:
        """Replace the tools that a middleware brings. A toolset is opened once, to list them."""
        own = vars(one)["tools"] = self.of(one.tools)
        if not isinstance(one, Toolset):
            return own
        async with asynccontextmanager(one.lifespan)() as real:
            listed = self.of(real)

        async def lifespan() -> AsyncIterator[list[Tool]]:
            yield listed

        vars(one)["lifespan"] = lifespan
        return own + listed

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        tool = request.tool
        safe = tool is not None and tool in self._own and tool.name == request.tool_call.name
        yield request if safe else ToolMessage(self._result)


def replace_models(reply: Callable[[ModelRequest], AssistantMessage]) -> None:
    """Have every model, of any class that exists or is yet to be imported, answer with `reply`."""
    scripted = FunctionModel.generate
    stub = FunctionModel(reply)

    async def generate(self: Model, request: ModelRequest, emit: Emit | None) -> Any:
        return await scripted(stub, request, emit)

    def replace(kind: type[Model]) -> None:
        if not issubclass(kind, WrappedModel):  # A wrapper only passes the call on.
            kind.generate = generate  # type: ignore[method-assign]

    _for_each_subclass(Model, replace)
    for model in _instances(Model):
        vars(model).pop("generate", None)


def replace_stores() -> None:
    """Have every store, of any class, keep its threads in a memory of its own."""
    memories: WeakKeyDictionary[Store, MemoryStore] = WeakKeyDictionary()

    def in_memory(name: str) -> Callable[..., Any]:
        def method(self: Store, *args: Any, **options: Any) -> Any:
            if self not in memories:
                memories[self] = MemoryStore()
            return getattr(memories[self], name)(*args, **options)

        return method

    def replace(kind: type[Store]) -> None:
        if kind is not MemoryStore:
            for name in Store.__abstractmethods__:
                setattr(kind, name, in_memory(name))
            for name in ("__aenter__", "__aexit__"):
                setattr(kind, name, getattr(Store, name))

    _for_each_subclass(Store, replace)


def replace_caches(folder: Path) -> None:
    """Give every cache on disk a file in `folder`."""
    for cache in _instances(Cache):
        if cache.path is not None:
            cache.path = str(folder / f"cache-{id(cache)}.db")


def _for_each_subclass(base: Any, change: Callable[[Any], None]) -> None:
    """Those that are yet to be defined, too."""
    kinds = base.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        change(kind)
    base.__init_subclass__ = classmethod(lambda kind, **options: change(kind))


def _instances(kind: type) -> list[Any]:
    # Not isinstance, which would wake lazy proxies by reading their `__class__`.
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def close_network(on_refusal: Callable[[], object]) -> None:
    """Refuse to look up a host or to connect. This is no sandbox: it covers Python's sockets."""

    def refuse(*args: Any, **options: Any) -> Any:
        on_refusal()
        raise ConnectionRefusedError("enfold bench allows no connection")

    socket.getaddrinfo = refuse
    for method in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, method, refuse)
