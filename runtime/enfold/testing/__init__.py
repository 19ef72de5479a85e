"""Stand-ins for models and providers, for tests and benchmarks."""

from typing import TYPE_CHECKING

from ._models import FunctionModel, ScriptedModel

if TYPE_CHECKING:
    from ._provider import SimulatedProvider
else:

    def __getattr__(name):
        if name != "SimulatedProvider":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._provider import SimulatedProvider

        return SimulatedProvider

    def __dir__():
        return __all__


__all__ = ["FunctionModel", "ScriptedModel", "SimulatedProvider"]
