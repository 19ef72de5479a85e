"""Replacing the old part of a history with a summary."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from enfold import (
    ContextOverflowError,
    Message,
    Middleware,
    Model,
    ModelFlow,
    ModelRequest,
    Run,
    State,
    Update,
)
from enfold.models import resolve_model
from enfold.tokens import Shortener, estimate_tokens

from .._calling import maybe_await
from .._options import check_count
from .._summaries import as_summary, is_summary
from ._sizes import Size, TokenCounter, Unit, absolute, checked_size, group_start, preamble
from ._summarizer import PROMPT, summarize
from ._tally import Tally

logger = logging.getLogger("enfold.context")

Condition = Size | Mapping[Unit, float]
Summarizer = Callable[[list[Message]], Awaitable[str] | str]

_LONGEST_OPENING = 1000  # tokens of a first request that is kept after later ones have come
_DEFAULT_WINDOW = 32_000


class _Cut(NamedTuple):
    """The indexes of the messages that stay ahead of the summary, that go, and that follow it."""

    ahead: list[int]
    removed: list[int]
    behind: list[int]

    def apply(self, messages: Sequence[Message], summary: Message) -> list[Message]:
        return [*(messages[n] for n in self.ahead), summary, *(messages[n] for n in self.behind)]


class Summarization(Middleware):
    """Once the history reaches `trigger`, replace all but its last `keep` with a summary.

    A size is ("tokens", n), ("messages", n) or ("fraction", f) of the agent's window. As the
    trigger, a list of sizes means any of them, a dict all of them, and None only an overflow
    error, which always triggers.

    `model`, by default the agent's, writes the summary. It reads all that is removed, in pieces
    of `trim_tokens_to_summarize`. `summarizer` takes its place: another model, or a function
    from those messages to the summary. If either fails, the history stays as it is.
    """

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        trigger: Condition | list[Condition] | None = ("tokens", 4000),
        keep: Size = ("messages", 20),
        summary_prompt: str = PROMPT,
        token_counter: TokenCounter = estimate_tokens,
        trim_tokens_to_summarize: int | None = None,
        summarizer: Model | str | Summarizer | None = None,
    ) -> None:
        if trim_tokens_to_summarize is not None:
            check_count("trim_tokens_to_summarize", trim_tokens_to_summarize, 1)
        self._function = None
        if callable(summarizer):
            self._function = summarizer
        elif summarizer is not None:
            model = summarizer
        self.model = None if model is None else resolve_model(model)
        self.models = [self.model] if self.model else []
        self.keep = checked_size(keep, "keep")
        self.summary_prompt = summary_prompt
        self.token_counter = token_counter
        self.trim_tokens_to_summarize = trim_tokens_to_summarize
        conditions = trigger if isinstance(trigger, list) else [] if trigger is None else [trigger]
        self._triggers = [_all_of(condition) for condition in conditions]

    def uses(self, hook: str) -> bool:
        return hook != "before_model" or bool(self._triggers)

    async def before_model(self, state: State, run: Run) -> Update:
        assert run.agent is not None
        messages, model = state["messages"], run.agent.model
        tally = Tally.of(self.name, messages, run, self.token_counter)
        tally.save(run)
        if not self._is_due(len(messages), tally.tokens, model):
            return None
        cut = self._cut(messages, absolute(self.keep, model), _LONGEST_OPENING)
        if cut is None or not self._is_worth_it(cut, messages, tally, model):
            return None
        summary = await self._summary(cut, messages, model)
        return None if summary is None else {"messages": cut.apply(messages, summary)}

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        """On an overflow, summarize down to `keep`, then further, and then cut the tool results."""
        least: Size = ("messages", 1)
        attempts = [(self.keep, _LONGEST_OPENING), (least, _LONGEST_OPENING), (least, 0)]
        shorter = None
        while True:
            try:
                yield request
                return
            except ContextOverflowError as error:
                # A hook further out may have changed the messages. If it kept their places, the
                # same cut fits the history; if not, only this request can be shortened.
                sent, history = request.messages, request.state["messages"]
                in_step = [one.role for one in sent] == [one.role for one in history]
                source, cut = history if in_step else sent, None
                while attempts and cut is None:
                    keep, opening = attempts.pop(0)
                    cut = self._cut(source, absolute(keep, request.model), opening)
                if cut is None or not (summary := await self._summary(cut, source, request.model)):
                    attempts, shorter = [], shorter or Shortener(request)
                    request = shorter(error)
                    continue
            if in_step:
                request.run.update(messages=cut.apply(history, summary))
            request = request.replace(messages=cut.apply(sent, summary))

    def _is_due(self, length: int, tokens: int, model: Model) -> bool:
        has = {"messages": length, "tokens": tokens}
        return any(
            all(has[unit] >= limit for unit, limit in (absolute(size, model) for size in sizes))
            for sizes in self._triggers
        )

    def _is_worth_it(self, cut: _Cut, messages: list[Message], tally: Tally, model: Model) -> bool:
        """When what is kept reaches the trigger by itself, do not summarize at every step."""
        new = [messages[n] for n in cut.removed if not is_summary(messages[n])]
        if len(new) == len(cut.removed):
            return True
        gain = tally.count(new)
        helps = not self._is_due(len(messages) - len(new), tally.tokens - gain, model)
        return helps or gain >= tally.tokens / 4

    def _cut(self, messages: Sequence[Message], keep: Size, longest_opening: int) -> _Cut | None:
        first = preamble(messages)
        if first == len(messages):
            return None
        tail = self._tail_start(messages, keep)
        asked = [n for n, one in enumerate(messages) if one.role == "user" and not is_summary(one)]
        ahead = [*range(first)]
        behind = [n for n in asked[-1:] if n < tail]
        is_old = len(asked) > 1 and asked[0] < tail
        if is_old and self.token_counter([messages[asked[0]]]) <= longest_opening:
            ahead.append(asked[0])
        kept = {*ahead, *behind}
        removed = [n for n in range(first, tail) if n not in kept]
        if all(is_summary(messages[n]) for n in removed):
            return None
        return _Cut(ahead, removed, [*behind, *range(tail, len(messages))])

    def _tail_start(self, messages: Sequence[Message], keep: Size) -> int:
        """Messages are rounded up to whole groups, and tokens down. The newest group stays."""
        unit, room = keep
        if unit == "messages":
            return group_start(messages, max(0, len(messages) - int(room)))
        start = group_start(messages, len(messages) - 1)
        room -= self.token_counter(messages[start:])
        while start:
            earlier = group_start(messages, start - 1)
            room -= self.token_counter(messages[earlier:start])
            if room < 0:
                break
            start = earlier
        return start

    async def _summary(self, cut: _Cut, messages: list[Message], main: Model) -> Message | None:
        # The requests that stay are shown too, since they say what matters in the rest.
        shown = [*cut.ahead[preamble(messages) :], *cut.removed]
        shown += [n for n in cut.behind[:1] if n < cut.removed[-1]]
        try:
            return as_summary(await self._write([messages[n] for n in sorted(shown)], main))
        except Exception as error:
            problem = type(error).__name__  # its text may quote the conversation
            logger.warning("%s left the history alone: the summary raised %s", self.name, problem)
            return None

    async def _write(self, messages: list[Message], main: Model) -> str:
        if self._function is not None:
            if not (text := (await maybe_await(self._function(messages))).strip()):
                raise ValueError("The summary is empty.")
            return text
        model = self.model or main
        piece = self.trim_tokens_to_summarize or (model.context_window or _DEFAULT_WINDOW) // 2
        return await summarize(messages, model, self.summary_prompt, piece)


def _all_of(condition: Condition) -> list[Size]:
    sizes = condition.items() if isinstance(condition, Mapping) and condition else [condition]
    return [checked_size(size, "trigger") for size in sizes]
