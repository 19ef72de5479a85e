"""Built-in middleware. A group is imported when one of its names is first used."""

from importlib import import_module
from typing import Any

_GROUPS = {
    "approval": "Approve AutoApprove Edit HumanInTheLoop Reject Respond ToolPermission",
    "budgets": "Budget LimitError ModelCallLimit ToolCallLimit cost_of",
    "caching": "Cache",
    "context": "ContextEditing Summarization ToolResultLimit TrimMessages estimate_tokens",
    "guards": "PII BlockedError ContentFilter Moderation OutputValidator",
    "tooling": "ModelRouter SystemPrompt TodoList ToolEmulator ToolSearch ToolSelector",
    "files": "FileSearch Filesystem",
    "observe": "Logging Profiler Sampled Tracing UsageTracker When switched_by_env",
    "providers": "PromptCaching ProviderToolSearch",
    "rate_limits": "LimiterUnavailableError RateLimit RateLimitWaitError RedisBackend",
    "resilience": (
        "CircuitBreaker CircuitOpenError Hedge ModelFallback ModelRetry ModelTimeoutError "
        "RetryBudget RunTimeoutError Timeout ToolError ToolRetry ToolTimeoutError"
    ),
    "shell": "Shell ShellError",
    "subagents": "SubAgent SubAgents",
}
_HOMES = {name: group for group, names in _GROUPS.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
