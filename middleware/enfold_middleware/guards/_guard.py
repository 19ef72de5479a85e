"""Where a guard stands: at the input, around the model, and around tools."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, TypeVar

from enfold import (
    AssistantMessage,
    Message,
    Middleware,
    ModelFlow,
    ModelRequest,
    RejectedError,
    Run,
    ToolFlow,
    ToolRequest,
)

from ._pacing import give_way

M = TypeVar("M", bound=Message)
Source = Literal["input", "output", "tool result"]


class BlockedError(RejectedError):
    """A guard stopped the run. Nothing in the error quotes what was found.

    `guard` is the middleware's name, `source` is "input", "output" or "tool result", and
    `categories` says what kind of content it was. A served client gets the `status` 422, or 503
    if the content could not be checked, which is no fault of the caller's.
    """

    def __init__(
        self,
        message: str,
        *,
        guard: str = "",
        source: str = "",
        categories: Sequence[str] = (),
        reason: str | None = None,
        status: int = 422,
    ) -> None:
        super().__init__(message, reason=reason)
        self.status = status
        self.guard = guard
        self.source = source
        self.categories = tuple(categories)


class Guard(Middleware, ABC):
    """Passes each message through `_screen` once, as it enters the run.

    Replies and results are screened innermost, in the attempt hooks, so that other middleware
    see only what is left. The call hooks catch what a middleware made up, such as a cached reply.
    """

    guard = True
    _edits_requests = False  # whether `_to_model` and `_to_tool` have anything to do

    def __init__(self, input: bool, output: bool, tool_results: bool) -> None:
        wanted = {"input": input, "output": output, "tool result": tool_results}
        self._sources = {source for source, is_on in wanted.items() if is_on}
        if not self._sources:
            raise ValueError(
                f"{self.name} would check nothing. Turn it on for input, output or tool results."
            )

    @abstractmethod
    async def _screen(self, message: M, source: Source, run: Run) -> M:
        """The message as it may go on. One with nothing to remove is returned as it is."""

    def _is_clear(self, message: Message) -> bool:
        """True if a glance shows that `_screen` has nothing to do."""
        return False

    def uses(self, hook: str) -> bool:
        if hook == "transform_input":
            return "input" in self._sources
        if hook.startswith("wrap_tool"):
            return self._sources != {"input"}
        return "output" in self._sources

    async def transform_input(self, messages: list[Message], run: Run) -> list[Message]:
        screened: list[Message] = []
        for one in messages:
            if screened:
                await give_way()
            passes = one.role == "system" or self._is_clear(one)
            screened.append(one if passes else await self._screen(one, "input", run))
        return screened

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        reply = yield await self._to_model(request) if self._edits_requests else request
        if request.purpose == "reply" and "output" in self._sources and not self._is_clear(reply):
            screened = await self._screen(reply, "output", request.run)
            self._note(request.run, None, reply, screened)
            if screened is not reply:
                yield screened

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        reply = yield request
        if not (self._is_clear(reply) or self._has_screened(request.run, None, reply)):
            yield await self._screen(reply, "output", request.run)

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        try:
            result = yield request
        except Exception as error:
            # Screen the error too, because a middleware may turn its text into a result.
            if self._source_of(request):
                await self._screen_error(error, request.run)
            raise
        if not self._is_clear(result) and (source := self._source_of(request)):
            screened = await self._screen(result, source, request.run)
            self._note(request.run, request.tool_call.id, result, screened)
            if screened is not result:
                yield screened

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        result = yield await self._to_tool(request) if self._edits_requests else request
        if self._is_clear(result) or self._has_screened(request.run, request.tool_call.id, result):
            return
        if source := self._source_of(request):
            yield await self._screen(result, source, request.run)

    def _note(self, run: Run, call_id: str | None, given: Message, screened: Message) -> None:
        """Keep a call's result, or the reply, with the guards that are done with it.

        `given` is not kept, since any middleware can read `run.locals`.
        """
        last, earlier = run.locals.get((Guard, call_id), (None, ()))
        done = [*earlier, self] if last is given else [self]
        if screened is not given:
            # A guard that passed it at a glance left no note, and must not screen the replacements.
            hooks = run.hooks["wrap_model_call" if call_id is None else "wrap_tool_call"]
            guards = [hook.owner for hook in hooks if isinstance(hook.owner, Guard)]
            done += [one for one in guards if one._is_clear(given)]
        run.locals[Guard, call_id] = screened, done

    def _has_screened(self, run: Run, call_id: str | None, message: Message) -> bool:
        last, done = run.locals.get((Guard, call_id), (None, ()))
        return last is message and self in done

    async def _to_model(self, request: ModelRequest) -> ModelRequest:
        return request

    async def _to_tool(self, request: ToolRequest) -> ToolRequest:
        return request

    async def _screen_error(self, error: Exception, run: Run) -> None:
        said = AssistantMessage(str(error))
        try:
            text = (await self._screen(said, "tool result", run)).content
        except BlockedError as blocked:
            raise blocked from None
        if text == said.content:
            return
        error.args = (text,)
        # This error builds its text from other fields than `args`, so it has to be replaced.
        if str(error) not in (text, repr(text)):
            raise RuntimeError(f"{type(error).__name__}: {text}") from None
        error.__cause__, error.__suppress_context__ = None, True

    def _source_of(self, request: ToolRequest) -> Source | None:
        if "output" in self._sources and request.tool is not None and request.tool.return_direct:
            return "output"
        return "tool result" if "tool result" in self._sources else None

    def _blocked(self, source: Source, *categories: str) -> BlockedError:
        return BlockedError(
            f"{self.name} blocked the {source} ({', '.join(categories)}). It was not stored, and "
            "the thread can go on with a new message.",
            guard=self.name,
            source=source,
            categories=categories,
            reason=f"The {source} was blocked ({', '.join(categories)}).",
        )
