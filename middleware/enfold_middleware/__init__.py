"""Built-in middleware. A group is imported when one of its names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

_GROUPS = {
    "approval": "Approve AutoApprove Edit HumanInTheLoop Reject Respond ToolPermission",
    "budgets": "Budget LimitError ModelCallLimit ToolCallLimit cost_of",
    "caching": "Cache",
    "context": "ContextEditing Summarization ToolResultLimit TrimMessages estimate_tokens",
    "files": "FileSearch Filesystem",
    "guards": "PII BlockedError ContentFilter Moderation OutputValidator",
    "handoffs": "Handoffs",
    "memory": "Memory Note",
    "observe": "Logging Profiler Sampled Tracing UsageTracker When switched_by_env",
    "providers": "PromptCaching ProviderToolSearch",
    "rate_limits": (
        "LimiterUnavailableError RateLimit RateLimitWaitError RedisBackend TenantRateLimitError"
    ),
    "resilience": (
        "CircuitBreaker CircuitOpenError Hedge ModelFallback ModelRetry ModelTimeoutError "
        "RetryBudget RunTimeoutError Timeout ToolError ToolRetry ToolTimeoutError"
    ),
    "shell": "Shell ShellError",
    "skills": "Skills",
    "subagents": "SubAgent SubAgents",
    "tooling": "ModelRouter SystemPrompt TodoList ToolEmulator ToolSearch ToolSelector",
}
_HOMES = {name: group for group, names in _GROUPS.items() for name in names.split()}

if TYPE_CHECKING:
    from .approval import *  # noqa: F403
    from .budgets import *  # noqa: F403
    from .caching import *  # noqa: F403
    from .context import *  # noqa: F403
    from .files import *  # noqa: F403
    from .guards import *  # noqa: F403
    from .handoffs import *  # noqa: F403
    from .memory import *  # noqa: F403
    from .observe import *  # noqa: F403
    from .providers import *  # noqa: F403
    from .rate_limits import *  # noqa: F403
    from .resilience import *  # noqa: F403
    from .shell import *  # noqa: F403
    from .skills import *  # noqa: F403
    from .subagents import *  # noqa: F403
    from .tooling import *  # noqa: F403
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
