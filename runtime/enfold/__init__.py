"""An async agent runtime whose middleware are async generators."""

from typing import TYPE_CHECKING

from ._concurrency import run_to_end, task_group
from ._decorators import (
    after_agent,
    after_model,
    before_agent,
    before_model,
    dynamic_prompt,
    transform_input,
    transform_stream,
    wrap_agent,
    wrap_model_attempt,
    wrap_model_call,
    wrap_tool_attempt,
    wrap_tool_call,
)
from ._event_stream import EventStream
from ._extras import needs_extra
from ._functions import with_middleware
from ._hooks import (
    AgentFlow,
    AgentHandler,
    Hook,
    Middleware,
    ModelFlow,
    ModelHandler,
    ToolFlow,
    ToolHandler,
    Update,
)
from ._input import Input
from ._output import OutputSchema
from ._requests import AgentRequest, ModelRequest, RunResult, ToolRequest
from ._run import Run, current_run
from ._scope import middleware_scope
from ._state import State
from .agent import Agent
from .errors import (
    AuthError,
    BadReplyError,
    BadRequestError,
    ContextError,
    ContextOverflowError,
    EnfoldError,
    MiddlewareError,
    MissingExtraError,
    ModelError,
    OutputError,
    QuotaError,
    RateLimitError,
    RefusalError,
    ResumeError,
    ServerError,
    StaleWriterError,
    StateError,
    StepLimitError,
    StoreError,
    StoreFormatError,
    ThreadBusyError,
    ThreadError,
    ThreadNotFoundError,
    ThreadPausedError,
    ToolCallError,
    TransportError,
)
from .events import (
    Delta,
    Event,
    Interrupt,
    Paused,
    Progress,
    ReasoningDelta,
    Reply,
    TextDelta,
    ToolEnd,
    ToolStart,
    Withdrawn,
)
from .messages import (
    AssistantMessage,
    Image,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from .models import Model
from .tools import Tool, Toolset, tool

if TYPE_CHECKING:
    from .actors import Actors
    from .batch import BatchInput, BatchItem
else:
    _ON_FIRST_USE = {"Actors": "actors", "BatchInput": "batch", "BatchItem": "batch"}

    def __getattr__(name):
        from importlib import import_module

        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


__all__ = [
    "Actors",
    "Agent",
    "AgentFlow",
    "AgentHandler",
    "AgentRequest",
    "AssistantMessage",
    "AuthError",
    "BadReplyError",
    "BadRequestError",
    "BatchInput",
    "BatchItem",
    "ContextError",
    "ContextOverflowError",
    "Delta",
    "EnfoldError",
    "Event",
    "EventStream",
    "Hook",
    "Image",
    "Input",
    "Interrupt",
    "Message",
    "Middleware",
    "MiddlewareError",
    "MissingExtraError",
    "Model",
    "ModelError",
    "ModelFlow",
    "ModelHandler",
    "ModelRequest",
    "OutputError",
    "OutputSchema",
    "Paused",
    "Progress",
    "QuotaError",
    "RateLimitError",
    "ReasoningDelta",
    "RefusalError",
    "Reply",
    "ResumeError",
    "Run",
    "RunResult",
    "ServerError",
    "StaleWriterError",
    "State",
    "StateError",
    "StepLimitError",
    "StoreError",
    "StoreFormatError",
    "SystemMessage",
    "TextDelta",
    "ThreadBusyError",
    "ThreadError",
    "ThreadNotFoundError",
    "ThreadPausedError",
    "Tool",
    "ToolCall",
    "ToolCallError",
    "ToolEnd",
    "ToolFlow",
    "ToolHandler",
    "ToolMessage",
    "ToolRequest",
    "ToolStart",
    "Toolset",
    "TransportError",
    "Update",
    "Usage",
    "UserMessage",
    "Withdrawn",
    "after_agent",
    "after_model",
    "before_agent",
    "before_model",
    "current_run",
    "dynamic_prompt",
    "middleware_scope",
    "needs_extra",
    "run_to_end",
    "task_group",
    "tool",
    "transform_input",
    "transform_stream",
    "with_middleware",
    "wrap_agent",
    "wrap_model_attempt",
    "wrap_model_call",
    "wrap_tool_attempt",
    "wrap_tool_call",
]
