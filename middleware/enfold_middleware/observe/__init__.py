"""Seeing what runs do and what they cost, and switching middleware on and off."""

from ._logging import Logging
from ._profiler import Profiler
from ._switches import Sampled, When, switched_by_env
from ._tracing import Tracing
from ._usage import UsageTracker

__all__ = [
    "Logging",
    "Profiler",
    "Sampled",
    "Tracing",
    "UsageTracker",
    "When",
    "switched_by_env",
]
