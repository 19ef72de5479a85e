"""A function's signature as a JSON Schema, and a model's arguments as that function's."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec

from .._support.introspection import locate
from .._values.pydantic_types import needs_pydantic
from .._values.stand_ins import Rewriter
from .._values.typed_json import TypedJSON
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
        self._type: TypedJSON | None = None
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
                self._type = _read_as_struct(self.fields)
                self._schema = self._type.schema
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
        if self._type is None:
            return dict(args)
        return msgspec.structs.asdict(self._type.read(args))


def _read_as_struct(fields: Mapping[str, tuple[Any, Any]]) -> TypedJSON:
    rewriter = Rewriter()
    described = [(name, *_field(rewriter, *rest)) for name, rest in fields.items()]
    kind = msgspec.defstruct("Arguments", described, kw_only=True, forbid_unknown_fields=True)
    return TypedJSON(kind, rewriter)


def _field(rewriter: Rewriter, hint: Any, default: Any) -> tuple[Any, Any]:
    if default is None:  # `x: int = None` is common, and models like to send the null
        hint = _or_none(hint)
    if needs_pydantic(hint) or _is_pydantic_field(default):  # a `Field` may have the default
        kind = rewriter.for_pydantic(hint, default)
        assert kind.field is not None
        factory = msgspec.NODEFAULT if kind.field.is_required else kind.field.default
        return kind, msgspec.field(default_factory=factory, name=kind.field.alias)  # type: ignore[arg-type]
    if default is _EMPTY:
        return rewriter(hint), msgspec.field()
    if isinstance(default, str | int | float | None):
        return rewriter(hint), default
    return rewriter(hint), msgspec.field(default_factory=lambda: default)


def _or_none(hint: Any) -> Any:
    """A pydantic `Field` stays outermost, since only there can it give an alias."""
    if get_origin(hint) is Annotated and all(map(_is_pydantic_field, hint.__metadata__)):
        return Annotated[(_or_none(hint.__origin__), *hint.__metadata__)]
    return Union[hint, None]  # noqa: UP007 (not every annotation has `|`)


def _is_pydantic_field(value: Any) -> bool:
    return type(value).__name__ == "FieldInfo" and needs_pydantic(value)
