"""Digests that are the same only for the same value, or for the same function.

Neither `==`, `repr` nor JSON will do: 1 == True, a repr or a dump may hide fields, and a value
that is kept for comparing may be changed later.
"""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import weakref
from contextlib import suppress
from datetime import tzinfo
from enum import Enum
from hashlib import sha256
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

_DEEPEST = 64
_PLAIN = frozenset((str, int, float, bool, type(None)))
_TOKENS: dict[int, bytes] = {}


class Fingerprints:
    """Digests of all that values hold, with their types.

    `comparable` turns false at a part that has no value to compare, such as a connection, or
    after `most` parts. `portable` turns false at a part that only this process knows.
    With `records`, a dataclass counts as a value even if it compares by identity.
    """

    def __init__(self, *, most: float = math.inf, records: bool = False) -> None:
        self.comparable = self.portable = True
        self._room, self._records = most, records
        # Each value is held, so that its id is not reused while the digest is being made.
        self._seen: dict[int, tuple[object, bytes | None]] = {}

    def of(self, value: Any, depth: int = 0) -> bytes:
        self._room -= 1
        if (digest := _of_scalar(value)) is not None:
            return digest
        if id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value, None
            parts = self._parts(value, depth + 1)
            self._seen[id(value)] = value, joined(self._name(type(value)), *parts)
        if (digest := self._seen.get(id(value), (None, None))[1]) is None:
            self.comparable = False  # it holds itself, or is nested too deep
        return digest or b""

    def _parts(self, value: Any, depth: int) -> list[bytes]:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict, MappingProxyType):
            if len(value) > self._room:
                self.comparable = False
                return []
            if (text := _flat_text(value)) is not None:
                self._room -= len(value)
                return [text]
            if kind in (dict, MappingProxyType):
                pairs = [*value.items()]
                return sorted(self.of(key, depth) + self.of(item, depth) for key, item in pairs)
            parts = [self.of(item, depth) for item in [*value]]
            return parts if kind in (list, tuple) else sorted(parts)
        if isinstance(value, type):
            return [self._name(value)]
        if (contents := self._contents(value)) is not None:
            return [self.of(item, depth) for item in contents]
        self.comparable = False
        return [self.of(_labels(value), depth)]

    def _contents(self, value: Any) -> list[Any] | None:
        if isinstance(value, Enum):
            return [value.name, value.value]
        if isinstance(value, PurePath):  # its attributes are caches, which fill as it is used
            return [str(value)]
        if isinstance(value, memoryview):
            return [value.tobytes()]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        kind: Any = type(value)
        is_record = self._records and dataclasses.is_dataclass(kind)
        if kind.__eq__ is object.__eq__ and not (is_record or isinstance(value, tzinfo)):
            return None
        try:
            # This is what `copy` builds an equal value from. A class may leave attributes out.
            if isinstance(recipe := value.__reduce_ex__(4), str):
                return [recipe]
            _, args, state, items, pairs = [*recipe, None, None, None][:5]
            return [args, state, [*(items or ())], [*(pairs or ())], object.__getstate__(value)]
        except Exception:  # whatever it raises, the value cannot be taken apart
            return None

    def _name(self, kind: type) -> bytes:
        name = kind.__module__, kind.__qualname__
        if kind.__module__ == "builtins" or _look_up(*name) is kind:
            return ":".join(name).encode()
        self.portable = False
        return token(kind)


def joined(*parts: bytes) -> bytes:
    return sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()


def token(owner: object) -> bytes:
    """Random bytes that identify one object. Unlike its id, they are never reused for another."""
    if id(owner) not in _TOKENS:
        weakref.finalize(owner, _TOKENS.pop, id(owner), None)
    return _TOKENS.setdefault(id(owner), os.urandom(16))


def plain_function(function: object) -> bytes | None:
    """The digest of a module-level function with no closure. It is the same in every process."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return None
    code, module = function.__code__, sys.modules.get(function.__module__)
    if "<locals>" in code.co_qualname or getattr(module, "__dict__", 0) is not function.__globals__:
        return None
    name = function.__module__, function.__qualname__
    fingerprints = Fingerprints()
    digest = fingerprints.of([name, code, function.__defaults__, function.__kwdefaults__])
    return digest if fingerprints.comparable and fingerprints.portable else None


def function_identity(function: object, holder: object) -> bytes:
    """Identify one closure, partial or bound method, or else its `holder`, within this process."""
    with suppress(TypeError):  # raised for an object that takes no weak reference
        if isinstance(function, MethodType):  # each look-up of a method makes a new object
            return token(function.__self__) + token(function.__func__)
        return token(function)
    return token(holder)


def _of_scalar(value: Any) -> bytes | None:
    kind = type(value)
    if kind is str:
        data = value.encode(errors="surrogatepass")
    elif kind in (bytes, bytearray):
        data = value
    elif kind is int:
        data = hex(value).encode()
    elif kind in (bool, float, complex) or value is None or value is ...:
        data = repr(value).encode()
    else:
        return None
    return sha256(b"%b=%b" % (kind.__name__.encode(), data)).digest()


def _flat_text(value: Any) -> bytes | None:
    """A fast path for a list or dict of plain scalars, whose repr shows their whole value."""
    with suppress(ValueError):  # raised for an integer too long to print
        if type(value) in (list, tuple) and _PLAIN.issuperset(map(type, value)):
            return repr(value).encode()
        if type(value) is dict and _PLAIN.issuperset(map(type, [*value, *value.values()])):
            return "".join(sorted(map(repr, [*value.items()]))).encode()
    return None


def _labels(value: object) -> dict[str, str | int]:
    """An object's own texts and integers, such as a user's id. They may tell it from another."""
    try:
        state = object.__getstate__(value)
    except TypeError:
        return {}
    tables = state if isinstance(state, tuple) else (state,)  # a pair, if the class has slots
    found = (pair for table in tables if isinstance(table, dict) for pair in [*table.items()])
    return {name: item for name, item in found if isinstance(item, str | int)}


def _look_up(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found
