"""Stand-ins for models and providers, for tests and benchmarks."""

from typing import TYPE_CHECKING

from .._support.lazy import import_lazily
from ._models import FunctionModel, ScriptedModel

if TYPE_CHECKING:
    from ._provider import SimulatedProvider
else:
    import_lazily(globals(), SimulatedProvider="._provider")

__all__ = ["FunctionModel", "ScriptedModel", "SimulatedProvider"]
