"""Stand-ins for models, for tests and benchmarks."""

from ._models import FunctionModel, ScriptedModel

__all__ = ["FunctionModel", "ScriptedModel"]
