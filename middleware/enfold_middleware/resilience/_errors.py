"""Why a call was cut short, or not made."""

from enfold import EnfoldError, ModelError, TransportError


class ModelTimeoutError(TransportError, TimeoutError):
    """An attempt on a model took too long, or its stream fell silent."""


class ToolTimeoutError(EnfoldError, TimeoutError):
    """An attempt on a tool took too long. What it had done by then is unknown."""

    retryable = True


class RunTimeoutError(EnfoldError, TimeoutError):
    """A run took too long."""


class CircuitOpenError(ModelError):
    """The model has been failing, so it was not called. `retry_after` says for how long."""
