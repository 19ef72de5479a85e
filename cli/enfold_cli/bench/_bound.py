"""The middleware that `model.with_middleware` has bound to an agent's model."""

from __future__ import annotations

from collections.abc import Callable

from enfold import Middleware, Model


def bound_to(model: Model) -> list[Middleware]:
    """Outermost first."""
    inner = _inside(model)
    return [] if inner is None else [*vars(model)["middleware"], *bound_to(inner)]


def rebound(model: Model, change: Callable[[Middleware], Middleware | None]) -> Model:
    """The model with each of them changed, or left out where `change` gives None."""
    if (inner := _inside(model)) is None:
        return model
    stack = [new for one in vars(model)["middleware"] if (new := change(one)) is not None]
    inner = rebound(inner, change)
    return inner.with_middleware(*stack) if stack else inner


def _inside(model: Model) -> Model | None:
    inner = getattr(model, "model", None)
    return inner if isinstance(inner, Model) and "middleware" in vars(model) else None
