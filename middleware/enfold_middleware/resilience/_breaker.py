"""Leaving a failing model alone for a while."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import anyio

from enfold import Countdown, Middleware, ModelFlow, ModelRequest, RateLimitError

from .._clock import now
from .._endpoint import endpoint
from .._options import check_count, check_numbers
from ._errors import CircuitOpenError, ModelTimeoutError
from ._matching import Matcher, is_transient, matcher

_MAX_CIRCUITS = 1024


def _is_outage(error: Exception) -> bool:
    return is_transient(error) and not isinstance(error, RateLimitError)


@dataclass
class _Circuit:
    failures: int = 0
    open_until: float | None = None


class CircuitBreaker(Middleware):
    """After `failure_threshold` failed attempts in a row on a model, fail its calls at once.

    They raise `CircuitOpenError`, on which `ModelFallback` acts and `ModelRetry` does not. Every
    `reset_after` seconds one call goes through as a trial, and its success closes the circuit.
    Throttling and bad requests are not failures of the model, unless `trip_on` says so.
    """

    def __init__(
        self,
        failure_threshold: int = 5,
        *,
        reset_after: float = 30.0,
        trip_on: Matcher = _is_outage,
    ) -> None:
        check_count("failure_threshold", failure_threshold, 1)
        check_numbers(reset_after=reset_after, none=False)
        self._threshold, self._reset_after = failure_threshold, reset_after
        self._trip_on = matcher("trip_on", trip_on)
        self._circuits: dict[Hashable, _Circuit] = {}  # only for models whose last attempt failed

    def __getstate__(self) -> dict[str, object]:
        """A copy starts closed: another machine has another clock."""
        return vars(self) | {"_circuits": {}}

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        key = endpoint(request.model)
        trial = self._admit(key, request.model.id)
        try:
            yield request
        except BaseException as error:
            if self._counts(error, request):
                self._fail(key, trial)
            elif trial:
                trial.open_until = now()  # it proved nothing, so the next call may try
            raise
        circuit = self._circuits.get(key)
        # A call that started before the circuit opened does not close it. Only the trial does.
        if circuit and (circuit.open_until is None or circuit is trial):
            del self._circuits[key]

    def _admit(self, key: Hashable, model: str) -> _Circuit | None:
        """Raise if the circuit is open. Return it if this call is to be its trial."""
        circuit = self._circuits.get(key)
        if circuit is None or circuit.open_until is None:
            return None
        if (left := circuit.open_until - now()) > 1e-6:
            raise CircuitOpenError(
                f"{model}: Not called, after {circuit.failures} failures in a row. It will be "
                f"tried again in {left:.3g} s.",
                model=model,
                retry_after=left,
            )
        # Schedule the next trial now, in case this one never ends.
        circuit.open_until = now() + self._reset_after
        return circuit

    def _counts(self, error: BaseException, request: ModelRequest) -> bool:
        if isinstance(error, anyio.get_cancelled_exc_class()):
            # A `Timeout` that is listed before the breaker arrives here as a cancellation.
            limits = (one for one in Countdown.of(request) if one.is_limit)
            timed_out = any(one.scope.cancel_called for one in limits)
            return timed_out and self._trip_on(ModelTimeoutError(model=request.model.id))
        return isinstance(error, Exception) and self._trip_on(error)

    def _fail(self, key: Hashable, trial: _Circuit | None) -> None:
        circuit = self._circuits[key] = self._circuits.pop(key, _Circuit())
        circuit.failures += 1
        if circuit is trial or circuit.failures == self._threshold:
            circuit.open_until = now() + self._reset_after
        if len(self._circuits) > _MAX_CIRCUITS:
            del self._circuits[next(iter(self._circuits))]
