"""Telling models apart, for what is remembered of each."""

from __future__ import annotations

from collections.abc import Hashable

from enfold import Model


class _Itself:
    """A key that compares a model by identity. It holds the model, so its id is not reused."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __hash__(self) -> int:
        return id(self._model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._model is self._model


def endpoint(model: Model) -> Hashable:
    """A key that is equal for model objects with the same id and address.

    A model with no address is equal only to itself.
    """
    model = model.unwrapped
    url = getattr(model, "base_url", None)
    return (model.id, url) if url else _Itself(model)
