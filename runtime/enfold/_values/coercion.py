"""Reading a model's JSON as it was plainly meant, by the schema that it was written for.

A value changes only if the schema has no place for it as it is, and nothing is lost: `3.0` becomes
`3`, and text that is the JSON of a list, an object, a number, a boolean or null becomes that.
All else is left for validation to refuse. The schema may be malformed, as an MCP server's can be.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from operator import is_
from typing import Any

import msgspec

Schema = dict[str, Any]

_EXACT_FLOATS = 2**53  # from here on, a float may have lost digits that the model wrote
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def json_type(value: Any) -> str | None:
    return _TYPES.get(type(value))


def with_ints(value: Any) -> Any:
    """JSON data with `3` for each `3.0`. JSON Schema takes the two for one number."""
    if isinstance(value, dict):
        return {key: with_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(with_ints, value)]
    is_whole = type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS
    return int(value) if is_whole else value


def referred(root: Schema, reference: Any) -> Any:
    """The part of a schema that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    if "%" in reference:
        from urllib.parse import unquote

        reference = unquote(reference)
    part: Any = root
    for step in reference.split("/")[1:]:
        try:
            key = step.replace("~1", "/").replace("~0", "~")
            part = part[int(key)] if isinstance(part, list) else part[key]
        except (LookupError, TypeError, ValueError):
            return None
    return part


def plain_names(names: Collection[str]) -> dict[str, str]:
    """A substitute for each argument name that Claude refuses, such as `$top` or `page[size]`."""
    substitutes: dict[str, str] = {}
    for name in sorted(name for name in names if not _PLAIN_NAME(name)):
        new = stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:56] or "argument"
        count = 1
        while new in names or new in substitutes.values():
            new = f"{stem}_{(count := count + 1)}"
        substitutes[name] = new
    return substitutes


class Coercer:
    """Call it with JSON data. The result is a changed copy, or else the very same object."""

    def __init__(self, schema: Schema) -> None:
        self._place = _Place(schema, [schema], {})
        self._real_names = {new: name for name, new in plain_names(self._place.names).items()}
        self._settled = self._place.settled_properties()

    def __call__(self, value: Any) -> Any:
        if type(value) is dict:  # Most calls have only scalars that fit, and need no walk.
            for name, item in value.items():
                if (name, type(item)) not in self._settled:
                    break
            else:
                return value
        if self._real_names and isinstance(value, dict) and value.keys() & self._real_names:
            renamed = {self._real_names.get(key, key): item for key, item in value.items()}
            value = renamed if len(renamed) == len(value) else value
        try:
            return self._place.coerce(value)
        except RecursionError:
            return value


class _Place:
    """What may stand at one place in the data: anything that one of the `schemas` allows."""

    def __init__(self, root: Schema, schemas: list[Any], known: dict[Any, _Place]) -> None:
        self._root, self._known = root, known
        self._inner: dict[str | int | None, _Place] = {}
        seen: set[int] = set()
        self._parts = [part for schema in schemas for part in combined_parts(root, schema, seen)]
        self._types = {kind for schema in schemas for kind in _types(root, schema, set())}
        self._texts = {c for part in self._parts for c in _choices(part) if isinstance(c, str)}
        self.names = {name for part in self._parts for name in _of(part, "properties", dict)}
        self._positions = max((len(_positional(part)) for part in self._parts), default=0)

    def coerce(self, value: Any) -> Any:
        kind, types = type(value), self._types
        if kind is str:
            return value if "string" in types or value in self._texts else self._decoded(value)
        if kind is dict and "object" in types:
            names = self.names
            items = [self._at(k if k in names else None).coerce(v) for k, v in value.items()]
            return value if all(map(is_, items, value.values())) else dict(zip(value, items))  # noqa: B905
        if kind is list and "array" in types:
            last = self._positions
            items = [self._at(min(n, last)).coerce(item) for n, item in enumerate(value)]
            return value if all(map(is_, items, value)) else items
        if kind is float and "integer" in types and "number" not in types:
            return with_ints(value)
        return value

    def settled_properties(self) -> set[tuple[str, type]]:
        """Each property's name, with each type of value that `coerce` never changes there."""
        texts = {(name, str) for name in self.names if "string" in self._at(name)._types}
        return {*texts, *((name, kind) for name in self.names for kind in (int, bool))}

    def _decoded(self, text: str) -> Any:
        with suppress(ValueError):
            source = text.lower() if text in ("True", "False") else text
            if not isinstance(value := msgspec.json.decode(source), str):
                kind = json_type(value := self.coerce(value))
                if kind in self._types:
                    return value
        return text

    def _at(self, key: str | int | None) -> _Place:
        """The place of an item, of a named property, or with None of any other property."""
        if (place := self._inner.get(key)) is None:
            schemas = [inner for part in self._parts for inner in _inner(part, key)]
            # Places are shared, or deep data for a recursive schema would make ever more of them.
            same = tuple(map(id, schemas))
            if (place := self._known.get(same)) is None:
                place = self._known[same] = _Place(self._root, schemas or [True], self._known)
            self._inner[key] = place
        return place


def _of(schema: Schema, keyword: str, kind: type) -> Any:
    return found if isinstance(found := schema.get(keyword), kind) else kind()


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else [*_of(schema, "enum", list)]


def _positional(schema: Schema) -> list[Any]:
    return [*(_of(schema, "prefixItems", list) or _of(schema, "items", list))]


def combined_parts(root: Schema, schema: Any, seen: set[int]) -> Iterator[Schema]:
    """The schema, and each that it combines or refers to."""
    if isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        combined = [part for key in ("anyOf", "oneOf", "allOf") for part in _of(schema, key, list)]
        combined += [schema.get("then"), schema.get("else")]
        for part in (referred(root, schema.get("$ref")), *combined):
            yield from combined_parts(root, part, seen)


def _types(root: Schema, schema: Any, within: set[int]) -> set[Any]:
    """The JSON types that a schema allows. Text from a fixed list does not count as "string"."""
    types: set[Any] = {*_TYPES.values()}
    if not isinstance(schema, dict) or id(schema) in within:
        return set() if schema is False else types
    within = within | {id(schema)}
    if choices := _choices(schema):
        return {*map(json_type, choices)} - {"string"}
    named = {kind for kind in types if kind in (_of(schema, "type", list) or [schema.get("type")])}
    if named:
        types = named | {"integer"} if "number" in named else named
    for part in (referred(root, schema.get("$ref")), *_of(schema, "allOf", list)):
        types &= _types(root, part, within)
    if options := _of(schema, "anyOf", list) or _of(schema, "oneOf", list):
        types &= {kind for option in options for kind in _types(root, option, within)}
    return types


def _inner(schema: Schema, key: str | int | None) -> list[Any]:
    """What a schema says of an item or a property. `True` allows anything."""
    if isinstance(key, int):
        if key < len(positional := _positional(schema)):
            return [positional[key]]
        is_array = schema.get("type") == "array" or "items" in schema
        return [schema.get("items", True)] if is_array else []
    if key in (properties := _of(schema, "properties", dict)):
        return [properties[key]]
    if "patternProperties" in schema:
        return [True]
    if "additionalProperties" in schema:
        return [schema["additionalProperties"]]
    return [True] if schema.get("type") == "object" and not properties else []
