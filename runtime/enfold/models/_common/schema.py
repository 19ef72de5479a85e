"""Output schemas in the subset of JSON Schema that providers can enforce."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._values.coercion import json_type
from .clean_schema import clean_schema, with_note
from .wire import Json, encode

_KEPT = {"type", "enum", "const", "description", "title", "$ref"}
_NESTED = {"properties", "$defs", "items", "anyOf", "oneOf"}
_DROPPED = {"required", "additionalProperties", "default"}

# platform.claude.com/docs/en/build-with-claude/structured-outputs
_CLAUDE_UNIONS = 16
# developers.openai.com/api/docs/guides/structured-outputs
_OPENAI_PROPERTIES, _OPENAI_CHOICES, _OPENAI_DEPTH = 5000, 1000, 10


class _Unenforceable(Exception):
    pass


def strict_schema(schema: Json) -> Json | None:
    """The schema with closed objects and every field required; None if that cannot be done.

    Other constraints move into the descriptions. The run still checks them on the answer.
    """
    try:
        return _strict(clean_schema(schema))
    except _Unenforceable:
        return None


def _strict(schema: Json) -> Json:
    choices = schema.get("anyOf") or schema.get("oneOf")
    if schema.keys() & {"prefixItems", "allOf", "patternProperties"}:
        raise _Unenforceable
    if not schema.keys() & {"type", "enum", "$ref", "anyOf", "oneOf"}:
        raise _Unenforceable
    if choices and "object" in schema.get("type", ()):  # closing it would shut out its alternatives
        raise _Unenforceable
    strict = {key: value for key, value in schema.items() if key in _KEPT}
    strict = with_note(
        strict, {k: v for k, v in schema.items() if k not in _KEPT | _NESTED | _DROPPED}
    )
    if "$ref" in schema:
        strict = {"$ref": schema["$ref"]}  # OpenAI allows nothing beside it
    elif "enum" in schema and not isinstance(schema.get("type"), str):
        strict.pop("type", None)
        choices = _by_type(strict.pop("enum"))
    for key in ("properties", "$defs"):
        if key in schema:
            strict[key] = {name: _strict(part) for name, part in schema[key].items()}
    if choices:
        strict["anyOf"] = [_strict(choice) for choice in choices]
    if "array" in schema.get("type", ()):
        strict["items"] = _strict(schema["items"])
    if "object" in schema.get("type", ()):
        if "properties" not in schema or schema.get("additionalProperties", False) is not False:
            raise _Unenforceable
        strict |= {"required": [*schema["properties"]], "additionalProperties": False}
    return strict


def _by_type(choices: list[object]) -> list[Json]:
    """Providers want each list of choices to have one type."""
    kinds = dict.fromkeys(map(json_type, choices))
    return [{"type": kind, "enum": [c for c in choices if json_type(c) == kind]} for kind in kinds]


def fits_claude(schema: Json) -> bool:
    if (strict := strict_schema(schema)) is None or is_recursive(strict):
        return False
    unions = sum(
        "anyOf" in part or isinstance(part.get("type"), list) for part, _ in _parts(strict)
    )
    return unions <= _CLAUDE_UNIONS


def openai_strict_schema(schema: Json) -> Json | None:
    """The strict schema, if it is within OpenAI's limits."""
    if (strict := strict_schema(schema)) is None:
        return None
    parts = [*_parts(strict)]
    fits = (
        sum(len(part.get("properties", ())) for part, _ in parts) <= _OPENAI_PROPERTIES
        and sum(len(part.get("enum", ())) for part, _ in parts) <= _OPENAI_CHOICES
        and max(depth for _, depth in parts) <= _OPENAI_DEPTH
    )
    return strict if fits else None


def _parts(strict: Json, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """Each schema in a strict one, with the number of objects and arrays around it."""
    yield strict, depth
    for part in (*strict.get("anyOf", ()), *strict.get("$defs", {}).values()):
        yield from _parts(part, depth)
    for part in (*strict.get("properties", {}).values(), *filter(None, [strict.get("items")])):
        yield from _parts(part, depth + 1)


def is_recursive(schema: Json) -> bool:
    uses = {
        name: set(re.findall(r'"#/\$defs/([^"]+)"', encode(part).decode()))
        for name, part in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        for name in leaves:
            del uses[name]
    return bool(uses)
