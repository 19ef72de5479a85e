"""Any ordinary annotation, as one that msgspec can describe and read.

Most are that already. In the rest, each part that msgspec cannot take is replaced by a stand-in: a
class that says which simpler types to read, and how to make the real value from the result.
"""

from __future__ import annotations

import collections
import os
import re
from collections import abc
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, LiteralString, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import UNSET, Meta, Struct

from .annotations import REQUIRED, WHOLE_KEYS, aliased, parts_of, record_fields
from .pydantic_types import PydanticField, needs_pydantic, read_by

# msgspec reads these, but its schema would not tell a model what to write.
_FORMATS = {datetime: "date-time", time: "time"}
_SAME_AS: dict[Any, Any] = {
    object: Any,
    abc.Hashable: Any,
    LiteralString: str,
    abc.Iterable: list,
    abc.Collection: list,
}
_CONTAINERS = (
    list,
    tuple,
    set,
    frozenset,
    dict,
    abc.Sequence,
    abc.MutableSequence,
    abc.Set,
    abc.MutableSet,
    abc.Mapping,
    abc.MutableMapping,
)
_EMPTY = (list, dict, set, int, float, str, bool)  # Each makes a defaultdict's missing values.
_BUILT_FROM: dict[Any, Any] = {collections.deque: list, collections.OrderedDict: dict}


class StandIn(type):
    """Its value is what `build` makes of the first of `options` that keeps most of the data."""

    options: Sequence[Any] = (Any,)
    build: Callable[[Any], Any] | None = None
    schema: dict[str, Any] | None = None  # in place of that of the options
    field: PydanticField | None = None  # in place of `options` and `build`

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec checks what a hook returns


class Rewriter:
    """Call it with annotations. One that has no JSON form is a `TypeError`."""

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []
        self._named: list[tuple[Any, StandIn]] = []  # these may be recursive

    def __call__(self, kind: Any) -> Any:
        if kind in (str, int, float, bool, Any):
            return kind
        parts = [*parts_of(kind)]
        if needs_pydantic(kind):
            return self.for_pydantic(kind)
        if any(map(needs_pydantic, parts)):
            # pydantic would ignore a `Meta`. Where it cannot take the whole, it gets its own parts.
            if not any(isinstance(part, Meta) for part in parts):
                with suppress(TypeError):
                    return self._as_field(kind, REQUIRED)
        elif not any(map(_is_vague, parts)):
            with suppress(TypeError, RecursionError):
                msgspec.json.schema(kind)
                return kind
        return self._piece_by_piece(kind)

    def for_pydantic(self, kind: Any, default: Any = REQUIRED) -> StandIn:
        try:
            return self._as_field(kind, default)
        except TypeError:  # pydantic takes no Struct, and before Python 3.12 no typing.TypedDict.
            return self._as_field(self._with_own_records(kind), default)

    def _with_own_records(self, kind: Any) -> Any:
        """The annotation, in which pydantic leaves the records that are not its own to enfold."""
        from .typed_json import TypedJSON  # That module imports this one.

        base, args = get_origin(kind), get_args(kind)
        if base is Annotated:
            return Annotated[(self._with_own_records(args[0]), *args[1:])]
        if base in (Union, UnionType, *_CONTAINERS):
            return (Union if base is UnionType else base)[tuple(map(self._with_own_records, args))]
        if needs_pydantic(kind) or record_fields(kind) is None:
            return kind
        made = self._new("Record", options=[own := self(kind)])
        return read_by(TypedJSON(own, self).read, made.__name__)

    def _as_field(self, kind: Any, default: Any) -> StandIn:
        field = PydanticField(kind, default, f"-{len(self.stand_ins)}-pydantic")
        return self._new("Value", field=field, schema=field.schema)

    def _new(self, name: str, **attributes: Any) -> StandIn:
        self.stand_ins.append(made := StandIn(f"{name}-{len(self.stand_ins)}", (), {}))
        for key, value in attributes.items():
            setattr(made, key, value)
        return made

    def _piece_by_piece(self, kind: Any) -> Any:
        base, args = get_origin(kind) or kind, get_args(kind)
        if known := next((made for other, made in self._named if other == kind), None):
            return known
        if base is Annotated:
            return Annotated[(self(args[0]), *args[1:])]
        if base in (Union, UnionType):
            return self._union([one for one in args if one is not msgspec.UnsetType])
        if isinstance(kind, TypeVar):
            return self._union(kind.__constraints__ or [kind.__bound__ or Any])
        if (target := aliased(kind)) is not None:
            self._named.append((kind, made := self._new(base.__name__)))
            made.options = [self(target)]
            return made
        if (fields := record_fields(kind)) is not None:
            return self._record(kind, fields)
        if base is Literal or (isinstance(base, type) and issubclass(base, Enum)):
            return self._choice(args or [*kind])
        if base in _FORMATS:
            return Annotated[base, Meta(extra_json_schema={"format": _FORMATS[base]})]
        if base in _SAME_AS:
            same = _SAME_AS[base]
            return self(list[args] if args and same is list else same)  # type: ignore[valid-type]
        if isinstance(base, type) and (built := self._built(base, args)) is not None:
            return built
        if not args or base not in _CONTAINERS:
            raise TypeError(f"{getattr(base, '__name__', base)} is not a type that JSON can give")
        rewritten = base[tuple(arg if arg is ... else self(arg) for arg in args)]
        return (
            Annotated[rewritten, Meta(extra_json_schema=WHOLE_KEYS)]
            if _is_vague(kind)
            else rewritten
        )

    def _union(self, members: Sequence[Any]) -> Any:
        options = [self(member) for member in members if member is not NoneType]
        one = options[0] if len(options) == 1 else self._new("Union", options=options)
        return Union[one, None] if NoneType in members else one  # noqa: UP007

    def _record(self, kind: Any, fields: dict[str, tuple[Any, Any]]) -> StandIn:
        """It is read as a Struct with the same fields, which leaves its defaults to the class."""
        cls = get_origin(kind) or kind
        self._named.append((kind, made := self._new(cls.__name__, build=partial(_construct, cls))))
        described = [
            (name, self(hint)) if default is REQUIRED else (name, self(hint), _shown(default))
            for name, (hint, default) in fields.items()
        ]
        options: dict[str, Any] = {"array_like": issubclass(cls, tuple)}
        if issubclass(cls, Struct):
            same = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
            options = {name: getattr(cls.__struct_config__, name) for name in same}
            options["rename"] = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__))  # noqa: B905
        is_own_doc = cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}(")
        options |= {"kw_only": True, "namespace": {"__doc__": cls.__doc__ if is_own_doc else None}}
        made.options = [msgspec.defstruct(f"{made.__name__}-fields", described, **options)]
        return made

    def _choice(self, choices: Sequence[Any]) -> StandIn:
        values = msgspec.json.decode(msgspec.json.encode(choices))

        def choose(data: Any) -> Any:
            for value, choice in zip(values, choices, strict=True):
                if value == data and isinstance(value, bool) == isinstance(data, bool):
                    return choice
            raise ValueError(f"Expected one of {msgspec.json.encode(values).decode()}")

        return self._new("Choice", build=choose, schema={"enum": values})

    def _built(self, cls: type, args: tuple[Any, ...]) -> StandIn | None:
        """A class whose constructor takes a string, a number, a list or a dict."""
        from pathlib import Path, PurePath

        if cls is os.PathLike:
            cls = Path
        source, build = _BUILT_FROM.get(cls), cls
        if source is not None:
            source = source[args] if args else source
        elif cls is collections.defaultdict:
            empty = args and (get_origin(args[1]) or args[1])
            source = dict[args] if args else dict  # type: ignore[valid-type, misc]
            build = partial(cls, empty if empty in _EMPTY else None)  # type: ignore[assignment]
        elif cls is collections.Counter:
            source = dict[(*(args or [str]), int)]  # type: ignore[misc]
        elif cls is re.Pattern:
            source, build = _text("regex"), re.compile  # type: ignore[assignment]
        elif cls.__module__ in ("ipaddress", "zoneinfo"):
            source = _text(cls.__name__.removesuffix("Address").lower())
        elif issubclass(cls, PurePath):
            source = str
        else:
            source = next((simple for simple in (str, int, float) if issubclass(cls, simple)), None)
        if source is None:
            return None
        return self._new(cls.__name__, options=[self(source)], build=build)


def _is_vague(part: Any) -> bool:
    """Whether msgspec would refuse some JSON that its own schema for this type allows."""
    if get_origin(part) in (Union, UnionType):
        # It gives a whole number only to the member for ints, even if that one has limits.
        members = get_args(part)
        bare = [get_args(one)[0] if get_origin(one) is Annotated else one for one in members]
        return float in bare and any(one not in (float, int, str, NoneType) for one in members)
    if get_origin(part) in (dict, abc.Mapping, abc.MutableMapping):
        return get_args(part)[:1] == (int,)
    return isinstance(part, type) and part in _FORMATS


def _text(format: str) -> Any:
    return Annotated[str, Meta(extra_json_schema={"format": format})]


def _shown(default: Any) -> Any:
    return default if type(default) in (str, int, float, bool, NoneType) else UNSET


def _construct(cls: type, read: Struct) -> Any:
    return cls(**{k: v for k, v in msgspec.structs.asdict(read).items() if v is not UNSET})
