"""Between Python types and JSON: msgspec does the work, and hands pydantic models to pydantic."""

from __future__ import annotations

import sys
from typing import Any

import msgspec

from .untagged import tag_images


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
    try:
        return msgspec.convert(value, kind, dec_hook=decode_other, str_keys=True)
    except msgspec.ValidationError as error:
        if "missing required field `type`" not in str(error):
            raise
    return msgspec.convert(tag_images(value, kind), kind, dec_hook=decode_other, str_keys=True)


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


class SchemaCheck:
    """A JSON Schema, ready to check values. `owner` names it if it is malformed."""

    def __init__(self, schema: dict[str, Any], owner: str) -> None:
        from .validation import compile_schema

        try:
            self._problems = compile_schema(to_json(schema))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"The JSON Schema of {owner} cannot be used: {error}.") from None

    def __call__(self, value: Any, root: str = "$") -> None:
        """Raise a `ValueError` that says briefly how plain JSON data departs from the schema."""
        if problems := self._problems(value, root):
            raise ValueError(problems)
