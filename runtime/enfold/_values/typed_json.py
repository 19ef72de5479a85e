"""An annotation's JSON Schema, and the reading of JSON data as that type."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec

from .coercion import with_ints
from .schema import convert, encode_other, to_json
from .stand_ins import Rewriter, StandIn

_LONGEST_PROBLEM = 600
_Outcomes = dict[tuple[StandIn, int], tuple[Any, Any, ValueError | None]]


def json_schema(kind: Any) -> dict[str, Any]:
    return TypedJSON(kind).schema


class TypedJSON:
    """An annotation with no JSON form is a `TypeError`. Pass the `rewriter` that made `kind`."""

    def __init__(self, kind: Any, rewriter: Rewriter | None = None) -> None:
        if rewriter is None:
            rewriter = Rewriter()
            kind = rewriter(kind)
        self._kind = kind
        self._stand_ins = rewriter.stand_ins

    @cached_property
    def schema(self) -> dict[str, Any]:
        kinds = [self._kind, *(option for one in self._stand_ins for option in one.options)]
        described, definitions = msgspec.json.schema_components(kinds, schema_hook=_reference)
        schemas = iter(described)
        root = next(schemas)
        for one in self._stand_ins:
            options = [next(schemas) for _ in one.options]
            either = options[0] if len(options) == 1 else {"anyOf": options}
            definitions[one.__name__] = either if one.schema is None else one.schema
            definitions |= one.field.definitions if one.field else {}
        return _inlined(root, definitions)

    def read(self, data: Any) -> Any:
        """Plain JSON data as the type. A misfit is a `ValueError`."""
        try:
            try:
                return self._convert(data)
            except ValueError:
                if repr(whole := with_ints(data)) == repr(data):
                    raise
            return self._convert(whole)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except TypeError as error:  # as for an object in a set
            raise ValueError(str(error)) from None

    def _convert(self, data: Any) -> Any:
        if self._stand_ins:
            return convert(data, self._kind, partial(_read_once, {}))
        return convert(data, self._kind)


def _reference(kind: type) -> dict[str, Any]:
    if not isinstance(kind, StandIn):
        raise NotImplementedError
    return {"$ref": f"#/$defs/{kind.__name__}"}


def _read_once(outcomes: _Outcomes, kind: StandIn, data: Any) -> Any:
    """Without `outcomes`, a recursive union would read its data again for each option above."""
    if (key := (kind, id(data))) not in outcomes:
        try:
            outcomes[key] = data, _read(outcomes, kind, data), None
        except ValueError as error:
            outcomes[key] = data, None, error
    _, value, problem = outcomes[key]
    if problem is not None:
        raise ValueError(str(problem)[:_LONGEST_PROBLEM])
    return value


def _read(outcomes: _Outcomes, kind: StandIn, data: Any) -> Any:
    if kind.field is not None:
        return kind.field.read(data, to_json)
    values, problems = [], []
    for option in kind.options:
        try:
            values.append(convert(data, option, partial(_read_once, outcomes)))
        except ValueError as error:
            problems.append(str(error))
    if not values:
        raise ValueError(", or ".join(dict.fromkeys(problems)))
    # Most types ignore fields that they do not know, so the first that fits may lose some.
    value = values[0] if len(values) == 1 else max(values, key=partial(_fields_kept, data))
    try:
        return value if kind.build is None else kind.build(value)
    except (LookupError, OSError, re.error) as error:  # as for an unknown time zone
        raise ValueError(str(error)) from None


def _fields_kept(data: Any, value: Any) -> int:
    def count(given: Any, kept: Any) -> int:
        if isinstance(given, dict) and isinstance(kept, dict):
            return sum(1 + count(item, kept[key]) for key, item in given.items() if key in kept)
        if isinstance(given, list) and isinstance(kept, list | tuple):
            return sum(map(count, given, kept))
        return 0

    with suppress(TypeError, ValueError):
        return count(data, msgspec.to_builtins(value, enc_hook=encode_other, str_keys=True))
    return 0


def _inlined(root: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Only recursive types keep a `$ref`: many models misread one."""
    recursive = _recursive(definitions)
    shown: dict[str, str] = {}

    def inline(node: Any, is_within_recursive: bool) -> Any:
        if not isinstance(node, dict):
            return node
        flat: dict[str, Any] = {}
        if name := _target(node):
            target = definitions[name]
            if is_within_recursive and name in recursive and not _target(target):
                flat = {"$ref": f"#/$defs/{shown_name(name)}"}
            else:
                is_entered = name in recursive and not _target(target)
                flat = inline(target, is_within_recursive or is_entered)
        for key, value in node.items():
            if key in ("properties", "patternProperties"):
                flat[key] = {n: inline(part, is_within_recursive) for n, part in value.items()}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                flat[key] = [inline(part, is_within_recursive) for part in value]
            elif key in ("items", "additionalProperties", "propertyNames", "not"):
                flat[key] = inline(value, is_within_recursive)
            elif key not in ("$ref", "$defs", "title", "discriminator"):
                flat[key] = value
        if "enum" in flat and all(isinstance(choice, str) for choice in flat["enum"]):
            flat.setdefault("type", "string")
        return flat

    def shown_name(name: str) -> str:
        """A definition's name, without the suffix that kept it apart from others if it can be."""
        short = name.partition("-")[0]
        return shown.setdefault(name, name if short in shown.values() else short)

    schema: dict[str, Any] = inline(root, False)
    while missing := [name for name in shown if shown[name] not in schema.get("$defs", ())]:
        for name in missing:
            schema.setdefault("$defs", {})[shown[name]] = inline(definitions[name], True)
    return schema


def _target(node: dict[str, Any]) -> str:
    return str(node.get("$ref", "")).rpartition("/")[2]


def _recursive(definitions: dict[str, Any]) -> set[str]:
    """The definitions that lead back to themselves."""
    uses = {
        name: {*re.findall(r'"\$ref":"#/\$defs/([^"]+)"', to_json(part).decode())}
        for name, part in definitions.items()
    }
    found = set()
    for name in uses:
        reached, edge = set[str](), uses[name]
        while edge:
            reached |= edge
            edge = {other for one in edge for other in uses.get(one, ())} - reached
        found |= {name} & reached
    return found
