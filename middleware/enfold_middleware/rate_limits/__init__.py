"""Staying within a provider's limits, in one process or across several."""

from ._errors import LimiterUnavailableError, RateLimitWaitError, TenantRateLimitError
from ._rate_limit import RateLimit
from ._redis import RedisBackend

__all__ = [
    "LimiterUnavailableError",
    "RateLimit",
    "RateLimitWaitError",
    "RedisBackend",
    "TenantRateLimitError",
]
