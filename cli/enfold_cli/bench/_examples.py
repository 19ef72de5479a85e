"""Making up a value that fits a JSON Schema."""

from __future__ import annotations

from typing import Any

_FORMATS = {
    "date": "2030-01-02",
    "date-time": "2030-01-02T03:04:05Z",
    "decimal": "1.5",
    "duration": "PT1S",
    "email": "ada@example.com",
    "time": "03:04:05",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_DEEPEST = 8


def example(schema: Any, text: str = "sample") -> Any:
    """A value with the required fields only, from the first of any alternatives. It ignores
    `pattern`.
    """

    def make(node: Any, depth: int) -> Any:
        if not isinstance(node, dict) or depth > 2 * _DEEPEST:
            return None
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            return make(schema.get("$defs", schema.get("definitions", {})).get(name), depth + 1)
        if "const" in node:
            return node["const"]
        if choices := node.get("enum"):
            return choices[0]
        if options := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
            ends = depth > _DEEPEST and {"type": "null"} in options
            return None if ends else make(options[0], depth + 1)
        kind = node.get("type", "object" if "properties" in node else "string")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                fields = node.get("properties", {})
                return {key: make(fields.get(key), depth + 1) for key in node.get("required", ())}
            case "array":
                count = node.get("minItems", int(depth < _DEEPEST))
                items = node.get("prefixItems") or [node.get("items", {})] * count
                return [make(item, depth + 1) for item in items]
            case "string":
                padded = text.ljust(node.get("minLength", 0), "x")[: node.get("maxLength")]
                return _FORMATS.get(node.get("format", ""), padded)
            case "integer" | "number" as kind:
                return _number(node, whole=kind == "integer")
            case "boolean":
                return True
        return None

    return make(schema, 0)


def _number(node: dict[str, Any], *, whole: bool) -> float:
    least = node.get("minimum", node.get("exclusiveMinimum"))
    most = node.get("maximum", node.get("exclusiveMaximum"))
    if least is not None and most is not None:
        value = (least + most) / 2
        if whole and "minimum" in node:
            value = least
        elif whole:
            value = least + 1
    else:
        value = least + 1 if least is not None else 1 if most is None else most - 1
    return int(value) if whole else float(value)
