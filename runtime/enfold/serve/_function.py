"""A typed async function as the target of LangServe's routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .._api.arguments import Arguments, type_hints
from .._support.introspection import is_async
from .._values.typed_json import json_schema
from ._errors import Refusal
from ._routing import Caller
from ._target import Configurable, Target


class FunctionTarget(Target[dict[str, Any]]):
    """The input is the value of a lone parameter, or else an object of the arguments by name."""

    def __init__(self, function: Callable[..., Awaitable[Any]], *, takes_context: bool) -> None:
        if not callable(function) or not is_async(function):
            raise TypeError(
                f"Serve an Agent or an `async def` function that returns: {function!r}."
            )
        self._function, self._takes_context = function, takes_context
        self.name = getattr(function, "__name__", "function")
        try:
            signed = partial(function, context=None) if takes_context else function
            self._arguments = Arguments(signed, checked=True)
        except ValueError:
            raise TypeError(f"Give {self.name} a parameter `context`, for the context.") from None
        if self._arguments.run_parameter:
            raise TypeError(f"{self.name} takes a Run, but a served function is not in one.")
        self.input_schema = schema = self._arguments.schema({})
        self._lone = next(iter(schema["properties"])) if len(schema["properties"]) == 1 else None
        if self._lone:
            definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
            self.input_schema = schema["properties"][self._lone] | definitions
        self.output_schema = json_schema(type_hints(function).get("return", Any))

    async def prepare(
        self, caller: Caller, input: Any, config: Configurable, idempotency_key: str | None
    ) -> dict[str, Any]:
        try:
            arguments = self._arguments.validate({self._lone: input} if self._lone else input)
        except ValueError as error:
            raise Refusal(422, f"The input does not fit: {str(error)[:500]}") from None
        return arguments | {"context": caller.context} if self._takes_context else arguments

    async def invoke(self, arguments: dict[str, Any]) -> Any:
        return await self._function(**arguments)
