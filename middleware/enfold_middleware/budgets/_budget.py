"""A cap in tokens or money."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from typing import Literal

import anyio

from enfold import (
    AssistantMessage,
    BadReplyError,
    Message,
    MiddlewareError,
    Model,
    ModelFlow,
    ModelRequest,
    Run,
    Usage,
)

from .._options import check_numbers, one_of
from .._prices import Prices, checked_prices, cost_of, price_list
from ..context import estimate_tokens
from ._ledger import Ledger, Per
from ._model_calls import ModelLimit

_LEFT_OUT = "[This was larger than the whole budget, and is left out.]"


class Budget(ModelLimit):
    """Cap the tokens or US dollars of each run, or with `per="thread"` of each thread.

    Retries, side calls and child runs draw on the same budget. A request is not sent if its
    input, by estimate, does not fit in what is left; the last reply may overshoot. The run then
    ends with a notice, or with `LimitError` if `exit_behavior` is "error". `prices` are as for
    `cost_of`.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cost: float | None = None,
        per: Literal["run", "thread"] = "run",
        exit_behavior: Literal["end", "error"] = "end",
        prices: Prices | None = None,
    ) -> None:
        one_of("per", per, "run", "thread")
        one_of("exit_behavior", exit_behavior, "end", "error")
        given = {
            "tokens": tokens,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cost": cost,
        }
        self._limits = {unit: limit for unit, limit in given.items() if limit is not None}
        if not self._limits:
            raise ValueError(f"Give a Budget at least one of: {', '.join(given)}.")
        check_numbers(zero=True, none=False, **self._limits)
        self._per: Per = per
        self._key = "used_tokens" if cost is None else "used_money"
        self._prices = checked_prices(prices)
        self.exit_behavior = exit_behavior
        if cost is not None and not prices:
            price_list()

    def transform_input(self, messages: list[Message], run: Run) -> None:
        """Drop unanswered messages that exceed the whole budget, as they would block every turn."""
        history = run.state["messages"]
        if not history or _is_reply(history[-1]) or run.agent is None:
            return
        unsent = [*takewhile(lambda one: not _is_reply(one), reversed(history))][::-1]
        size = estimate_tokens(unsent)
        cost = "cost" in self._limits and cost_of(Usage(size), run.agent.model, prices=self._prices)
        needed = {"tokens": size, "input_tokens": size, "output_tokens": 0, "cost": cost or 0}
        if any(needed[unit] > limit for unit, limit in self._limits.items()):
            kept = [
                one if estimate_tokens([one]) < 500 else one.replace(content=_LEFT_OUT)
                for one in unsent
            ]
            run.update(messages=[], append=[*history[: -len(unsent)], *kept])

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        ledger = self._ledger(request.run)
        size = estimate_tokens(request.messages) + estimate_tokens(request.system_prompt or "")
        expected = self._amounts(Usage(size), request.model)
        self._refuse(request, self._exhausted(ledger) or self._too_large(ledger, expected))
        # Reserve the input, or parallel subagents would each count on the same remaining budget.
        _reserve(ledger, expected, 1)
        run = request.run
        usage_before, streamed_before = run.usage, run.streamed_tokens
        try:
            reply = yield request
        except BaseException as failure:
            if isinstance(failure, Exception):
                self._note_failure(request, failure)
            # No usage was reported, yet a provider bills for a request that it has begun.
            written = run.streamed_tokens - streamed_before
            if request.purpose == "reply":  # a hook further in may have refused a whole reply
                written = max(written, run.usage.output_tokens - usage_before.output_tokens)
            if written or _was_cut(failure):
                ledger.add(self._amounts(Usage(size, written), request.model))
            raise
        finally:
            _reserve(ledger, expected, -1)
        if not reply.cached:
            # Some servers report no usage, which must not make them free.
            usage = reply.usage if reply.usage.total_tokens else None
            ledger.add(self._amounts(usage or Usage(size, estimate_tokens([reply])), request.model))

    def _amounts(self, usage: Usage, model: Model) -> dict[str, float]:
        amounts: dict[str, float] = {
            "tokens": usage.total_tokens,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
        }
        if "cost" in self._limits:
            cost = cost_of(usage, model, prices=self._prices)
            if cost is None:
                raise MiddlewareError(
                    f"{self.name} has no price for {model.id}, so it was not called. Pass "
                    f'prices={{"{model.id}": {{"input": ..., "output": ...}}}}, in dollars '
                    "per million tokens."
                )
            amounts["cost"] = cost
        return amounts

    def _exhausted(self, ledger: Ledger) -> str | None:
        for unit, limit in self._limits.items():
            if ledger.used[self._per].get(unit, 0) >= limit:
                return f"this {self._per} has used its budget of {_amount(limit, unit)}"
        return None

    def _too_large(self, ledger: Ledger, expected: Mapping[str, float]) -> str | None:
        for unit, limit in self._limits.items():
            taken = ledger.used[self._per].get(unit, 0) + ledger.reserved.get(unit, 0)
            if taken + expected[unit] > limit:
                budget = _amount(limit, unit)
                return f"the next request would take this {self._per} past its budget of {budget}"
        return None


def _is_reply(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and message.finish_reason not in ("limit", "error")


def _was_cut(failure: BaseException) -> bool:
    """Whether the request was abandoned midway, as opposed to refused or never sent."""
    return isinstance(failure, anyio.get_cancelled_exc_class() | TimeoutError | BadReplyError)


def _reserve(ledger: Ledger, amounts: Mapping[str, float], sign: int) -> None:
    for unit, amount in amounts.items():
        ledger.reserved[unit] = ledger.reserved.get(unit, 0) + sign * amount


def _amount(limit: float, unit: str) -> str:
    return f"${limit:g}" if unit == "cost" else f"{limit:,} {unit.replace('_', ' ')}"
