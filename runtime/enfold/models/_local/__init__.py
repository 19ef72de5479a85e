"""A model that runs in this process, on llama.cpp."""

from ._model import LocalModel

__all__ = ["LocalModel"]
