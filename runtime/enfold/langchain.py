"""LangChain tools, as they are. For chat models, see `enfold.models.LangChainModel`."""

from __future__ import annotations

import asyncio
import copy
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import msgspec

from ._api.run import Run
from ._api.tool import ForeignTool, Tool
from ._support.extras import needs_extra
from ._values.files import bare_type, wire_filename
from ._values.input import file_part
from .errors import EnfoldError
from .messages import Content, File, Image, Part, ToolMessage

with needs_extra("langchain"):
    from langchain_core import messages as lc
    from langchain_core.tools import BaseTool, InjectedToolCallId
    from langchain_core.tools.base import get_all_basemodel_annotations
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langchain_core.utils.pydantic import get_fields

__all__ = ["from_langchain_tool"]


def from_langchain_tool(tool: BaseTool) -> Tool:
    """A LangChain tool as a `Tool`. An agent calls this for each one that it is given."""
    if not isinstance(tool, BaseTool):
        raise TypeError(
            f"This {type(tool).__name__} is not a LangChain tool. For a toolkit, pass its "
            "get_tools(); for a runnable, its as_tool()."
        )
    if needed := [name for name, required in _injected(tool).items() if required]:
        raise TypeError(
            f"The LangChain tool {tool.name!r} expects LangGraph to inject {needed[0]!r}. Write "
            "it with enfold's @tool, where a parameter annotated `Run` has the state and context."
        )
    described = convert_to_openai_tool(tool)["function"]
    # LangChain would abandon a sync tool's thread on cancellation, so enfold runs those itself.
    is_async = getattr(tool, "coroutine", type(tool)._arun is not BaseTool._arun)
    return _LangChainTool(
        partial(_ainvoke if is_async else _invoke, tool),
        name=tool.name,
        description=described.get("description", ""),
        parameters=described.get("parameters") or {"type": "object", "properties": {}},
        return_direct=tool.return_direct,
    )


class _LangChainTool(ForeignTool):
    function: partial[Any]

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """Check the arguments early, so that a mistake in them goes back to the model."""
        tool: BaseTool = self.function.args[0]
        if forged := args.keys() & _injected(tool):
            raise ValueError(f"Unknown argument {min(forged)!r}.")
        if isinstance(tool.args_schema, dict):  # LangChain does not enforce a JSON Schema
            super().validate(args)
        elif tool.args_schema is None and hasattr(tool, "func"):  # it takes one string
            if len(args) != 1:
                raise ValueError("This tool takes exactly one argument.")
        elif isinstance(schema := tool.tool_call_schema, type) and not tool.handle_validation_error:
            # `tool_call_schema` lacks the validators, and is for when some fields are injected.
            full = tool.get_input_schema()
            (full if get_fields(full).keys() == get_fields(schema).keys() else schema)(**args)
        return {"args": copy.deepcopy(args)}  # LangChain writes into them


def _injected(tool: BaseTool) -> dict[str, bool]:
    """The arguments that are hidden from the model, and whether a caller has to supply each."""
    if not isinstance(tool.args_schema, type):
        return {}
    shown = get_fields(tool.tool_call_schema)  # type: ignore[arg-type]
    hints = get_all_basemodel_annotations(tool.args_schema)
    injected = {}
    for name, field in get_fields(tool.args_schema).items():
        if name not in shown:
            marks = getattr(hints.get(name), "__metadata__", ())
            is_id = any(m is InjectedToolCallId or isinstance(m, InjectedToolCallId) for m in marks)
            required = field.is_required() if hasattr(field, "is_required") else field.required
            injected[name] = bool(required) and not is_id
    return injected


def _invoke(tool: BaseTool, args: dict[str, Any], run: Run) -> Any:
    returned: list[Any] = []

    @wraps(tool._run)
    def noting(*args: Any, **kwargs: Any) -> Any:
        returned.append(tool._run(*args, **kwargs))
        return returned[-1]

    output = tool.model_copy(update={"_run": noting}).invoke(_call(tool, args, run))
    return _result(tool, output, returned)


async def _ainvoke(tool: BaseTool, args: dict[str, Any], run: Run) -> Any:
    needs_asyncio(f"The async LangChain tool {tool.name}")
    returned: list[Any] = []

    @wraps(tool._arun)
    async def noting(*args: Any, **kwargs: Any) -> Any:
        returned.append(await tool._arun(*args, **kwargs))
        return returned[-1]

    output = await tool.model_copy(update={"_arun": noting}).ainvoke(_call(tool, args, run))
    return _result(tool, output, returned)


def _call(tool: BaseTool, args: dict[str, Any], run: Run) -> lc.ToolCall:
    assert run.tool_call is not None
    return lc.ToolCall(type="tool_call", id=run.tool_call.id, name=tool.name, args=args)


def _result(tool: BaseTool, output: Any, returned: list[Any]) -> Any:
    """LangChain's message, or what the function `returned` if the message is only its `str()`."""
    if not isinstance(output, lc.ToolMessage):
        raise TypeError(
            f"The LangChain tool {tool.name!r} returned a {type(output).__name__}, which only "
            "LangGraph can act on. Write it with enfold's @tool, and update state through `run`."
        )
    if returned and output.status != "error":
        value = returned[-1][0] if tool.response_format == "content_and_artifact" else returned[-1]
        if output.content == str(value):
            return value
    content: Content
    if isinstance(output.content, str):
        content = output.content
    else:
        content = [_part(block) for block in output.content_blocks]
    return ToolMessage(content, is_error=output.status == "error")


def _part(block: Any) -> Part:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] == "image" and (block.get("url") or block.get("base64")):
        return Image(block.get("url") or f"data:{block.get('mime_type')};base64,{block['base64']}")
    if block["type"] == "text-plain" and block.get("text") is not None:
        data = str(block["text"]).encode(errors="replace")
        return File(data, "text/plain", str(block.get("title") or ""))
    if block["type"] in ("file", "text-plain") and block.get("base64"):
        with suppress(ValueError):
            return file_part({"filename": block.get("title"), **block})
        return "[A file that cannot be read: it has no media type, or its data is not base64.]"
    return msgspec.json.encode(block.get("value", block), enc_hook=str).decode()


def to_blocks(content: Content) -> str | list[Any]:
    """Content in LangChain's standard form."""
    return content if isinstance(content, str) else [_block(part) for part in content]


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, File):
        file = {"type": "file", "mime_type": bare_type(part), "base64": part.base64}
        return file | {"extras": {"filename": wire_filename(part)}}
    if inline := part.inline():
        return {"type": "image", "mime_type": inline[0], "base64": inline[1]}
    return {"type": "image", "url": part.url}


def needs_asyncio(what: str) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise EnfoldError(
            f"{what} runs on asyncio only. Use asyncio, or one of enfold's own in its place."
        ) from None
