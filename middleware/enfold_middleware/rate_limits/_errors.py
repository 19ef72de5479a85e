"""Why a `RateLimit` did not let a call through."""

from enfold import EnfoldError, RateLimitError


class RateLimitWaitError(RateLimitError):
    """The call would have had to wait too long for its turn, so it was not made."""


class LimiterUnavailableError(EnfoldError):
    """The server that holds a shared limit cannot be used, so the call was not made."""
