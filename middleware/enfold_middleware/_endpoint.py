"""Telling models apart, for what is remembered of each."""

from __future__ import annotations

from collections.abc import Hashable

from enfold import Model


def innermost(model: Model) -> Model:
    """The model itself, if this one is a wrapper such as `with_middleware` returns."""
    while isinstance(inner := getattr(model, "model", None), Model):
        model = inner
    return model


class _Itself:
    """Compares by identity, whatever the model does, and keeps that identity from being reused."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __hash__(self) -> int:
        return id(self._model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._model is self._model


def endpoint(model: Model) -> Hashable:
    """The same for all that call one model at one address. Any other model stands for itself."""
    model = innermost(model)
    url = getattr(model, "base_url", None)
    return (model.id, url) if url else _Itself(model)
