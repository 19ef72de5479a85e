"""A function's signature as a JSON Schema, and a model's arguments as that function's."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec

from .._support.introspection import locate
from .._values.schema import convert, json_schema
from .run import Run

_EMPTY = inspect.Parameter.empty


def type_hints(function: Any) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    try:
        written = getattr(function, "__annotations__", {})
        plain = {name: _without_context_type(hint) for name, hint in written.items()}
        holder = SimpleNamespace(__annotations__=plain, __wrapped__=function)
        return get_type_hints(holder, localns={"Run": Run}, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"An annotation of {function.__name__} ({locate(function)}) cannot be resolved: "
            f"{error}. Define or import that type at the top level of its module."
        ) from None


def _is_run(hint: Any) -> bool:
    """Whether it is `Run` or `Run[Context]`, perhaps with `| None`."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [get_origin(one) or one for one in options if one is not NoneType] == [Run]


def _without_context_type(hint: Any) -> Any:
    """Only a type checker reads the `Context` of `Run[Context]`, so it need not be imported."""
    if isinstance(hint, str):
        return re.sub(r"\bRun\[[^][]*\]", "Run", hint)
    return Run if _is_run(hint) else hint


class Arguments:
    """The parameters that a model fills in. `run_parameter` names the one that gets the run."""

    def __init__(self, function: Callable[..., Any], *, checked: bool) -> None:
        hints = type_hints(function)
        bound = function.keywords if isinstance(function, partial) else {}
        self.run_parameter: str | None = None
        self.fields: dict[str, tuple[Any, Any]] = {}
        self._kind: Any = None
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, Any)
            if _is_run(hint) or (name == "run" and name not in hints):
                self.run_parameter = name
            elif not checked or name == "self" or name in bound:
                continue
            elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self.fields[name] = (hint, parameter.default)
            else:
                raise TypeError(
                    f"The tool at {locate(function)} takes `{parameter}`, which a model cannot "
                    "fill in by name. Give it named parameters."
                )
        if checked:
            try:
                model = _pydantic_model(self.fields)
                self._kind = model or _struct(self.fields)
                self._as_dict: Callable[[Any], Any] = dict if model else msgspec.structs.asdict
                self._schema = json_schema(self._kind)
            except TypeError as error:
                raise TypeError(
                    f"The arguments of the tool at {locate(function)} have no JSON form: {error}. "
                    "Use JSON's types, Structs, dataclasses, TypedDicts or pydantic models."
                ) from None

    def schema(self, notes: Mapping[str, str]) -> dict[str, Any]:
        for name, part in self._schema["properties"].items():
            hint = self.fields.get(name, (Any,))[0]
            extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
            note = next((extra for extra in extras if isinstance(extra, str)), notes.get(name))
            if note:
                part["description"] = note
        return self._schema

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        if self._kind is None:
            return dict(args)
        found: dict[str, Any] = self._as_dict(convert(args, self._kind))
        return found


def _struct(fields: Mapping[str, tuple[Any, Any]]) -> type:
    def field(name: str, hint: Any, default: Any) -> Any:
        if default is _EMPTY:
            return name, hint
        if default is None:  # `x: int = None` is common, and models like to send the null
            return name, hint | None, None
        if isinstance(default, str | int | float):
            return name, hint, default
        return name, hint, msgspec.field(default_factory=lambda: default)

    described = [field(name, *rest) for name, rest in fields.items()]
    return msgspec.defstruct("Arguments", described, kw_only=True, forbid_unknown_fields=True)


def _pydantic_model(fields: Mapping[str, tuple[Any, Any]]) -> Any:
    """msgspec would ignore the bounds in a `pydantic.Field`, so pydantic checks such tools."""
    if (module := sys.modules.get("pydantic.fields")) is None or not any(
        isinstance(item, module.FieldInfo)
        for hint, default in fields.values()
        for item in (default, *get_args(hint))
    ):
        return None
    described = {n: (hint, ... if d is _EMPTY else d) for n, (hint, d) in fields.items()}
    create = sys.modules["pydantic"].create_model
    return create("Arguments", __config__={"extra": "forbid"}, **described)
