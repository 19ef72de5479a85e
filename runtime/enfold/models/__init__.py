"""Models, and the names that stand for them."""

from ._base import Model

__all__ = ["Model", "resolve_model"]


def resolve_model(model: Model | str) -> Model:
    """The model that a name such as "openai:gpt-5.5" stands for."""
    if isinstance(model, Model):
        return model
    raise ValueError(f"Unknown model {model!r}.")
