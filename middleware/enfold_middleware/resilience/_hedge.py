"""Racing a slow call against a second one. Two calls at once need the handler form of a hook."""

from __future__ import annotations

import anyio

from enfold import (
    AssistantMessage,
    Countdown,
    Middleware,
    Model,
    ModelHandler,
    ModelRequest,
    task_group,
)
from enfold.models import resolve_model

from .._options import check_numbers
from ..budgets import LimitError
from ._budget import RetryBudget, check_budget
from ._fallback import error_to_raise, for_model
from ._matching import stops_the_run


class Hedge(Middleware):
    """If a model call has not ended after `delay` seconds, make it again, and take the first reply.

    The other is cancelled. The second call goes to `model`, if given, and only if `budget` has
    room. Time in a `RateLimit`'s queue is not part of the delay.
    """

    def __init__(
        self, delay: float, *, model: Model | str | None = None, budget: RetryBudget | None = None
    ) -> None:
        check_numbers(delay=delay, zero=True, none=False)
        check_budget(budget)
        self.models = [] if model is None else [resolve_model(model)]
        self._delay, self._budget = delay, budget

    async def wrap_model_call(
        self, request: ModelRequest, handler: ModelHandler
    ) -> AssistantMessage:
        replies: list[AssistantMessage] = []
        failures: list[Exception] = []
        rejections: list[Exception] = []
        countdown = Countdown(request, self._delay, is_limit=False)
        racing = 0

        async def attempt(request: ModelRequest, *, is_extra: bool) -> None:
            nonlocal racing
            racing += 1
            try:
                replies.append(await handler(request))
            except Exception as error:
                stops = stops_the_run(error) and not (is_extra and _is_over_limit(error))
                (rejections if stops else failures).append(error)
            racing -= 1
            if replies or rejections or not racing:
                group.cancel_scope.cancel()

        async def second() -> None:
            with countdown.scope:
                await anyio.sleep_forever()
            if replies or rejections or not racing:
                return
            if self._budget is None or self._budget.withdraw():
                extra = for_model(request, self.models[0]) if self.models else request
                await attempt(extra, is_extra=True)

        if self._budget is not None:
            self._budget.deposit()
        async with task_group() as group:
            group.start_soon(second)
            with countdown:
                await attempt(request, is_extra=False)
        if rejections:
            raise rejections[0]
        if replies:
            return replies[0]
        raise error_to_raise(failures)


def _is_over_limit(error: Exception) -> bool:
    """Whether a limit refused the call. If it refuses the hedge, the first call still goes on."""
    return isinstance(error, LimitError) or getattr(error, "status", None) == 429
