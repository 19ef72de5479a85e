"""A run's state: read-only snapshots, and the schemas that declare its keys."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import (
    Annotated,
    Any,
    ClassVar,
    NoReturn,
    NotRequired,
    Required,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from ..errors import MiddlewareError, StateError
from ..messages import Message
from .pydantic_types import is_pydantic
from .schema import convert, to_json

T = TypeVar("T")

SPECIAL_KEYS = ("messages", "append", "jump_to")


def _read_only(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise StateError(
        "The state and its messages are read-only. Return a dict of changes from a node hook, "
        'or call run.update(...); the key "append" adds messages. To change one model call, '
        "use request.replace(messages=[...])."
    )


class State(dict[str, Any]):
    """A read-only snapshot of a run's state. "messages" is the history.

    An update makes a new snapshot.
    """

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _read_only
    clear = pop = popitem = setdefault = update = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (dict(self),)


class _Nothing(State):
    __hash__ = object.__hash__  # type: ignore[assignment]  # a dataclass asks that of a default


# An empty, read-only dict that all runs share: each of their own would hasten the next collection.
NOTHING: Any = _Nothing()


class ReadOnlyList(list[T]):
    """A list that many hold. Its copies are plain lists."""

    __slots__ = ()

    def _refuse(self) -> NoReturn:
        raise NotImplementedError

    def _change(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse()

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _change
    append = clear = extend = insert = pop = remove = reverse = sort = _change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class History(ReadOnlyList[Message]):
    __slots__ = ()
    _refuse = _read_only


class StateSchema:
    """The declared keys of all of an agent's middleware."""

    def __init__(self, schemas: Iterable[type]) -> None:
        self.defaults: dict[str, Callable[[], Any]] = {}
        self.reducers: dict[str, Callable[[Any, Any], Any]] = {}
        self._types: dict[str, Any] = {}
        owners: dict[str, tuple[type, Any]] = {}
        for schema in dict.fromkeys(schemas):
            for key, hint in get_type_hints(schema, include_extras=True).items():
                if key in SPECIAL_KEYS or get_origin(hint) is ClassVar:
                    continue
                declared = kind, reducer = _split(hint)
                first, earlier = owners.setdefault(key, (schema, declared))
                if earlier != declared:
                    raise MiddlewareError(
                        f"{first.__name__} and {schema.__name__} declare the state key {key!r} "
                        "with different types or reducers. Rename one, or declare them alike."
                    )
                self._types[key] = kind
                if reducer:
                    self.reducers[key] = reducer
                if default := _default(schema, key):
                    self.defaults.setdefault(key, default)

    def dump(self, key: str, value: Any, *, change: bool = False) -> bytes:
        """The JSON of a value, which must come back equal. A `change` is input to a reducer."""
        try:
            data = to_json(value)
            if self._revive(key, msgspec.json.decode(data), change) == value:
                return data
            problem = "it would not come back from JSON as it is"
        except (TypeError, ValueError, RecursionError) as error:
            problem = str(error)
        raise StateError(
            f"The state key {key!r} cannot be stored: {problem}. Use JSON's own types, declare "
            "the key's type in a state_schema, or keep the value in run.locals or the context."
        )

    def load(self, key: str, data: Any, *, change: bool = False) -> Any:
        try:
            return self._revive(key, data, change)
        except (TypeError, ValueError) as error:
            raise StateError(
                f"The stored state key {key!r} does not fit its declared type: {error}. "
                "Widen the type in the state_schema, or rename the key."
            ) from None

    def _revive(self, key: str, data: Any, change: bool) -> Any:
        if key not in self._types:
            return data
        try:
            return convert(data, self._types[key])
        except ValueError:
            if change and key in self.reducers:  # a reducer may take another type than it gives
                return data
            raise


def _split(hint: Any) -> tuple[Any, Any]:
    """A field's type, and the reducer in its `Annotated`, if it has one."""
    reducer = None
    while get_origin(hint) in (Annotated, Required, NotRequired):
        hint, *extras = get_args(hint)
        reducer = next(filter(callable, extras), reducer)
    return hint, reducer


def _default(schema: Any, key: str) -> Callable[[], Any] | None:
    """What makes a fresh default for each run."""
    if is_pydantic(schema):
        info = schema.model_fields.get(key)
        if info is None or info.is_required():
            return None
        return partial(info.get_default, call_default_factory=True)
    fields: Iterable[Any] = ()
    if issubclass(schema, msgspec.Struct):
        fields = msgspec.structs.fields(schema)
    elif dataclasses.is_dataclass(schema):
        fields = dataclasses.fields(schema)
    missing = (msgspec.NODEFAULT, dataclasses.MISSING)
    for field in fields:
        if field.name == key:
            if field.default_factory not in missing:
                return field.default_factory  # type: ignore[no-any-return]
            return None if field.default in missing else partial(copy.deepcopy, field.default)
    for base in schema.__mro__:
        if base is not dict and key in vars(base):
            return partial(copy.deepcopy, vars(base)[key])
    return None
