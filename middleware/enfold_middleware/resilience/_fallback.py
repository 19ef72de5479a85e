"""Turning to another model when one fails."""

from __future__ import annotations

from enfold import Middleware, Model, ModelError, ModelFlow, ModelRequest
from enfold.models import resolve_model

from .._clock import advised_delay
from ._matching import Matcher, is_failure, is_transient, matcher

_PORTABLE_SETTINGS = ("max_tokens", "stop", "temperature", "top_p")


class ModelFallback(Middleware):
    """When the model fails, try each of `models` in turn. Every call starts at the first again.

    Any failure counts, a refusal or a spent quota too, unless `fallback_on` narrows it. Listed
    before `ModelRetry`, each model gets its retries; listed after it, the whole row is retried.
    """

    def __init__(self, *models: Model | str, fallback_on: Matcher = is_failure) -> None:
        if not models:
            raise ValueError('ModelFallback needs a model, as in ModelFallback("openai:gpt-5.5").')
        self.models = [*map(resolve_model, models)]
        self._fallback_on = matcher("fallback_on", fallback_on)

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        failures: list[Exception] = []
        for model in (None, *self.models):
            try:
                yield request if model is None else for_model(request, model)
                return
            except Exception as error:
                if not self._fallback_on(error):
                    raise
                failures.append(error)
        raise error_to_raise(failures)


def for_model(request: ModelRequest, model: Model) -> ModelRequest:
    """The request for another model, without settings that only the first may understand.

    Signatures in the history and hints need no care: an adapter renders only what is its own.
    """
    settings = request.settings
    if settings and _api(resolve_model(request.model)) != _api(model):
        settings = {name: settings[name] for name in _PORTABLE_SETTINGS if name in settings}
    return request.replace(model=model, settings=settings)


def _api(model: Model) -> tuple[object, ...]:
    model = model.unwrapped
    return type(model), model.provider, getattr(model, "base_url", None)


def error_to_raise(failures: list[Exception]) -> Exception:
    """The last transient error, or else the last one, so that an outer retry can act on it."""
    transient = [error for error in failures if is_transient(error)]
    chosen = (transient or failures)[-1]
    if isinstance(chosen, ModelError) and (delay := max(map(advised_delay, transient), default=0)):
        chosen.retry_after = delay  # that retry will call all of the models again
    for other in failures:
        if other is not chosen:
            source = getattr(other, "model", "") or "Another model"
            chosen.add_note(f"{source} also failed, with {type(other).__name__}.")
    return chosen
