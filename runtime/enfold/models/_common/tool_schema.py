"""A tool's schema in the form that a model's provider takes.

A provider refuses the whole request for one schema that it cannot take. So the schema that is sent
may allow more than the tool's own, which is still the one that checks each call.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from ..._values.coercion import json_type, plain_names
from .._profiles.profile import SchemaStyle
from .clean_schema import DEFINITIONS, clean_schema, with_note
from .schema import is_recursive
from .wire import Json, encode

__all__ = ["SchemaStyle", "tool_schema"]

# OpenAI and Claude refuse these at the root (github.com/langchain-ai/langchainjs/issues/9804).
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const", "if", "then", "else")
_GRAMMAR_PATTERN = re.compile(r"\^(?:[^\\(]|\((?!\?)|\\[.^$*+?()\[\]{}|])*\$").fullmatch
_OPENAPI_KEYWORDS = {
    *("type", "description", "default", "required", "pattern"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
}
_OPENAPI_UNSAID = {"title", "$defs", "$comment"}
_SCALARS = [{"type": kind} for kind in ("string", "number", "boolean", "object")]
_MOST_INLINED = 300  # references can multiply, so past this many only their type is given
_DEEPEST_INLINED = 8


def tool_schema(schema: Json, style: SchemaStyle = "standard") -> Json:
    """A well-formed schema with a plain object at its root. docs/tools.md describes the styles."""
    cleaned = clean_schema(schema, _GRAMMAR_PATTERN if style == "grammar" else bool)
    definitions = cleaned.get("$defs", {})
    fitted = _plain_object(cleaned, definitions)
    if style == "grammar" and is_recursive(fitted):
        return dict(_without_all_of(fitted))
    if style == "claude":
        return _with_plain_names(fitted)
    if style == "openapi":
        return {"properties": {}} | _openapi(fitted, definitions, (), count())
    return fitted


def _plain_object(root: Json, definitions: Json) -> Json:
    """One object with the properties of all the root's alternatives, and a note on those."""
    properties, required = _members(root, definitions, set())
    plain = {key: value for key, value in root.items() if key not in (*_NOT_AT_ROOT, "$ref")}
    plain |= {"type": "object", "properties": properties}
    if required or "required" in plain:
        plain["required"] = required
    rules = {key: root[key] for key in _NOT_AT_ROOT if key in root}
    return with_note(plain, _outline(rules, definitions))


def _members(node: Json, definitions: Json, seen: set[str]) -> tuple[Json, list[str]]:
    """The properties that an object may have, and those that it has in any case."""
    properties, required = dict(node.get("properties", {})), [*node.get("required", ())]
    parts = [*node.get("allOf", ())]
    if (name := node.get("$ref", "").removeprefix(DEFINITIONS)) and name not in seen:
        parts, seen = [definitions[name], *parts], seen | {name}
    for part in parts:
        more, needed = _members(part, definitions, seen)
        properties |= {key: value | properties.get(key, {}) for key, value in more.items()}
        required += needed
    branches = [node.get("then", {}), node.get("else", {})] if "if" in node else []
    for options in filter(None, (node.get("anyOf"), node.get("oneOf"), branches)):
        members = [_members(option, definitions, seen) for option in options]
        required += [key for key in members[0][1] if all(key in needed for _, needed in members)]
        for key in dict.fromkeys(key for more, _ in members for key in more):
            forms = [*{encode(more[key]): more[key] for more, _ in members if key in more}.values()]
            properties.setdefault(key, forms[0] if len(forms) == 1 else {"anyOf": forms})
    return properties, [*dict.fromkeys(required)]


def _outline(node: Json, definitions: Json) -> Json:
    """What tells the root's alternatives apart: what each requires, and its fixed values."""
    if name := node.get("$ref", "").removeprefix(DEFINITIONS):
        node, definitions = definitions.get(name, {}), {}
    outline: Json = {key: node[key] for key in ("required", "enum", "const") if key in node}
    properties = node.get("properties", {}).items()
    if fixed := {
        k: _outline(part, {}) for k, part in properties if part.keys() & {"enum", "const"}
    }:
        outline["properties"] = fixed
    for key in ("anyOf", "oneOf", "allOf"):
        if key in node:
            outline[key] = [_outline(part, definitions) for part in node[key]]
    for key in ("not", "if", "then", "else"):
        if key in node:
            outline[key] = _outline(node[key], definitions)
    return outline


def _without_all_of(node: Any) -> Any:
    """llama.cpp writes out the parts of an `allOf`, and crashes if they are recursive."""
    if not isinstance(node, dict):
        return [*map(_without_all_of, node)] if isinstance(node, list) else node
    return {
        "anyOf" if key == "allOf" and isinstance(part, list) else key: _without_all_of(part)
        for key, part in node.items()
    }


def _with_plain_names(root: Json) -> Json:
    """The tool gives the arguments their own names back before a call."""
    if not (names := plain_names(root["properties"])):
        return root
    properties = {
        names.get(name, name): with_note(part, {"name": name} if name in names else {})
        for name, part in root["properties"].items()
    }
    required = [names.get(name, name) for name in root.get("required", ())]
    return root | {"properties": properties, "required": required}


def _openapi(
    node: Json, definitions: Json, within: tuple[str, ...], inlined: Iterator[int]
) -> Json:
    def fit(part: Json) -> Json:
        return _openapi(part, definitions, within, inlined)

    def has_room() -> bool:
        return len(within) < _DEEPEST_INLINED and next(inlined) < _MOST_INLINED

    node = dict(node)
    if name := node.pop("$ref", "").removeprefix(DEFINITIONS):
        target = definitions[name]
        if name in within or not has_room():
            target = {"type": target.get("type", "object"), "description": f"A {name}."}
        return _openapi(_within(target, node), definitions, (*within, name), inlined)
    if (parts := node.pop("allOf", None)) and has_room():
        properties, required = _members(node | {"allOf": parts}, definitions, {*within})
        members = {"properties": properties, "required": required} if properties else {}
        merged = {key: value for part in (*parts, node, members) for key, value in part.items()}
        return _openapi(merged, definitions, (*within, "allOf"), inlined)
    if options := _options(node):
        said = {key: node.pop(key) for key in ("description", "default") if key in node}
        options = [fit(_within(node, option)) for option in [options[0] | said, *options[1:]]]
        flat = [inner for option in options for inner in option.get("anyOf", [option])]
        return flat[0] if len(flat) == 1 else {"anyOf": flat}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    fitted = {key: node.pop(key) for key in [*node] if key in _OPENAPI_KEYWORDS}
    kind = fitted.setdefault("type", "object")
    if "enum" in node:
        node["enum"] = [choice for choice in node["enum"] if _is_of(choice, kind)]
        if kind == "string" and node["enum"] and all(node["enum"]):
            fitted["enum"] = node.pop("enum")
    items, properties = node.pop("items", None), node.pop("properties", {})
    required = fitted.pop("required", ())
    if kind == "array":
        fitted["items"] = fit(items or {"anyOf": _SCALARS})
    if kind == "object" and properties:
        fitted["properties"] = {key: fit(part) for key, part in properties.items()}
        if required := [key for key in required if key in properties]:
            fitted["required"] = required
    if isinstance(node.get("additionalProperties"), bool):
        del node["additionalProperties"]
    return with_note(fitted, {k: v for k, v in node.items() if k not in _OPENAPI_UNSAID})


def _options(node: Json) -> list[Json]:
    """Take a schema's alternatives out of it. One with no type has one for each type."""
    if options := node.pop("anyOf", None) or node.pop("oneOf", None):
        return [*options]
    if isinstance(node.get("type"), list):
        return [{"type": kind} for kind in node.pop("type")]
    if "type" in node or "properties" in node:
        return []
    if "enum" in node:
        return [{"type": kind} for kind in dict.fromkeys(map(json_type, node["enum"]))]
    return [*_SCALARS, {"type": "array"}]


def _within(outer: Json, option: Json) -> Json:
    """One schema for two that both apply."""
    merged = outer | option
    if "properties" in outer:
        merged["properties"] = outer["properties"] | option.get("properties", {})
        merged["required"] = sorted({*outer.get("required", ()), *option.get("required", ())})
    return merged


def _is_of(value: object, kind: str) -> bool:
    return json_type(value) == kind or (json_type(value), kind) == ("integer", "number")
