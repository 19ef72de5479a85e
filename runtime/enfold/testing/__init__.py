"""Stand-ins for models and providers, recorded model calls, and a way to call one tool."""

from typing import TYPE_CHECKING

from .._support.lazy import import_lazily
from ._models import FunctionModel, ScriptedModel

if TYPE_CHECKING:
    from ._call_tool import ToolOutcome, call_tool
    from ._cassette import Cassette
    from ._provider import SimulatedProvider
    from ._tape import CassetteError
else:
    import_lazily(
        globals(),
        Cassette="._cassette",
        CassetteError="._tape",
        SimulatedProvider="._provider",
        ToolOutcome="._call_tool",
        call_tool="._call_tool",
    )

__all__ = [
    "Cassette",
    "CassetteError",
    "FunctionModel",
    "ScriptedModel",
    "SimulatedProvider",
    "ToolOutcome",
    "call_tool",
]
