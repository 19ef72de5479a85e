"""Where a guard stands: at the input, around the model, and around tools."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, TypeVar

from enfold import (
    EnfoldError,
    Message,
    Middleware,
    ModelFlow,
    ModelRequest,
    Run,
    SystemMessage,
    ToolFlow,
    ToolRequest,
)

M = TypeVar("M", bound=Message)
Source = Literal["input", "output", "tool result"]


class BlockedError(EnfoldError):
    """A guard stopped the run. Nothing in the error quotes what was found.

    `guard` is the middleware's name, `source` is "input", "output" or "tool result", and
    `categories` says what kind of content it was.
    """

    def __init__(
        self, message: str, *, guard: str = "", source: str = "", categories: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.guard = guard
        self.source = source
        self.categories = tuple(categories)


class Guard(Middleware, ABC):
    """Passes each message through `_screen` once, as it enters the run.

    Replies and results are screened innermost, in the attempt hooks, so that other middleware
    see only what is left. The call hooks catch what a middleware made up, such as a cached reply.
    """

    guard = True

    def __init__(self, input: bool, output: bool, tool_results: bool) -> None:
        if not (input or output or tool_results):
            raise ValueError(
                f"{self.name} would check nothing. Turn it on for input, output or tool results."
            )
        self._input, self._output, self._tool_results = input, output, tool_results

    @abstractmethod
    async def _screen(self, message: M, source: Source, run: Run) -> M:
        """The message as it may go on. One with nothing to remove is returned as it is."""

    def uses(self, hook: str) -> bool:
        if hook == "transform_input":
            return self._input
        if hook.startswith("wrap_tool"):
            return self._tool_results or self._output
        return self._output

    async def transform_input(self, messages: list[Message], run: Run) -> list[Message]:
        return [
            one if isinstance(one, SystemMessage) else await self._screen(one, "input", run)
            for one in messages
        ]

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        reply = yield request
        if request.purpose == "reply":
            reply = await self._screen(reply, "output", request.run)
            request.run.locals[Guard, "reply"] = reply
            yield reply

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        reply = yield request
        if reply is not request.run.locals.get((Guard, "reply")):
            yield await self._screen(reply, "output", request.run)

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        result = yield request
        if source := self._source_of(request):
            result = await self._screen(result, source, request.run)
            request.run.locals[self._key_of(request)] = result
            yield result

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        result = yield request
        source = self._source_of(request)
        if source and result is not request.run.locals.get(self._key_of(request)):
            yield await self._screen(result, source, request.run)

    def _source_of(self, request: ToolRequest) -> Source | None:
        if self._output and request.tool is not None and request.tool.return_direct:
            return "output"
        return "tool result" if self._tool_results else None

    def _key_of(self, request: ToolRequest) -> object:
        return Guard, request.run.idempotency_key

    def _blocked(self, source: Source, *categories: str) -> BlockedError:
        return BlockedError(
            f"{self.name} blocked the {source} ({', '.join(categories)}). It was not stored, and "
            "the thread can go on with a new message.",
            guard=self.name,
            source=source,
            categories=categories,
        )
