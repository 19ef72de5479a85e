"""Sending the model only the end of the history."""

from __future__ import annotations

from enfold import ContextOverflowError, Middleware, ModelFlow, ModelRequest, UserMessage
from enfold.tokens import Shortener, estimate_tokens, group_end

from ._sizes import Size, TokenCounter, absolute, checked_size, group_start, preamble
from ._tally import Tally


class TrimMessages(Middleware):
    """Leave all but the last `keep` of the history out of each request. The thread keeps it all.

    `keep` is ("messages", n), ("tokens", n) or ("fraction", f) of the model's window. Sent even
    beyond it are leading system messages, the user's latest message, and the newest reply with
    its tool results.
    """

    def __init__(
        self, keep: Size = ("messages", 20), *, token_counter: TokenCounter = estimate_tokens
    ) -> None:
        self.keep = checked_size(keep, "keep")
        self.token_counter = token_counter

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        request = self._trimmed(request)
        shorter = Shortener(request)
        while True:
            try:
                yield request
                return
            except ContextOverflowError as error:
                request = shorter(error)

    def _trimmed(self, request: ModelRequest) -> ModelRequest:
        messages = request.messages
        first = preamble(messages)
        if first == len(messages) or (start := self._start(request)) <= first:
            return request
        # Begin with a user's message: the next one or, within the latest turn, that turn's own.
        later = (n for n in range(start, len(messages)) if isinstance(messages[n], UserMessage))
        if (turn := next(later, None)) is not None:
            kept = messages[turn:]
        else:
            earlier = (messages[n] for n in reversed(range(first, start)))
            task = next((one for one in earlier if isinstance(one, UserMessage)), None)
            kept = messages[start:] if task is None else [task, *messages[start:]]
        return request.replace(messages=[*messages[:first], *kept])

    def _start(self, request: ModelRequest) -> int:
        messages = request.messages
        unit, room = absolute(self.keep, request.model)
        newest = group_start(messages, len(messages) - 1)
        if unit == "messages":
            dropped = len(messages) - int(room)
            return min(newest, group_end(messages, dropped - 1)) if dropped > 0 else 0
        tally = Tally.of(f"{self.name}:{room}", messages, request.run, self.token_counter)
        while tally.tokens > room and tally.start < newest:
            end = group_end(messages, tally.start)
            tally.tokens -= tally.count(messages[tally.start : end])
            tally.start = end
        tally.save(request.run)
        return min(tally.start, newest)
