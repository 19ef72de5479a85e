"""Any JSON Schema as well-formed draft 2020-12, which is what providers check a request against.

Schemas from MCP servers are often of an older draft, or malformed. What cannot be said properly
moves into a description, where the model still reads it.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

from ..._values.coercion import combined_parts, json_type, referred
from .wire import Json, encode

DEFINITIONS = "#/$defs/"

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_PYTHON_TYPES = {
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_DROPPED = {"$schema", "$id", "id", "$anchor", "$defs", "definitions", "discriminator"}
_ONE_SCHEMA = {"items", "propertyNames", "contains", "not", "if", "then", "else"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}


def _is_pattern(value: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(value)
    except (re.error, TypeError, OverflowError):
        return False
    return True


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _is_count),
    **dict.fromkeys(("minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(("description", "title", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly"), lambda v: isinstance(v, bool)),
    **dict.fromkeys(("enum", "examples", *_SCHEMA_LISTS), _is_filled_list),
    **dict.fromkeys(_SCHEMA_MAPS, lambda value: isinstance(value, dict)),
    "patternProperties": lambda value: isinstance(value, dict) and all(map(_is_pattern, value)),
    "required": lambda value: isinstance(value, list) and all(type(v) is str for v in value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": _is_pattern,
}


def with_note(schema: Json, keywords: Json) -> Json:
    """The schema, with keywords that it cannot have at the end of its description."""
    if not keywords:
        return schema
    note = f"{schema.get('description', '')} {encode(keywords).decode()}"
    return schema | {"description": note.strip()}


def clean_schema(root: Json, takes_pattern: Callable[[str], object] = bool) -> Json:
    """In the result each schema is an object, each array has `items`, and each `$ref` a target."""
    names: dict[str, str] = {}
    waiting: list[str] = []

    def link(reference: str) -> str:
        if reference not in names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", reference.rpartition("/")[2].lstrip("#")) or "Root"
            names[reference] = f"{name}_{len(names)}" if name in names.values() else name
            waiting.append(reference)
        return DEFINITIONS + names[reference]

    def clean(node: Any) -> Json:
        if isinstance(node, str):  # a type's name, written in place of its schema
            node = {"type": node}
        if not isinstance(node, dict):
            return {"not": {}} if node is False else {}
        kept: Json = {}
        noted: Json = {}
        for key, value in _modern(node).items():
            if key in _DROPPED or (value is None and key not in ("default", "const")):
                continue
            if key in _CHECKS and not _CHECKS[key](value):
                noted[key] = value
            elif key == "type":
                if known := _known_types(value):
                    kept[key] = known
            elif key == "$ref":
                # One that leads straight back to itself says nothing, and crashes llama.cpp.
                parts = combined_parts(root, target := referred(root, value), set())
                if target is not None and all(part is not node for part in parts):
                    kept[key] = link(value)
            elif key == "pattern" and not takes_pattern(value):
                noted[key] = value
            elif key in _SCHEMA_MAPS:
                kept[key] = {name: clean(part) for name, part in value.items()}
            elif key in _SCHEMA_LISTS:
                kept[key] = [*map(clean, value)]
            elif key in _ONE_SCHEMA or (key == "additionalProperties" and type(value) is not bool):
                kept[key] = clean(value)
            else:
                kept[key] = [*dict.fromkeys(value)] if key == "required" else value
        return with_note(_completed(kept), noted)

    cleaned = clean(root)
    for reference in waiting:  # the list grows as definitions refer to others
        cleaned.setdefault("$defs", {})[names[reference]] = clean(referred(root, reference))
    return cleaned


def _known_types(given: Any) -> Any:
    """The type or types by their JSON names. If one is unknown, any value may be meant."""
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    names = [*dict.fromkeys(_PYTHON_TYPES.get(name, name) for name in names)]
    if not all(name in _TYPES for name in names):
        return None
    return names[0] if len(names) == 1 else names


def _modern(node: Json) -> Json:
    """One schema, without the spellings of older drafts."""
    node = dict(node)
    match node.get("allOf"):
        case [{"$ref": reference} as only] if len(only) == 1 and "$ref" not in node:
            node |= {"$ref": reference, "allOf": None}  # once the way to describe a reference
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", None)
    if node.get("items") is False:
        node["items"], positions = None, node.get("prefixItems")
        node.setdefault("maxItems", len(positions) if isinstance(positions, list) else 0)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool):
            node[exclusive] = node.pop(bound, None) if node[exclusive] else None
    return node


def _completed(node: Json) -> Json:
    """One schema, with what JSON Schema leaves implied and providers want said."""
    if "type" not in node:
        choices = [node["const"]] if "const" in node else node.get("enum", ())
        if len(types := {*map(json_type, choices)}) == 1:
            node["type"] = types.pop()
        elif "prefixItems" in node or "items" in node:
            node["type"] = "array"
    if "array" in node.get("type", ()) and "items" not in node:
        positions = node.get("prefixItems", ())
        options = [*{encode(part): part for part in positions}.values()]
        if not options or node.get("maxItems") != len(positions):
            options = [{}]
        node["items"] = options[0] if len(options) == 1 else {"anyOf": options}
    return node
