"""Output schemas in the subset of JSON Schema that providers can enforce."""

from __future__ import annotations

import re

from .wire import Json, encode

_KEPT = {"type", "enum", "const", "description", "title", "$ref"}
_NESTED = {"properties", "$defs", "items", "anyOf", "oneOf"}
_DROPPED = {"required", "additionalProperties", "default", "discriminator", "$schema"}


class _Unenforceable(Exception):
    pass


def strict_schema(schema: Json) -> Json | None:
    """The schema with closed objects and every field required; None if that cannot be done.

    Other constraints move into the descriptions. The run still checks them on the answer.
    """
    try:
        return _strict(schema)
    except _Unenforceable:
        return None


def _strict(schema: Json | bool) -> Json:
    if isinstance(schema, bool) or "prefixItems" in schema or "allOf" in schema:
        raise _Unenforceable
    if not schema.keys() & {"type", "enum", "const", "$ref", "anyOf", "oneOf"}:
        raise _Unenforceable
    strict = {key: value for key, value in schema.items() if key in _KEPT}
    if rest := {k: v for k, v in schema.items() if k not in _KEPT | _NESTED | _DROPPED}:
        strict["description"] = f"{schema.get('description', '')} {encode(rest).decode()}".strip()
    if "$ref" in schema:
        strict = {"$ref": schema["$ref"]}  # OpenAI allows nothing beside it
    elif "type" not in schema and all(isinstance(v, str) for v in schema.get("enum", [None])):
        strict["type"] = "string"
    for key in ("properties", "$defs"):
        if key in schema:
            strict[key] = {name: _strict(part) for name, part in schema[key].items()}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        strict["anyOf"] = [_strict(choice) for choice in choices]
    if "array" in schema.get("type", ()):
        strict["items"] = _strict(schema.get("items", True))
    if "object" in schema.get("type", ()):
        if "properties" not in schema or schema.get("additionalProperties"):
            raise _Unenforceable
        strict |= {"required": [*schema["properties"]], "additionalProperties": False}
    return strict


def is_recursive(schema: Json) -> bool:
    uses = {
        name: set(re.findall(r'"#/\$defs/([^"]+)"', encode(part).decode()))
        for name, part in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        for name in leaves:
            del uses[name]
    return bool(uses) or b'"$ref":"#"' in encode(schema)
