"""Between Python types and JSON: msgspec does the work, and hands pydantic models to pydantic."""

from __future__ import annotations

import sys
from typing import Any

import msgspec


def is_pydantic(kind: Any) -> bool:
    pydantic = sys.modules.get("pydantic")  # whoever has a model has imported it
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def encode_other(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def decode_other(kind: type, value: Any) -> Any:
    if not is_pydantic(kind):
        return value  # msgspec goes on to check that it is an instance
    try:
        return kind.model_validate(value)  # type: ignore[attr-defined]
    except sys.modules["pydantic"].ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ValueError("; ".join(problems)) from None


def _describe_other(kind: type) -> dict[str, Any]:
    if is_pydantic(kind):
        return kind.model_json_schema()  # type: ignore[attr-defined, no-any-return]
    raise NotImplementedError


to_json = msgspec.json.Encoder(enc_hook=encode_other).encode


def plain(value: Any) -> Any:
    """`value` as it is after a trip through JSON."""
    return msgspec.json.decode(to_json(value))


def convert(value: Any, kind: Any) -> Any:
    """Plain JSON data as a `kind`. A misfit is a `ValueError`."""
    return msgspec.convert(value, kind, dec_hook=decode_other, str_keys=True)


def json_schema(kind: Any) -> dict[str, Any]:
    """The JSON Schema of a type. Only recursive types keep a `$ref`: many models misread one."""
    definitions: dict[str, Any] = {}
    recursive: set[str] = set()

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        definitions.update(node.get("$defs", {}))
        flat = {}
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name in within:
                recursive.add(name)
                return {"$ref": node["$ref"]}
            flat = inline(definitions[name], (*within, name))
        for key, value in node.items():
            if key in ("properties", "patternProperties"):
                flat[key] = {field: inline(part, within) for field, part in value.items()}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                flat[key] = [inline(part, within) for part in value]
            elif key in ("items", "additionalProperties", "propertyNames", "not"):
                flat[key] = inline(value, within)
            elif key not in ("$ref", "$defs", "title", "discriminator"):
                flat[key] = value
        if "enum" in flat and all(isinstance(choice, str) for choice in flat["enum"]):
            flat.setdefault("type", "string")
        return flat

    schema: dict[str, Any] = inline(msgspec.json.schema(kind, schema_hook=_describe_other), ())
    while missing := sorted(recursive - schema.get("$defs", {}).keys()):
        for name in missing:
            schema.setdefault("$defs", {})[name] = inline(definitions[name], (name,))
    return schema


_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


def misfit(value: Any, schema: Any, path: str = "$") -> str | None:
    """How the shape of plain JSON data departs from a schema, or None.

    This serves where the Python type is not at hand. It reads types, choices and fields; it
    passes bounds, patterns and references, which whoever has the type checks later.
    """
    if not isinstance(schema, dict):
        return f"{path} is not expected" if schema is False else None
    if options := schema.get("anyOf") or schema.get("oneOf"):
        problems = [misfit(value, option, path) for option in options]
        if all(problems):
            return ", or ".join(dict.fromkeys(map(str, problems)))
    if kinds := schema.get("type"):
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if not any(type(value) in _JSON_TYPES.get(kind, ()) for kind in kinds):
            return f"{path} must be of type {' or '.join(kinds)}"
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices is not None and value not in choices:
        return f"{path} must be {' or '.join(map(repr, choices))}"
    parts: list[tuple[Any, Any, str]] = []
    if isinstance(value, list):
        parts = [(item, schema.get("items"), f"{path}[{n}]") for n, item in enumerate(value)]
        parts = parts[len(schema.get("prefixItems", ())) :]
    elif isinstance(value, dict):
        if missing := [key for key in schema.get("required", ()) if key not in value]:
            return f"{path} lacks {missing[0]!r}"
        fields = schema.get("properties", {})
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        parts = [(item, fields.get(key, others), f"{path}.{key}") for key, item in value.items()]
    return next(filter(None, (misfit(*part) for part in parts)), None)
