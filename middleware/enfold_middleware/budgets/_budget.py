"""A cap in tokens or money."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from datetime import timedelta
from inspect import iscoroutinefunction
from itertools import takewhile
from typing import Any, Literal, Self

import anyio
import msgspec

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
from enfold.stores import MemoryStore, Store, Tally
from enfold.tokens import Prices, checked_prices, cost_of, price_list

from .._lineage import owning_run, store_for
from .._options import check_numbers, one_of, output_limit
from ..context import estimate_tokens
from ._ledger import Ledger, Per, until
from ._model_calls import ModelLimit, must_go_on
from ._shared import Charge

_LEFT_OUT = "[This was larger than the whole budget, and is left out.]"
_LONG_REPLY = 4096  # tokens that are held for a reply, if the request has no max_tokens
_UNSEEN_INPUT = 1024  # and for the input that the estimate misses, such as tool definitions


class Budget(ModelLimit):
    """Cap the tokens or US dollars of each run, or with `per="thread"` of each thread.

    Retries, side calls and child runs draw on the same budget. A request is not sent if its
    input, by estimate, does not fit in what is left; the last reply may overshoot. The run then
    ends with a notice, or with `LimitError` if `exit_behavior` is "error". `prices` are as for
    `cost_of`.

    With `key` or `period`, all runs share the budget, in any thread or process. `key(request)`
    gives each tenant its own, and `period` is as for `Tally`. The count is in `store`, or else
    in the agent's. Agents whose stores are not durable share one count in memory.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cost: float | None = None,
        per: Literal["run", "thread"] = "run",
        key: Callable[[ModelRequest], object] | None = None,
        period: Literal["hour", "day", "week", "month"] | float | timedelta | None = None,
        store: Store | None = None,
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
        self._is_shared = key is not None or period is not None
        if key is not None and (not callable(key) or iscoroutinefunction(key)):
            raise TypeError("key is a plain function, as in key=lambda r: r.run.context.tenant.")
        if self._is_shared and per == "thread":
            raise ValueError('Leave out per="thread", and give key=lambda r: r.run.thread_id.')
        if store is not None and not self._is_shared:
            raise ValueError("store is for a budget that runs share. Give it a key or a period.")
        self._tenant_of, self._period, self._store = key, period, store
        # Budgets that differ only in their amounts share a count, so a raised limit keeps it.
        self._kind = [*self._limits], key is not None, Tally.check_period(period)
        self._in_memory: Store | None = None
        self._parts = 1  # processes, each of which has a count of its own if that is in memory
        self._per: Per = per
        self._key = "used_tokens" if cost is None else "used_money"
        self._prices = checked_prices(prices)
        self.exit_behavior = exit_behavior
        if cost is not None and not prices:
            price_list()

    def __getstate__(self) -> dict[str, Any]:
        """The store of an agent that it once served need not go to another process."""
        return vars(self) | {"_in_memory": None}

    def divided(self, parts: int) -> Self:
        """A copy for one of `parts` processes. Without a durable store, each gets a share."""
        if not self._is_shared:
            return self
        part = copy(self)
        part._parts *= parts
        return part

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
        run, model = request.run, request.model
        ledger = self._ledger(run)
        size = estimate_tokens(request.messages) + estimate_tokens(request.system_prompt or "")
        expected, charge = self._amounts(Usage(size), model), None
        if self._is_shared:
            charge = await self._charge(request, owning_run(self, run), size)
        else:
            self._refuse(request, self._exhausted(ledger) or self._too_large(ledger, expected))
        # Reserve the input, or parallel subagents would each count on the same remaining budget.
        _reserve(ledger, expected, 1)
        usage_before, streamed_before = run.usage, run.streamed_tokens
        usage = None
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
                usage = Usage(size, written)
            raise
        else:
            if not reply.cached:
                # Some servers report no usage, which must not make them free.
                reported = reply.usage.total_tokens
                usage = reply.usage if reported else Usage(size, estimate_tokens([reply]))
        finally:
            _reserve(ledger, expected, -1)
            spent = {} if usage is None else self._amounts(usage, model)
            if charge is not None:
                await charge.close(spent)
            elif spent:
                ledger.add(spent, owning_run(self, run))

    async def _charge(self, request: ModelRequest, home: Run, size: int) -> Charge:
        """Count the request in the shared budget before it is sent, or refuse it."""
        longest = output_limit(request) or _LONG_REPLY
        # With one token of output, a request does not fit once the output is used up.
        least, reply = (
            {unit: amounts[unit] for unit in self._limits}
            for amounts in (
                self._amounts(Usage(size, 1), request.model),
                self._amounts(Usage(_UNSEEN_INPUT, longest), request.model),
            )
        )
        store = self._store_of(home)
        parts = 1 if store.durable else self._parts
        limits = {unit: limit / parts for unit, limit in self._limits.items()}
        charge = Charge(self._tally(request, home, store), least)
        if unit := await charge.open({} if must_go_on(request) else limits, reply):
            budget, resets_at = _amount(self._limits[unit], unit), charge.tally.resets_at
            problem = f"too little is left of the budget of {budget}{until(resets_at)}"
            self._refuse(request, problem, resets_at)
        return charge

    def _tally(self, request: ModelRequest, home: Run, store: Store) -> Tally:
        """`home` is the run that lists this budget. Its subagents spend for its tenant."""
        tenant = (
            self._tenant_of(msgspec.structs.replace(request, run=home)) if self._tenant_of else None
        )
        # Two that are alike, as for users and for teams, must not count into each other.
        alike = [
            one
            for one in home.middleware
            if isinstance(one, Budget) and (one.name, one._kind) == (self.name, self._kind)
        ]
        # Only the agent's own list is the same in every run, so only a place in that names a count.
        own = home.agent.middleware if home.agent else alike
        if len(alike) > 1 and any(one not in own for one in alike):
            raise MiddlewareError(
                f"This run has two shared budgets named {self.name} with the same units and "
                'period, from different places. Tell them apart, as with budget.name = "team".'
            )
        place = alike.index(self) if self in alike else 0
        try:
            name = msgspec.json.encode([self.name, self._kind, place, tenant], order="sorted")
        except TypeError:
            raise MiddlewareError(
                f"The key of {self.name} gave a {type(tenant).__name__}. Give the tenant's id, "
                "such as a string or a number."
            ) from None
        return Tally(store, name.decode(), period=self._period)

    def _store_of(self, home: Run) -> Store:
        if self._store is not None:
            return self._store
        if (store := store_for(home)) is not None and store.durable:
            return store
        # By default each agent has a store of its own, and a new agent must not get a new budget.
        if self._in_memory is None:
            self._in_memory = MemoryStore() if store is None else store
        return self._in_memory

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
        for unit, limit in () if self._is_shared else self._limits.items():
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
