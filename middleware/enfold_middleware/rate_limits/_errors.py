"""Why a `RateLimit` did not let a call through."""

from enfold import EnfoldError, RateLimitError, RejectedError


class RateLimitWaitError(RateLimitError):
    """The call would have had to wait too long for its turn, so it was not made."""


class TenantRateLimitError(RateLimitWaitError, RejectedError):
    """The wait was for the limit of the caller's own `key`, so a served client gets a 429."""

    status: int

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message, status=429, retry_after=retry_after)
        self.reason = "You are over your rate limit. Try again later."


class LimiterUnavailableError(EnfoldError):
    """The server that holds a shared limit cannot be used, so the call was not made."""
