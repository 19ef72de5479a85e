"""Tools: functions that a model may call."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from .._support.introspection import is_async, is_flow, locate, underlying
from .._values import docstrings as _docstrings
from .._values.coercion import Coercer
from .._values.schema import SchemaCheck
from .arguments import Arguments
from .middleware import Middleware
from .run import AgentSettings

logger = logging.getLogger("enfold.tools")

# A tool is generic in its whole function, with no bound. With a ParamSpec or a bound, mypy would
# take a list of different tools for a list of `object`.
Function_co = TypeVar("Function_co", covariant=True, default=Any)
F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")
Owner = TypeVar("Owner")


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: dict[str, Any] | None
    return_direct: bool
    idempotent: bool
    run_alone: bool
    delegates: bool
    subagents: Sequence[AgentSettings]


class Tool(Generic[Function_co]):
    """A function with the name, description and JSON Schema that a model sees.

    A sync function runs in a thread. A parameter annotated `Run` gets the run.

    Args:
        name: In place of the function's name.
        description: In place of the function's docstring.
        parameters: A JSON Schema in place of the derived one. Arguments that fit it arrive as plain
            data.
        return_direct: The result is the run's output, if every call of that reply is to such a tool
            and succeeds.
        idempotent: A call whose outcome a crash left unknown may run again.
        run_alone: No other call of the same reply overlaps it, and later ones see its updates.
        delegates: The function does nothing but call `as_tool` tools, so after a crash it is called
            again, and its subagents go on where they were.
        subagents: The agents that the function runs, so that a control may name their tools.
    """

    def __init__(
        self: Tool[F],
        function: F,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        return_direct: bool = False,
        idempotent: bool = False,
        run_alone: bool = False,
        delegates: bool = False,
        subagents: Sequence[AgentSettings] = (),
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{function!r} is not a function, so it cannot be a tool.")
        if is_flow(function) or inspect.isgeneratorfunction(underlying(function)):
            raise TypeError(
                f"The tool at {locate(function)} yields. Return its result, and report progress "
                "with `await run.emit(...)`."
            )
        source = function.func if isinstance(function, partial) else function
        self.function: Callable[..., Any] = function
        self.original: Callable[..., Any] = function
        """The user's own function, even where `with_middleware` has wrapped it."""
        self.name = name or str(getattr(source, "__name__", type(source).__name__))
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ValueError(
                f"Providers refuse the tool name {self.name!r} ({locate(function)}). "
                "Pass name= with up to 64 ASCII letters, digits, _ or -."
            )
        self._arguments = Arguments(function, checked=parameters is None)
        prose, notes = _docstrings.parse(inspect.getdoc(source) or "", self._arguments.fields)
        self.description = prose if description is None else description
        self.parameters = self._arguments.schema(notes) if parameters is None else parameters
        self._check = self._compile(parameters) if parameters else None
        self.run_parameter = self._arguments.run_parameter
        self.return_direct = return_direct
        self.idempotent = idempotent
        self.run_alone = run_alone
        self.delegates = delegates
        self.subagents = tuple(subagents)
        self.is_async = is_async(function)
        self._options = _Options(
            name=self.name,
            description=description,
            parameters=parameters,
            return_direct=return_direct,
            idempotent=idempotent,
            run_alone=run_alone,
            delegates=delegates,
            subagents=self.subagents,
        )

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def __call__(self: Tool[Callable[P, R]], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself, with no checks and no hooks."""
        result: R = self.function(*args, **kwargs)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.function,)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Tool[Callable[Concatenate[Owner, P], R]], instance: Owner, owner: type | None = None
    ) -> Tool[Callable[P, R]]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        """`@tool` on a method gives each instance its own tool."""
        if instance is None or "self" not in inspect.signature(self.function).parameters:
            return self
        return type(self)(self.function.__get__(instance), **self._options)

    def replace(self, **options: Unpack[_Options]) -> Self:
        """The same function with some options changed."""
        function: Any = self.function
        return type(self)(function, **(self._options | options))

    def coerce(self, args: dict[str, Any]) -> dict[str, Any]:
        """A model's arguments as it plainly meant them. Nothing is converted with a loss.

        | the schema wants | taken | refused |
        | --- | --- | --- |
        | an integer | `3.0`, `"3"` | `3.5`, `"007"`, a float from 2⁵³ up |
        | a number, a boolean or null | `"2.5"`, `"true"`, `"null"` | `"1,000"`, `"yes"` |
        | a list or an object | its JSON in a string | `"a, b"`, a lone item |
        """
        meant: dict[str, Any] = self._coercer(args)
        return meant

    @cached_property
    def _coercer(self) -> Coercer:
        return Coercer(self.parameters)

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """A model's arguments as the function takes them. Invalid ones raise `ValueError`."""
        try:
            return self._validate(args)
        except ValueError:
            if (meant := self.coerce(args)) is args:
                raise
        return self._validate(meant)

    def _validate(self, args: dict[str, Any]) -> dict[str, Any]:
        if self._check is not None:
            self._check(args)
        return self._arguments.validate(args)

    def _compile(self, parameters: dict[str, Any]) -> Callable[[Any], None]:
        return SchemaCheck(parameters, f"the tool {self.name}")


class ForeignTool(Tool):
    """A tool whose schema the user did not write, such as one from an MCP server.

    The schema is compiled at the first call. If it cannot be, the tool still works, and whatever
    is behind it has to check the arguments.
    """

    def _compile(self, parameters: dict[str, Any]) -> Callable[[Any], None]:
        return lambda args: self._late_check(args)

    @cached_property
    def _late_check(self) -> Callable[[Any], None]:
        try:
            return super()._compile(self.parameters)
        except ValueError as error:
            logger.warning("%s Its arguments are passed on as they are.", error)
            return lambda args: None


class ChangingTools:
    """What a toolset yields if its tools may change. Runs read them anew for each model call."""

    def __init__(self) -> None:
        self.first: Sequence[Tool] | None = None
        self._current: Sequence[Tool] = ()

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._current)

    def replace(self, tools: Sequence[Tool]) -> None:
        self._current = tools
        if self.first is None:
            self.first = tools


class Toolset(Middleware):
    """Tools that exist only while something is open, such as a connection to their server.

    Define `lifespan` to yield the list of them, and pass the instance among an agent's `tools`.
    """


@overload
def tool(function: F, /, **options: Unpack[_Options]) -> Tool[F]: ...
@overload
def tool(function: str | None = None, /, **options: Unpack[_Options]) -> Callable[[F], Tool[F]]: ...
def tool(function: Any = None, /, **options: Unpack[_Options]) -> Any:
    """Make a `Tool`: use it bare, with a name, or with the options of `Tool`."""
    if isinstance(function, str):
        function, options["name"] = None, function
    return partial(Tool, **options) if function is None else Tool(function, **options)
