"""Asking the model again until its answer passes a check."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from enfold import (
    AssistantMessage,
    Message,
    Middleware,
    MiddlewareError,
    ModelFlow,
    ModelRequest,
    OutputError,
    ToolMessage,
    UserMessage,
)

from .._calling import settled
from .._options import check_count

Validate = Callable[[Any], Awaitable[bool | str | None] | bool | str | None]


class OutputValidator(Middleware):
    """Check each final answer with `validate`, and ask again up to `max_retries` times.

    `validate` gets the text, or the value of the agent's `output_type`, and may be async. To
    refuse, it returns the reason or False, or raises `ValueError`. A refused answer is neither
    stored nor streamed. When the retries are used up, the run fails with `OutputError`.
    """

    guard = True

    def __init__(self, validate: Validate, *, max_retries: int = 2) -> None:
        if not callable(validate):
            raise TypeError("validate is a function of the answer.")
        check_count("max_retries", max_retries, 0)
        self.validate = validate
        self.max_retries = max_retries

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        for _ in range(self.max_retries + 1):
            reply = yield request
            if (reason := await self._objection(reply, request)) is None:
                return
            request = request.replace(messages=[*request.messages, *_feedback(reply, reason)])
        error = OutputError(
            f"{self.name} refused {self.max_retries + 1} answer(s) in a row. Use a stronger model "
            "or a clearer prompt, or raise max_retries. The last reason is in `reason`."
        )
        vars(error)["reason"] = reason  # not in the message, since it may quote the answer
        raise error

    async def _objection(self, reply: AssistantMessage, request: ModelRequest) -> str | None:
        answer: Any = reply.content
        schema = request.output
        answers = schema and any(call.name == schema.tool.name for call in reply.tool_calls)
        if (reply.tool_calls and not answers) or reply.finish_reason == "paused":
            return None
        if schema is not None:
            try:
                answer = schema.parse(reply)
            except ValueError:
                return None  # the loop corrects an answer of the wrong form
        try:
            verdict = await settled(self.validate(answer))
        except ValueError as error:
            verdict = str(error) or False
        if not isinstance(verdict, bool | str | None):
            raise MiddlewareError(
                f"The function of {self.name} returned {type(verdict).__name__}. Return None or "
                "True to accept, and the reason or False to refuse."
            )
        if isinstance(verdict, bool):
            return None if verdict else "it did not pass a check"
        return verdict or None


def _feedback(reply: AssistantMessage, reason: str) -> list[Message]:
    text = f"That answer was not accepted. Give a corrected one.\n{reason}"
    results = [ToolMessage(text, call.id, True, call.name) for call in reply.tool_calls]
    return [reply, *results] if results else [reply, UserMessage(text)]
