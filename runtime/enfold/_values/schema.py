"""Between Python types and JSON: msgspec does the work, and hands pydantic models to pydantic."""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from .pydantic_types import is_pydantic
from .untagged import tag_images


def encode_other(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, deque):
        return [*value]
    if type(value).__module__ in ("ipaddress", "zoneinfo", "pydantic.networks"):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def decode_other(kind: type, value: Any) -> Any:
    if not is_pydantic(kind):
        return value  # msgspec goes on to check that it is an instance
    try:
        return kind.model_validate(value)  # type: ignore[attr-defined]
    except sys.modules["pydantic"].ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ValueError("; ".join(problems)) from None


to_json = msgspec.json.Encoder(enc_hook=encode_other).encode


def plain(value: Any) -> Any:
    """`value` as it is after a trip through JSON."""
    return msgspec.json.decode(to_json(value))


def convert(value: Any, kind: Any, hook: Callable[[Any, Any], Any] = decode_other) -> Any:
    """Plain JSON data as a `kind`. A misfit is a `ValueError`."""
    try:
        return msgspec.convert(value, kind, dec_hook=hook, str_keys=True)
    except msgspec.ValidationError as error:
        if "missing required field `type`" not in str(error):
            raise
    return msgspec.convert(tag_images(value, kind), kind, dec_hook=hook, str_keys=True)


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
