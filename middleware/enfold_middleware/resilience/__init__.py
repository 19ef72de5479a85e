"""Keeping a run alive when a model or a tool fails, and ending it when it takes too long."""

from ._breaker import CircuitBreaker
from ._budget import RetryBudget
from ._errors import CircuitOpenError, ModelTimeoutError, RunTimeoutError, ToolTimeoutError
from ._fallback import ModelFallback
from ._hedge import Hedge
from ._retry import ModelRetry, ToolRetry
from ._timeout import Timeout
from ._tool_error import ToolError

__all__ = [
    "CircuitBreaker",
    "CircuitOpenError",
    "Hedge",
    "ModelFallback",
    "ModelRetry",
    "ModelTimeoutError",
    "RetryBudget",
    "RunTimeoutError",
    "Timeout",
    "ToolError",
    "ToolRetry",
    "ToolTimeoutError",
]
