"""Clearing old tool results from what the model is sent."""

from __future__ import annotations

from enfold import (
    AssistantMessage,
    ContextOverflowError,
    Message,
    Middleware,
    ModelFlow,
    ModelRequest,
    ToolMessage,
)
from enfold.tokens import Shortener, estimate_tokens, group_end

from .._options import check_count
from .._tool_names import Tools, names_of
from ._sizes import Size, TokenCounter, absolute, checked_size, group_start
from ._tally import Tally


class ContextEditing(Middleware):
    """Once a request exceeds `trigger` tokens, clear all but its last `keep` tool results.

    What was cleared is remembered, and the edited request is what gets measured, so the prompt
    only grows, and stays cacheable, until it exceeds the trigger again. The thread keeps it all.
    `trigger` may also be ("fraction", f). With `clear_at_least`, clearing goes oldest first and
    stops once that many tokens are freed. The results of one reply stay or go together.
    """

    def __init__(
        self,
        *,
        trigger: int | Size = 100_000,
        keep: int = 3,
        clear_at_least: int = 0,
        clear_tool_inputs: bool = False,
        exclude_tools: Tools = (),
        placeholder: str = "[cleared]",
        token_counter: TokenCounter = estimate_tokens,
    ) -> None:
        check_count("keep", keep, 0)
        check_count("clear_at_least", clear_at_least, 0)
        self.trigger = checked_size(
            ("tokens", trigger) if isinstance(trigger, int) else trigger, "trigger"
        )
        self.keep = keep
        self.clear_at_least = clear_at_least
        self.clear_tool_inputs = clear_tool_inputs
        self.exclude_tools = frozenset(names_of(exclude_tools))
        self.placeholder = placeholder
        self.token_counter = token_counter
        self._key = f"{self.name}:{self.trigger[1]}:{','.join(sorted(self.exclude_tools))}"

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        request = self._cleared(request)
        shorter = Shortener(request)
        while True:
            try:
                yield request
                return
            except ContextOverflowError as error:
                request = shorter(error)

    def _cleared(self, request: ModelRequest) -> ModelRequest:
        messages, run = request.messages, request.run
        tally = Tally.of(self._key, messages, run, self.token_counter)
        unit, limit = absolute(self.trigger, request.model)
        if (tally.tokens if unit == "tokens" else len(messages)) > limit:
            self._clear_more(messages, tally)
        tally.save(run)
        if not tally.start:
            return request
        # The edited part is kept from step to step, for as long as its originals are the same.
        originals, edited = run.locals.get(self, ([], []))
        if len(originals) > tally.start or messages[: len(originals)] != originals:
            originals, edited = [], []
        edited = edited + self._edited(messages[len(originals) : tally.start])
        run.locals[self] = messages[: tally.start], edited
        return request.replace(messages=edited + messages[tally.start :])

    def _clear_more(self, messages: list[Message], tally: Tally) -> None:
        stop, spared = len(messages), 0
        while spared < self.keep and stop > tally.start:
            start = group_start(messages, stop - 1)
            spared += len(self._clearable(messages[start]))
            stop = start
        goal = tally.tokens - self.clear_at_least
        while tally.start < stop and not (self.clear_at_least and tally.tokens <= goal):
            group = messages[tally.start : group_end(messages, tally.start)]
            if self._clearable(group[0]):
                tally.tokens += tally.count(self._edited(group)) - tally.count(group)
            tally.start += len(group)

    def _clearable(self, message: Message) -> set[str]:
        calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
        return {call.id for call in calls if call.name not in self.exclude_tools}

    def _edited(self, messages: list[Message]) -> list[Message]:
        edited: list[Message] = []
        ids: set[str] = set()
        for message in messages:
            if isinstance(message, AssistantMessage):
                ids = self._clearable(message)
                if ids and self.clear_tool_inputs:
                    calls = [
                        call.replace(args={}, broken_args=None) if call.id in ids else call
                        for call in message.tool_calls
                    ]
                    message = message.replace(tool_calls=tuple(calls))
            elif isinstance(message, ToolMessage) and message.tool_call_id in ids:
                message = message.replace(content=self.placeholder)
            edited.append(message)
        return edited
