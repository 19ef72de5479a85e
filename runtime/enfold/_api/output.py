"""Structured output: asking for a typed answer, and reading it."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from .._values.schema import SchemaCheck, convert, json_schema
from ..messages import AssistantMessage, ToolCall
from .tool import ForeignTool, Tool

ANSWER_TOOL = "final_answer"


class OutputSchema:
    """A type that a model's answer must have, or a JSON Schema for it.

    A model that can enforce `schema` answers in JSON. Any other is made to call `tool`.
    """

    def __init__(self, type: Any) -> None:
        self.type = type
        self._check = SchemaCheck(type, "output_type") if isinstance(type, dict) else None
        try:
            schema = type if isinstance(type, dict) else json_schema(type)
        except TypeError as error:
            raise TypeError(
                f"The output type {type!r} has no JSON form: {error}. Use a Struct, a dataclass, "
                "a TypedDict or a pydantic model."
            ) from None
        self._boxed = schema.get("type") != "object"  # providers want an object at the top
        if self._boxed:
            inner = dict(schema)
            schema = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            schema |= {"type": "object", "properties": {"value": inner}, "required": ["value"]}
        self.schema: dict[str, Any] = schema
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", getattr(type, "__name__", "answer"))[:64]
        self.tool: Tool = ForeignTool(
            self._read,
            name=ANSWER_TOOL,
            description="Give your final answer. Call this once, when you have all that you need.",
            parameters=schema,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputSchema, (self.type,)

    def parse(self, answer: AssistantMessage | ToolCall | str) -> Any:
        """The value in a reply, whichever way it was given. A misfit is a `ValueError`."""
        if isinstance(answer, AssistantMessage):
            if answer.finish_reason == "length":  # what came may be valid, and still lack a part
                raise ValueError("the reply was cut off before its end")
            calls = (call for call in answer.tool_calls if call.name == ANSWER_TOOL)
            answer = next(calls, None) or answer.content
        if isinstance(answer, ToolCall):
            if answer.broken_args is None:
                return self._read(answer.args)
            answer = answer.broken_args
        return self._read(msgspec.json.decode(answer))

    def _read(self, data: Any) -> Any:
        if self._boxed and isinstance(data, dict) and data.keys() == {"value"}:
            data = data["value"]
        if self._check is None:
            return convert(data, self.type)
        self._check(data)
        return data
