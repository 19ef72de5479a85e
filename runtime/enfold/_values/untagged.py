"""Reading images as format 1 stored them: `{"url": ...}`, with no `"type"`."""

from __future__ import annotations

from typing import Any

from msgspec import inspect

from ..messages import Image


def tag_images(data: Any, kind: Any) -> Any:
    """Plain JSON data, with a tag wherever `kind` expects an image and the data has none."""
    return _tagged(data, inspect.type_info(kind))


def _tagged(data: Any, kind: inspect.Type) -> Any:
    if not isinstance(data, list | dict):
        return data
    match kind:
        case inspect.Metadata():
            return _tagged(data, kind.type)
        case inspect.UnionType():
            for option in kind.types:
                data = _tagged(data, option)
        case inspect.CollectionType() if isinstance(data, list):
            return [_tagged(item, kind.item_type) for item in data]
        case inspect.TupleType() if isinstance(data, list) and len(data) == len(kind.item_types):
            return [*map(_tagged, data, kind.item_types)]
        case inspect.NamedTupleType() if isinstance(data, list) and len(data) == len(kind.fields):
            return [*map(_tagged, data, (field.type for field in kind.fields))]
        case inspect.DictType() if isinstance(data, dict):
            return {key: _tagged(value, kind.value_type) for key, value in data.items()}
        case inspect.StructType() if kind.cls is Image and [*data] == ["url"]:
            return {"type": "image", **dict(data)}
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            if isinstance(data, dict):
                fields = [field for field in kind.fields if field.encode_name in data]
                return data | {f.encode_name: _tagged(data[f.encode_name], f.type) for f in fields}
    return data
