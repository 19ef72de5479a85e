"""What the observers share: recording a call once, sampling, and naming how a call ended."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from hashlib import sha256
from typing import Any, NoReturn

import anyio
import msgspec

from enfold import AgentRequest, Hook, Message, Middleware, Run

from .._calling import maybe_await, replace_function
from .._lineage import root_run

MAX_TEXT = 10_000


class Observer(Middleware):
    """Middleware that record runs to a destination, such as a logger, which several may share."""

    inherit = True

    def instrument(self, hook: Hook) -> Hook:
        """Record a run that fails in `transform_input`, which comes before `wrap_agent`."""
        if hook.name != "transform_input":
            return hook

        async def watched(messages: list[Message], run: Run) -> Any:
            try:
                return await maybe_await(hook.function(messages, run))
            except Exception as error:
                if run.step:  # a message that was steered into a run, inside `wrap_agent`
                    raise
                record = Hook(self, "wrap_agent", self.wrap_agent).as_handler()
                return await record(AgentRequest(run, []), partial(_fail, error))

        return replace_function(hook, watched)

    def _destination(self) -> Hashable:
        raise NotImplementedError

    def _is_duplicate(self, run: Run) -> bool:
        """A child with its own observer for the same destination is not recorded twice."""
        if run.parent is not None:
            for hook in reversed(run.hooks["wrap_agent"]):
                other = hook.owner
                if type(other) is type(self) and other._destination() == self._destination():
                    return other is not self
        return False


async def _fail(error: Exception, request: AgentRequest) -> NoReturn:
    raise error


def checked_rate(rate: float) -> float:
    if not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise ValueError(f"A sampling rate is a number from 0 to 1, not {rate!r}.")
    return rate


def is_sampled(run: Run, rate: float) -> bool:
    """Sample by the root run's id, so that subagents, resumes and other processes agree."""
    if rate == 1:
        return True
    return int.from_bytes(sha256(root_run(run).id.encode()).digest()[:6]) < rate * 2**48


def as_text(value: object) -> str:
    """Text as it is, and anything else as JSON. Recording a value must never fail a run."""
    try:
        return (
            value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()
        )
    except (TypeError, ValueError):
        return ascii(value)


def status_of(error: BaseException) -> str:
    if isinstance(error, anyio.get_cancelled_exc_class() | KeyboardInterrupt | GeneratorExit):
        return "cancelled"
    return "error" if isinstance(error, Exception | SystemExit) else "paused"
