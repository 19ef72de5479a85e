"""Looking inside type annotations."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

REQUIRED = inspect.Parameter.empty
# What the schema of a dict with int keys must say. Neither msgspec nor pydantic says it.
WHOLE_KEYS = {"propertyNames": {"pattern": "^(0|-?[1-9][0-9]*)$"}}


def aliased(kind: Any) -> Any:
    """What a `NewType` or a `type` statement stands for; None for any other annotation."""
    base = get_origin(kind) or kind
    if type(base).__name__ == "TypeAliasType":
        given = dict(zip(base.__type_params__, get_args(kind), strict=False))
        return _filled(base.__value__, given)
    return getattr(kind, "__supertype__", None)


def is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__required_keys__")


def record_fields(kind: Any) -> dict[str, tuple[Any, Any]] | None:
    """The type and default of each field of a Struct, dataclass or the like; else None."""
    cls = get_origin(kind) or kind
    if not isinstance(cls, type):
        return None
    is_record = issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls)
    marks = ("__attrs_attrs__", "_field_defaults", "__required_keys__")
    if not is_record and not any(hasattr(cls, mark) for mark in marks):
        return None
    hints = get_type_hints(cls, include_extras=True)
    if is_typed_dict(cls):
        needed = cls.__required_keys__  # type: ignore[attr-defined]
        fields = {name: _item(hint, name in needed) for name, hint in hints.items()}
    else:
        parameters = inspect.signature(cls).parameters.values()
        fields = {
            p.name: (_without_init_var(hints.get(p.name, Any)), p.default) for p in parameters
        }
    given = _type_arguments(kind)
    return {name: (_filled(hint, given), default) for name, (hint, default) in fields.items()}


def parts_of(kind: Any, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """An annotation, and all that it is made of: arguments, metadata and the types of fields."""
    seen = {} if seen is None else seen
    if id(kind) in seen or (get_origin(kind) and any(kind == other for other in seen.values())):
        return
    seen[id(kind)] = kind
    yield kind
    if get_origin(kind) is Annotated:
        yield from kind.__metadata__
        inner = [kind.__origin__]
    elif (target := aliased(kind)) is not None:
        inner = [target]
    elif not hasattr(kind, "__pydantic_fields__") and (fields := record_fields(kind)):
        inner = [hint for hint, _ in fields.values()]
    else:
        inner = [] if get_origin(kind) is Literal else [*get_args(kind)]
    for part in inner:
        yield from parts_of(part, seen)


def _item(hint: Any, is_required: bool) -> tuple[Any, Any]:
    """A TypedDict's item. The class's own list of required keys misses postponed annotations."""
    mark = getattr(get_origin(hint), "_name", None)
    if mark in ("Required", "NotRequired", "ReadOnly"):
        return _item(get_args(hint)[0], is_required if mark == "ReadOnly" else mark == "Required")
    return hint, REQUIRED if is_required else msgspec.UNSET


def _without_init_var(hint: Any) -> Any:
    return hint.type if isinstance(hint, dataclasses.InitVar) else hint


def _type_arguments(kind: Any) -> dict[Any, Any]:
    """The values of a generic class's type variables, and of those of its bases."""
    cls = get_origin(kind) or kind
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    bases = [_type_arguments(base) for base in getattr(cls, "__orig_bases__", ())]
    return {name: _filled(hint, given) for base in bases for name, hint in base.items()} | given


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(one, one) for one in variables)] if variables and given else hint
