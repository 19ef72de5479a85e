"""The JSON form of any value that has one: all of it, and never a guess from `str()`."""

from __future__ import annotations

import base64
import math
import os
import sys
from collections import deque
from collections.abc import (
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from contextlib import suppress
from datetime import date, time, timedelta
from functools import lru_cache
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import msgspec

from ..messages import File, Image
from .input import encodable
from .pydantic_types import is_pydantic

Source = Iterator[Any] | AsyncIterator[Any]

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_AS_IS = frozenset({str, int, bool, type(None), Image})
_BINARY = (bytes, bytearray, memoryview)
# The text of these is the whole value. They go by name, so that none has to be imported.
_TEXTUAL = {
    "builtins": ("complex",),
    "collections": ("UserString",),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "ipaddress": ("IPv4Address", "IPv6Address", "IPv4Network", "IPv6Network"),
    "zoneinfo": ("ZoneInfo",),
    "numpy": ("longdouble", "clongdouble", "datetime64", "timedelta64", "dtype"),
    "pandas": ("Period", "Interval", "Timedelta"),
    "pydantic": ("AnyUrl",),
    "bson": ("ObjectId",),
}


class NoJSONForm(Exception):
    """Its text names the type."""


class _Unknown:
    """Carries a value that msgspec does not know through `to_builtins`, untouched."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Converter:
    """Turns values into plain data, and reads no iterator.

    An iterator becomes an empty list, which waits in `unread` for the caller to fill.
    """

    def __init__(self) -> None:
        self.unread: deque[tuple[Source, list[Any]]] = deque()
        self.has_files = False

    def convert(self, value: Any) -> Any:
        # Most values are plain already, which msgspec can tell several times faster than a walk.
        if type(value) in (list, dict):
            with suppress(TypeError, ValueError):
                if msgspec.json.decode(msgspec.json.encode(value)) == value:
                    return value
        return self._plain(value)

    def _plain(self, value: Any) -> Any:
        kind, plain = type(value), self._plain
        if kind in _AS_IS:
            return value
        if kind is File:
            self.has_files = True
            return value
        if kind is float:  # JSON has no number for these three, and null would hide which it was
            return value if math.isfinite(value) else _NOT_FINITE[str(value)]
        if kind in (list, tuple, set, frozenset):
            return [item if type(item) in _AS_IS else plain(item) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            return {key: v if type(v) in _AS_IS else plain(v) for key, v in value.items()}
        if isinstance(value, Mapping):
            return self._object(value.items())
        if isinstance(value, _BINARY):
            return _binary(bytes(value))
        if kind is _Unknown:
            return self._other(value.value)
        # msgspec knows Structs, dataclasses, attrs classes, enums, dates, UUIDs and decimals.
        known = msgspec.to_builtins(value, builtin_types=(_Unknown, *_BINARY), enc_hook=_Unknown)
        return plain(known)

    def lazy(self, source: Source) -> Any:
        items: list[Any] = []
        self.unread.append((source, items))
        return items

    def formless(self, value: Any) -> Any:
        raise NoJSONForm(f"a value of the type {type(value).__name__} has no JSON form")

    def _other(self, value: Any) -> Any:
        if isinstance(value, Iterator | AsyncIterator):
            return self.lazy(value)
        kind: type = type(value)
        if simplify := _simplifier(kind):
            return self.convert(simplify(value))
        if isinstance(value, Sequence | Set | ValuesView):
            return self.lazy(iter(value))  # it may be as long as a range can be
        return self.formless(value)

    def _object(self, items: Iterable[tuple[Any, Any]]) -> Any:
        pairs = [(self._plain(key), self._plain(value)) for key, value in items]
        named = {_key(key): value for key, value in pairs}
        return named if len(named) == len(pairs) else pairs  # 1 and "1" would be one key


def encode(data: Any) -> str:
    """The JSON text of plain data."""
    try:
        return msgspec.json.encode(data).decode()
    except UnicodeEncodeError:  # msgspec refuses a lone surrogate
        import json

        options: Any = {"ensure_ascii": False, "separators": (",", ":")}
        return encodable(json.dumps(data, default=msgspec.to_builtins, **options))


def _key(key: Any) -> str:
    if isinstance(key, list):
        return f"({', '.join(map(_key, key))})"
    return key if isinstance(key, str) else encode(key)


def _binary(data: bytes) -> Any:
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    return {"base64": base64.b64encode(data).decode()}


def _is(kind: type, module: str, *names: str) -> bool:
    """`issubclass`, without an import: whoever has such a value has imported its module."""
    found = sys.modules.get(module)
    return found is not None and any(issubclass(kind, getattr(found, n, ())) for n in names)


@lru_cache(maxsize=256)
def _simplifier(kind: type) -> Callable[[Any], Any] | None:
    """The function that gives the content of such a value in simpler types, if there is one."""
    rules: list[tuple[bool, Callable[[Any], Any]]] = [
        (is_pydantic(kind), _pydantic),
        (_is(kind, "pandas.api.typing", "NAType", "NaTType"), lambda value: None),
        (any(_is(kind, module, *names) for module, names in _TEXTUAL.items()), str),
        (issubclass(kind, str), str.__str__),
        (issubclass(kind, int), int),
        (issubclass(kind, float), float),
        (issubclass(kind, date | time), methodcaller("isoformat")),
        (issubclass(kind, timedelta), lambda t: timedelta(t.days, t.seconds, t.microseconds)),
        (issubclass(kind, os.PathLike), os.fsdecode),
        (issubclass(kind, SimpleNamespace), vars),
        (_is(kind, "sqlite3", "Row"), lambda row: _row(row.keys(), row)),
        (_is(kind, "numpy", "ndarray", "void"), _numpy_array),
        (_is(kind, "pandas", "DataFrame"), _pandas_frame),
        (_is(kind, "pandas", "Series"), _pandas_series),
        (_is(kind, "polars", "DataFrame"), lambda frame: _table(frame.columns, frame.rows())),
        (_is(kind, "polars", "Series"), methodcaller("to_list")),
        (hasattr(kind, "tolist"), methodcaller("tolist")),  # numpy's scalars, arrays and tensors
    ]
    return next((simplify for applies, simplify in rules if applies), None)


def _pydantic(model: Any) -> Any:
    # The JSON mode would read an iterator to its end, and refuses a field such as an array.
    if not any(isinstance(field, Iterator) for field in vars(model).values()):
        try:
            return model.model_dump(mode="json", by_alias=True)
        except (TypeError, ValueError):
            pass
    return model.model_dump(by_alias=True)


def _numpy_array(array: Any) -> Any:
    names = array.dtype.names
    if not names and array.dtype.kind not in "mM":
        return array.tolist()
    # `tolist` would drop the names of fields, and give fine-grained times as bare integers.
    if array.ndim:
        return [*array]
    return {name: array[name] for name in names} if names else array[()]


def _pandas_frame(frame: Any) -> Any:
    columns = [column for _, column in frame.items()]
    names = frame.columns.tolist()
    if _has_labels(index := frame.index):
        columns[:0] = map(index.get_level_values, range(index.nlevels))
        unnamed = "index" if index.nlevels == 1 else "level_{}"
        names[:0] = [unnamed.format(n) if x is None else x for n, x in enumerate(index.names)]
    return _table(names, [*zip(*map(_cells, columns), strict=True)])


def _pandas_series(series: Any) -> Any:
    cells = _cells(series)
    return _row(series.index.tolist(), cells) if _has_labels(series.index) else cells


def _has_labels(index: Any) -> bool:
    """Whether a pandas index says more than each row's position."""
    is_count = index.dtype.kind == "i" and index.tolist() == [*range(len(index))]
    return index.name is not None or (len(index) > 0 and not is_count)


def _cells(column: Any) -> list[Any]:
    """In pandas, NaN stands for a missing value."""
    return [None if gap else x for x, gap in zip(column.tolist(), column.isna(), strict=True)]


def _row(names: Sequence[Any], cells: Iterable[Any]) -> Any:
    pairs = [*zip(names, cells, strict=True)]
    return dict(pairs) if len(set(names)) == len(names) else pairs


def _table(names: Sequence[Any], rows: Sequence[Sequence[Any]]) -> Any:
    if rows and len(set(names)) == len(names):
        return [dict(zip(names, row, strict=True)) for row in rows]
    return {"columns": names, "rows": rows}  # records would lose some of the names
