"""Structured output: asking for a typed answer, and reading it."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from .._values.coercion import Coercer
from .._values.schema import SchemaCheck
from .._values.typed_json import TypedJSON
from ..messages import AssistantMessage, ToolCall
from .tool import ForeignTool, Tool

ANSWER_TOOL = "final_answer"

_WHOLE_FENCE = re.compile(r"```(?:json)?+([^\n]*)```", re.IGNORECASE)  # all on one line
_FENCE = re.compile(r"(?<![`~])(?:`{3,}+|~{3,}+)\w*+[ \t\r]*+$", re.MULTILINE)


class OutputSchema:
    """A type that a model's answer must have, or a JSON Schema for it.

    A model that can enforce `schema` answers in JSON. Any other is made to call `tool`.
    """

    def __init__(self, type: Any) -> None:
        self.type = type
        self._check = SchemaCheck(type, "output_type") if isinstance(type, dict) else None
        try:
            self._typed = None if isinstance(type, dict) else TypedJSON(type)
            schema = type if self._typed is None else self._typed.schema
        except TypeError as error:
            raise TypeError(
                f"The output type {type!r} has no JSON form: {error}. Use a Struct, a dataclass, "
                "a TypedDict or a pydantic model."
            ) from None
        self._coerce = Coercer(schema)
        self._boxed = schema.get("type") != "object"  # providers want an object at the top
        self.schema: dict[str, Any] = _boxed(schema) if self._boxed else schema
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", getattr(type, "__name__", "answer"))[:64]
        self.tool: Tool = ForeignTool(
            self._read,
            name=ANSWER_TOOL,
            description="Give your final answer. Call this once, when you have all that you need.",
            parameters=self.schema,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputSchema, (self.type,)

    def parse(self, answer: AssistantMessage | ToolCall | str) -> Any:
        """The value in a reply, whichever way it was given. An invalid one raises `ValueError`."""
        if isinstance(answer, AssistantMessage):
            if answer.finish_reason == "length":  # what came may be valid, and still lack a part
                raise ValueError("the reply was cut off before its end")
            calls = (call for call in answer.tool_calls if call.name == ANSWER_TOOL)
            answer = next(calls, None) or answer.content
        if isinstance(answer, ToolCall):
            if answer.broken_args is None:
                return self._read(answer.args)
            answer = answer.broken_args
        return self._read(_json_in(answer))

    def _read(self, data: Any) -> Any:
        if self._boxed and isinstance(data, dict) and data.keys() == {"value"}:
            data = data["value"]
        data = self._coerce(data)
        if self._check is not None:
            self._check(data)
        return data if self._typed is None else self._typed.read(data)


def _boxed(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object whose "value" fits this one."""

    def moved(node: Any) -> Any:
        if not isinstance(node, dict):
            return [*map(moved, node)] if isinstance(node, list) else node
        node = {key: moved(part) for key, part in node.items()}
        if isinstance(target := node.get("$ref"), str) and re.match(r"#($|/(?!\$defs/))", target):
            node["$ref"] = f"#/properties/value{target[1:]}"
        return node

    inner = moved(schema)
    outer = {key: inner.pop(key) for key in ("$schema", "$defs") if key in inner}
    return outer | {"type": "object", "properties": {"value": inner}, "required": ["value"]}


def _json_in(text: str) -> Any:
    """The JSON that a reply is, or else that of the one Markdown code block in it."""
    try:
        return _decoded(text)
    except ValueError:
        if not (blocks := _code_blocks(text)):
            raise
    if len(blocks) > 1:
        raise ValueError(f"it has {len(blocks)} code blocks, where one JSON value was expected")
    return _decoded(blocks[0])


def _decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it must be one JSON value and nothing else ({error})") from None


def _code_blocks(text: str) -> list[str]:
    if found := _WHOLE_FENCE.fullmatch(text.strip()):
        return [found[1]]
    # JSON has no line break in a string, so no line of it ends with a fence.
    return _FENCE.split(text)[1::2]
