"""Asking the model again until its answer passes a check."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from enfold import (
    AssistantMessage,
    Message,
    Middleware,
    MiddlewareError,
    ModelFlow,
    ModelRequest,
    OutputError,
    OutputSchema,
    Run,
    State,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    UserMessage,
)

from .._calling import maybe_await
from .._options import check_count

Validate = Callable[[Any], Awaitable[bool | str | None] | bool | str | None]

_WITHHELD = "The tool ran, but its result was not accepted as the answer, and is withheld."


@dataclass
class _Progress:
    accepted: str | None = None  # the answer that passed, so that it is not checked twice
    refusals: int = 0
    reason: str | None = None  # why a tool's result was refused, until the model has been told


class OutputValidator(Middleware):
    """Check each final answer with `validate`, and ask again up to `max_retries` times.

    `validate` gets the text, or the value of the agent's `output_type`, and may be async. To
    refuse, it returns the reason or False, or raises `ValueError`. A refused answer is neither
    stored nor streamed. When the retries are used up, the run fails with `OutputError`.
    So it does at once for an answer that a hook made up, since a hook cannot be asked again.
    """

    guard = True
    inherit = False  # the answer of a subagent is not the final one

    def __init__(self, validate: Validate, *, max_retries: int = 2) -> None:
        if not callable(validate):
            raise TypeError("validate is a function of the answer.")
        check_count("max_retries", max_retries, 0)
        self.validate = validate
        self.max_retries = max_retries

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        run = request.run
        progress = self._progress(run)
        if (reason := progress.reason) is None:
            progress.refusals = 0
        else:
            request = request.replace(messages=[*request.messages, UserMessage(_advice(reason))])
        refusals = progress.refusals
        while refusals <= self.max_retries:
            reply = yield request
            if not _is_answer(reply, request.output) or (
                (reason := await self._objection(reply, request.output, run)) is None
            ):
                progress.refusals, progress.reason = refusals, None
                return
            refusals += 1
            request = request.replace(messages=[*request.messages, *_feedback(reply, reason)])
        progress.reason = None
        raise self._error(
            f"refused {refusals} answer(s) in a row. Use a stronger model or a clearer prompt, or "
            "raise max_retries.",
            reason,
        )

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        """The result of a `return_direct` tool is an answer. If it is refused, the run goes on."""
        run = request.run
        result = yield request
        if result.is_error or not (request.tool and request.tool.return_direct and _is_last(run)):
            return
        if (reason := await self._objection(result.text, _schema_of(run), run)) is not None:
            progress = self._progress(run)
            progress.refusals, progress.reason = progress.refusals + 1, reason
            yield result.replace(content=_WITHHELD, is_error=True)

    async def after_agent(self, state: State, run: Run) -> None:
        """Check an answer that has not come past the hooks above."""
        schema = _schema_of(run)
        answer = _final_answer(state["messages"], schema, run)
        if answer is None or (reason := await self._objection(answer, schema, run)) is None:
            return
        raise self._error("refused an answer that a hook gave or changed. Mend that hook.", reason)

    def _progress(self, run: Run) -> _Progress:
        progress: _Progress = run.locals.setdefault(self, _Progress())
        return progress

    def _error(self, problem: str, reason: str | None) -> OutputError:
        error = OutputError(f"{self.name} {problem} The last reason is in `reason`.")
        vars(error)["reason"] = reason  # not in the message, since it may quote the answer
        return error

    async def _objection(
        self, given: AssistantMessage | str, schema: OutputSchema | None, run: Run
    ) -> str | None:
        progress = self._progress(run)
        text = given if isinstance(given, str) else given.content
        is_text = isinstance(given, str) or not given.tool_calls
        if is_text and text == progress.accepted:
            return None
        try:
            answer = text if schema is None else schema.parse(given)
        except ValueError:
            return None  # the loop corrects or refuses an answer of the wrong form
        if (reason := await self._verdict(answer)) is None and is_text:
            progress.accepted = text
        return reason

    async def _verdict(self, answer: Any) -> str | None:
        try:
            verdict = await maybe_await(self.validate(answer))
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


def _schema_of(run: Run) -> OutputSchema | None:
    output_type = run.agent.output_type if run.agent else None
    return None if output_type is None else OutputSchema(output_type)


def _is_answer(reply: AssistantMessage, schema: OutputSchema | None) -> bool:
    """The notice of a limit, of moderation or of a failure says that there is no answer."""
    if reply.finish_reason in ("paused", "limit", "moderation", "error"):
        return False
    names = [call.name for call in reply.tool_calls]
    return not names or (schema is not None and schema.tool.name in names)


def _is_last(run: Run) -> bool:
    """Whether this call is the last of its reply, and all of them are `return_direct`."""
    replies = (one for one in reversed(run.state["messages"]) if one.role == "assistant")
    calls = next(replies, AssistantMessage()).tool_calls
    if not calls or calls[-1] != run.tool_call:
        return False
    return all(call.name not in run.tools or run.tools[call.name].return_direct for call in calls)


def _final_answer(
    messages: list[Message], schema: OutputSchema | None, run: Run
) -> AssistantMessage | str | None:
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return message if _is_answer(message, schema) else None
        if isinstance(message, UserMessage):
            break
        if isinstance(message, ToolMessage) and not message.is_error:
            if schema is not None and message.name == schema.tool.name:
                # This is the model's own answer, which has already been checked as a reply.
                return None
            if (tool := run.tools.get(message.name)) and tool.return_direct:
                return message.text
    return None


def _advice(reason: str) -> str:
    return f"That answer was not accepted. Give a corrected one.\n{reason}"


def _feedback(reply: AssistantMessage, reason: str) -> list[Message]:
    text = _advice(reason)
    results = [ToolMessage(text, call.id, True, call.name) for call in reply.tool_calls]
    return [reply, *results] if results else [reply, UserMessage(text)]
