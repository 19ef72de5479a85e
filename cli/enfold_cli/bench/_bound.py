"""The middleware that `model.with_middleware` has bound to an agent's model."""

from __future__ import annotations

from collections.abc import Callable

from enfold import Middleware, Model, WrappedModel


def bound_to(model: Model) -> list[Middleware]:
    """Outermost first."""
    if not isinstance(model, WrappedModel) or not model.middleware:
        return []
    return [*model.middleware, *bound_to(model.model)]


def rebound(model: Model, change: Callable[[Middleware], Middleware | None]) -> Model:
    """The model with each of them changed, or left out where `change` gives None."""
    if not isinstance(model, WrappedModel) or not model.middleware:
        return model
    stack = [new for one in model.middleware if (new := change(one)) is not None]
    inner = rebound(model.model, change)
    return inner.with_middleware(*stack) if stack else inner
