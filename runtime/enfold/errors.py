"""The runtime's exceptions. Actors, batches and built-ins add their own under `EnfoldError`.

EnfoldError
├── MiddlewareError         a hook is malformed or broke the protocol
├── MissingExtraError       an optional dependency is not installed
├── StateError              a state update was refused
├── ContextError            a run's context does not fit its schema
├── StepLimitError          the run went past `max_steps`
├── ToolCallError           the model kept making calls that cannot run
├── OutputError             the run has no answer of the `output_type`
├── RejectedError           middleware turned the caller's request down
├── ModelError              says whether a retry can help
│   ├── AuthError, QuotaError, BadRequestError, ContextOverflowError, RefusalError
│   └── RateLimitError, ServerError, TransportError, BadReplyError
├── ThreadError
│   └── ThreadNotFoundError, ThreadEvictedError, ThreadBusyError, ThreadPausedError, ResumeError
└── StoreError
    └── StaleWriterError, StoreFormatError, StoreTimeoutError, ThreadFullError
"""

from __future__ import annotations


class EnfoldError(Exception):
    """The base of all of enfold's errors."""


class MiddlewareError(EnfoldError):
    """A hook is malformed, or broke the generator protocol."""


class MissingExtraError(EnfoldError, ImportError):
    """An optional dependency is not installed. The message has the install command."""


class StateError(EnfoldError):
    """A state update is malformed, or its value cannot be stored."""


class ContextError(EnfoldError, TypeError):
    """A run's `context` does not fit a `context_schema`."""


class StepLimitError(EnfoldError):
    """The run needed more than `max_steps` rounds."""


class ToolCallError(EnfoldError):
    """The model kept making calls that cannot run, or a wrapped function's call was refused."""


class OutputError(EnfoldError):
    """The run has no answer of the agent's `output_type`.

    `reply` is what the model gave in its place, and `cut_off` says whether that ended early.
    """

    def __init__(
        self, message: str = "", *, reply: str | None = None, cut_off: bool = False
    ) -> None:
        super().__init__(message)
        self.reply = reply
        self.cut_off = cut_off


class RejectedError(EnfoldError):
    """A request was turned down for what the caller asked, as by a guard or a spent budget.

    A served client gets the HTTP `status`, from 400 to 499, and is told `reason`, which is the
    message unless given. So quote no content in it. `retry_after` is in seconds. A subclass may
    set a `status` from 500 up, for a check that could not be made.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int = 403,
        reason: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        if not 400 <= status < 500:
            raise ValueError(f"status is {status!r}. A rejection has one from 400 to 499.")
        super().__init__(message)
        self.status = status
        self.reason = message if reason is None else reason
        self.retry_after = retry_after


class ModelError(EnfoldError):
    """A model call failed.

    `retryable` says whether sending the same request again can help, and `retry_after` is the
    delay in seconds that the provider advised. `status` is the HTTP status, if there was one.
    """

    retryable = False

    def __init__(
        self,
        message: str = "",
        *,
        model: str = "",
        status: int | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.model = model
        self.status = status
        self.retry_after = retry_after
        if retryable is not None:
            self.retryable = retryable


class AuthError(ModelError):
    """The key is missing, wrong, or not allowed to do this."""


class QuotaError(ModelError):
    """The account is out of credit or over its spending limit."""


class BadRequestError(ModelError):
    """The provider refused the request as it stands, for instance for an unknown model."""


class ContextOverflowError(ModelError):
    """The request does not fit in the model's window."""


class RefusalError(ModelError):
    """The model or the provider's filter declined to answer."""


class RateLimitError(ModelError):
    """The provider is throttling requests."""

    retryable = True


class ServerError(ModelError):
    """The provider failed or is overloaded."""

    retryable = True


class TransportError(ModelError):
    """The connection failed, timed out or was cut short."""

    retryable = True


class BadReplyError(ModelError):
    """The reply cannot be read, or the generation ended abnormally."""

    retryable = True


class ThreadError(EnfoldError):
    """The thread is in no condition for what was asked."""


class ThreadNotFoundError(ThreadError):
    """The store has no such thread."""


class ThreadEvictedError(ThreadError):
    """The store was full and dropped the thread. Deleting the thread frees its id."""


class ThreadBusyError(ThreadError):
    """Another run holds the thread."""


class ThreadPausedError(ThreadError):
    """A new message was sent to a thread that is waiting for an answer."""


class ResumeError(ThreadError):
    """An answer has an unknown id or the wrong form. The thread is as it was."""


class StoreError(EnfoldError):
    """The store could not read or write."""


class StaleWriterError(StoreError):
    """This run lost its lease on the thread, so its write was refused."""


class StoreTimeoutError(StoreError):
    """The database was locked or silent for the store's `timeout`."""


class ThreadFullError(StoreError):
    """The thread is as large as its store allows, so a write was refused."""


class StoreFormatError(StoreError):
    """The data is not enfold's, is damaged, or is of a newer format."""
