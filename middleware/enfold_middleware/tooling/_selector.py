"""Having a model pick the tools that a request needs."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec

from enfold import (
    BadReplyError,
    Message,
    Middleware,
    Model,
    ModelError,
    ModelFlow,
    ModelRequest,
    OutputSchema,
    Run,
    Tool,
)
from enfold.models import resolve_model

from .._options import check_count
from .._tool_names import Named, Tools, name_of, names_of, refuse_unknown
from ._common import recent_messages, without

logger = logging.getLogger("enfold.tooling")

_PROMPT = """\
Pick the tools that an assistant may need for the user's latest message, the most useful first. \
Do not answer the message. Reply in JSON, with the names of the tools under "tools"."""
_MOST_LISTED = 200  # providers limit the values of an enum


class _Selection(msgspec.Struct):
    tools: list[Any]


_READER = OutputSchema(_Selection)  # more lenient than the schema that is sent


class ToolSelector(Middleware):
    """Once per user turn, have `model` pick the tools to offer; by default the request's model.

    `always_include`, and the tools that middleware bring, are offered on top of `max_tools`.
    Names that the model makes up are ignored.
    An unusable reply is asked for again `max_retries` times. After that, or if the model fails,
    `on_parsing_failure` says what is offered: "all", "none", a list of tools, or "error" to
    raise. A tool that was not picked does not run.
    """

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        max_tools: int | None = None,
        always_include: Tools = (),
        system_prompt: str = _PROMPT,
        max_retries: int = 0,
        on_parsing_failure: Literal["all", "none", "error"] | list[Named] = "all",
        check_names: bool = True,
    ) -> None:
        if max_tools is not None:
            check_count("max_tools", max_tools, 1)
        check_count("max_retries", max_retries, 0)
        is_list = isinstance(on_parsing_failure, list)
        if not is_list and on_parsing_failure not in ("all", "none", "error"):
            raise ValueError('on_parsing_failure is "all", "none", "error" or a list of tools.')
        self.model = None if model is None else resolve_model(model)
        self.models = [self.model] if self.model else []
        self.max_tools = max_tools
        self.always_include = frozenset(names_of(always_include))
        self.system_prompt = system_prompt
        self.max_retries = max_retries
        self.on_parsing_failure = on_parsing_failure
        self._fallback = names_of(on_parsing_failure) if is_list else []
        self._check_names = check_names
        if "*" in (*self.always_include, *self._fallback):
            raise ValueError('ToolSelector needs tools by name, and "*" names none. List them.')

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names:
            refuse_unknown(self.name, [*self.always_include, *self._fallback], tools)

    def transform_input(self, messages: list[Message], run: Run) -> None:
        run.update(unselected_tools=None)

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        # Store the tools that were not picked, so that a tool which is added later is offered.
        hidden = request.state.get("unselected_tools")
        if hidden is None:
            kept = self.always_include | _brought_by_middleware(request.run)
            tools = [tool for tool in request.tools if tool.name not in kept]
            picked = await self._pick(request, tools) if tools else []
            hidden = [tool.name for tool in tools if tool.name not in picked]
            request.run.update(unselected_tools=hidden)
        yield without(request, {*hidden})

    async def _pick(self, request: ModelRequest, tools: list[Tool]) -> list[str]:
        try:
            for _ in range(self.max_retries):
                with suppress(BadReplyError):
                    return await self._ask(request, tools)
            return await self._ask(request, tools)
        except ModelError as error:
            if self.on_parsing_failure == "error":
                raise
            names = [t.name for t in tools] if self.on_parsing_failure == "all" else self._fallback
            problem = type(error).__name__
            logger.warning("%s falls back on %d tools: %s", self.name, len(names), problem)
            return names

    async def _ask(self, request: ModelRequest, tools: list[Tool]) -> list[str]:
        names = [tool.name for tool in tools]
        name = {"type": "string", **({"enum": names} if len(names) <= _MOST_LISTED else {})}
        properties = {"tools": {"type": "array", "items": name}}
        listing = "".join(f"\n- {tool.name}: {tool.description[:300]}" for tool in tools)
        most = f" (pick at most {self.max_tools})" if self.max_tools else ""
        model = self.model or request.model
        reply = await model.ask(
            f"Conversation:\n{recent_messages(request.messages)}",
            system_prompt=f"{self.system_prompt}\n\nTools{most}:{listing}",
            output=OutputSchema(
                {"type": "object", "properties": properties, "required": ["tools"]}
            ),
            purpose="tool_selection",
        )
        try:
            given = _READER.parse(reply).tools
        except ValueError:
            raise BadReplyError("The reply has no list of tools.", model=model.id) from None
        known = [*dict.fromkeys(one for one in given if one in names)]
        kept = self.always_include | _brought_by_middleware(request.run)
        if not known and any(str(one) not in kept for one in given):
            raise BadReplyError("The reply names no tool that exists.", model=model.id)
        return known[: self.max_tools]


def _brought_by_middleware(run: Run) -> set[str]:
    """A middleware tells the model when to call these, so the user's message is no guide."""
    return {name_of(tool) for one in run.middleware for tool in one.tools}
