"""Pickling for workers, with the classes and functions of a script or a notebook.

A worker cannot import those, so cloudpickle sends their definitions. This adds what that lacks:
Structs, annotations that are strings, and results that come back as the caller's own classes.
"""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MemberDescriptorType, new_class
from typing import Any, get_type_hints

import cloudpickle  # type: ignore[import-untyped,unused-ignore]
import msgspec

from ..errors import AuthError
from ..models._common.keys import EnvironmentKey, Key, key_from_environment
from ..models._profiles import Traits
from ._items import BatchError

_STRUCT_OPTIONS = (
    *("tag", "tag_field", "frozen", "eq", "order", "gc", "weakref", "dict", "cache_hash"),
    *("omit_defaults", "forbid_unknown_fields", "array_like", "repr_omit_defaults"),
)


class Codec:
    """Pickles for one batch. The classes that came with its set-up travel as numbers."""

    def __init__(self, classes: Sequence[type] = ()) -> None:
        self._classes = classes
        self._numbers = {id(one): number for number, one in enumerate(classes)}

    @classmethod
    def dump_setup(cls, setup: Any) -> tuple[bytes, Codec]:
        pickler = _Pickler(file := io.BytesIO(), {})
        pickler.dump(setup)
        # The second pickle refers to the objects of the first.
        pickler.dump(classes := pickler.defined.copy())
        return file.getvalue(), cls(classes)

    @classmethod
    def load_setup(cls, data: bytes) -> tuple[Any, Codec]:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        return unpickler.load(), cls(unpickler.load())

    def dumps(self, value: Any) -> bytes:
        _Pickler(file := io.BytesIO(), self._numbers).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self._classes
        return unpickler.load()

    def portable(self, error: BaseException) -> Exception:
        """The error if it survives pickling, or else its words; with its traceback as a note."""
        copy: Exception = BatchError(f"{type(error).__name__}: {error}")
        with suppress(Exception):
            loaded = self.loads(self.dumps(error))
            if isinstance(loaded, Exception) and str(loaded) == str(error):
                copy = loaded
        copy.add_note("On the worker:\n" + "".join(traceback.format_exception(error)).rstrip())
        return copy


def _numbered_class(number: int) -> type:
    raise pickle.UnpicklingError("Only the batch that made this pickle can read it.")


class _Unpickler(pickle.Unpickler):
    classes: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _numbered_class.__name__):
            return self.classes.__getitem__
        return super().find_class(module, name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self._numbers = numbers
        self.defined: list[type] = []  # The classes whose definitions were sent.

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return _numbered_class, (self._numbers[id(value)],)
        if isinstance(value, EnvironmentKey):
            return _own_key, (value.traits,)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:  # The worker can import it.
            return reduced
        if isinstance(value, type):
            self.defined.append(value)
            if issubclass(value, msgspec.Struct):
                reduced = _reduce_struct(value)
        make, args, state, *_, set_state = reduced
        if isinstance(value, type) and isinstance(state, tuple):
            state[0].pop("__msgspec_cache__", None)  # msgspec leaves this on a class it has used.
        return make, args, (set_state, state, _annotations(value)), None, None, _complete


def _own_key(traits: Traits) -> Key:
    """A worker without the key stops the batch at once, rather than failing row after row."""
    if (key := key_from_environment(traits)) is None:
        raise AuthError(
            "A key from the environment is not sent to workers, and this one has none. Set "
            f"{' or '.join(traits.key_variables)} there, or pass api_key= to send yours."
        )
    return key


def _annotations(value: Any) -> dict[str, Any]:
    """Its own annotations, evaluated here: on a worker, the names in them would be unknown."""
    with suppress(Exception):  # One that fails here is not needed, or fails without Dask too.
        if own := value.__annotations__:
            hints = get_type_hints(value, include_extras=True)
            return {name: hints[name] for name in own}
    return {}


def _complete(value: Any, given: tuple[Callable[..., Any], Any, dict[str, Any]]) -> None:
    set_state, state, annotations = given
    set_state(value, state)
    if annotations:
        value.__annotations__ = annotations


def _reduce_struct(kind: type[msgspec.Struct]) -> tuple[Any, ...]:
    """A Struct's fields are fixed when it is made. Their types follow, as they may refer to it."""
    own = [
        (one.name, one.encode_name, one.default, one.default_factory)
        for one in msgspec.structs.fields(kind)
        if one.name in kind.__annotations__
    ]
    options = {name: getattr(kind.__struct_config__, name) for name in _STRUCT_OPTIONS}
    options["kw_only"] = any(name not in kind.__match_args__ for name, *_ in own)
    attributes = {
        name: value
        for name, value in vars(kind).items()
        if not isinstance(value, MemberDescriptorType)
        and not name.startswith(("__struct_", "__msgspec_", "__slots__", "__dict__", "__weakref__"))
    }
    bases = vars(kind).get("__orig_bases__", kind.__bases__)
    args = kind.__name__, bases, own, options, "__post_init__" in attributes
    return _new_struct, args, attributes, None, None, _set_attributes


def _new_struct(
    name: str,
    bases: tuple[Any, ...],
    fields: list[tuple[Any, ...]],
    options: dict[str, Any],
    has_post_init: bool,
) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        namespace["__annotations__"] = {field: Any for field, *_ in fields}
        for field, encoded, default, factory in fields:
            namespace[field] = msgspec.field(name=encoded, default=default, default_factory=factory)  # type: ignore[call-overload]
        if has_post_init:  # msgspec takes this method now, and the real one has yet to arrive.
            namespace["__post_init__"] = lambda self: kind.__post_init__(self)

    kind: Any = new_class(name, bases, options, fill)
    return kind  # type: ignore[no-any-return]


def _set_attributes(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(kind, name, value)
