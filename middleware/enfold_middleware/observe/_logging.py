"""One structured record for each run, model request and tool call."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from time import perf_counter
from typing import Any

from enfold import (
    AgentFlow,
    AgentRequest,
    AssistantMessage,
    ModelError,
    ModelFlow,
    ModelRequest,
    RunResult,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    Usage,
)

from .._privacy import (
    input_is_guarded,
    may_record_reply,
    may_record_request,
    may_record_result,
    output_is_guarded,
)
from ._base import MAX_TEXT, Observer, as_text, checked_rate, is_sampled, status_of

Fields = dict[str, Any]
Request = AgentRequest | ModelRequest | ToolRequest


class Logging(Observer):
    """Log each run, model request and tool call as it ends, with those of child runs.

    Each field is an attribute of the record, and `key=value` in its message. A failure is logged
    as a warning, or as an error if it ends the run. Prompts, replies, arguments, results and the
    text of errors are left out unless `content` is set. `sample_rate` is the share of runs to log.
    """

    def __init__(
        self,
        logger: logging.Logger | str = "enfold",
        *,
        level: int = logging.INFO,
        content: bool = False,
        sample_rate: float = 1.0,
    ) -> None:
        if not isinstance(level, int):
            raise TypeError(f"level is a number such as logging.DEBUG, not {level!r}.")
        if not isinstance(logger, logging.Logger | str):
            raise TypeError(
                f"logger is a Logger or its name, not {type(logger).__name__}. To add fields to "
                "the records, give the logger a filter."
            )
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._level = level
        self._content = content
        self._sample_rate = checked_rate(sample_rate)

    def _destination(self) -> Hashable:
        return self._logger

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        start = perf_counter()
        try:
            result = yield request
        except BaseException as error:
            self._log(request, error, status_of(error), start)
            raise
        self._log(request, result, "ok" if result.status == "done" else result.status, start)

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        start = perf_counter()
        try:
            reply = yield request
        except BaseException as error:
            self._log(request, error, status_of(error), start)
            raise
        self._log(request, reply, "ok", start)

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        start = perf_counter()
        try:
            result = yield request
        except BaseException as error:
            self._log(request, error, status_of(error), start)
            raise
        self._log(request, result, "error" if result.is_error else "ok", start)

    def _log(self, request: Request, outcome: object, status: str, start: float) -> None:
        """`outcome` is the response or the exception. Nothing is built for an unwanted record."""
        run, logger, level = request.run, self._logger, self._level
        if status == "error":
            is_run = isinstance(request, AgentRequest)
            level = max(level, logging.ERROR if is_run else logging.WARNING)
        if not logger.isEnabledFor(level) or not is_sampled(run, self._sample_rate):
            return
        agent, parent = run.agent, run.parent
        if parent is not None and self._is_duplicate(run):
            return
        fields = _facts(request, outcome, status)
        fields["duration"] = round(perf_counter() - start, 6)
        fields["agent"] = agent and agent.name
        fields["run_id"] = run.id
        fields["thread_id"] = run.thread_id
        fields["parent_run_id"] = parent and parent.id
        if self._content:
            fields |= {key: text[:MAX_TEXT] for key, text in _content(request, outcome).items()}
        # `logger.log` would search the stack for its caller, and refuse a field that the
        # application's record factory sets too, which would fail the run.
        record = logger.makeRecord(
            logger.name, level, __file__, 0, "%s", (_Line(fields),), None, "Logging"
        )
        vars(record).update(fields)
        logger.handle(record)


class _Line:
    """A record's message. It is written out only if a handler wants it."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields

    def __str__(self) -> str:
        # `repr` escapes line breaks, so that no text can pass for another record.
        return " ".join([f"{k}={v!r}" for k, v in self._fields.items() if v is not None])


def _facts(request: Request, outcome: object, status: str) -> Fields:
    fields: Fields
    if isinstance(request, ModelRequest):
        model, purpose = request.model.id, request.purpose
        fields = {"event": "model", "status": status, "model": model, "purpose": purpose}
    elif isinstance(request, ToolRequest):
        name, id = request.tool_call.name[:MAX_TEXT], request.tool_call.id[:MAX_TEXT]
        fields = {"event": "tool", "status": status, "tool": name, "tool_call_id": id}
    else:
        fields = {"event": "run", "status": status, "steps": request.run.step}
        _add_tokens(fields, request.run.usage)
    if isinstance(outcome, AssistantMessage):
        _add_tokens(fields, outcome.usage)
        fields["finish_reason"] = outcome.finish_reason
        fields["cache_hit"] = outcome.cached or None
    elif isinstance(outcome, Exception):
        fields["error"] = type(outcome).__name__
        fields["http_status"] = outcome.status if isinstance(outcome, ModelError) else None
    return fields


def _content(request: Request, outcome: object) -> Fields:
    run, fields = request.run, {}
    if isinstance(request, ModelRequest):
        if request.messages and may_record_request(request):
            fields["input"] = request.messages[-1].text
        if isinstance(outcome, AssistantMessage) and may_record_reply(request):
            fields["output"] = outcome.text
    elif isinstance(request, ToolRequest) and not output_is_guarded(run):
        fields["input"] = as_text(request.tool_call.args)
        if isinstance(outcome, ToolMessage):
            fields["output"] = outcome.text
    elif isinstance(outcome, RunResult) and outcome.status != "paused" and may_record_result(run):
        fields["output"] = as_text(outcome.output)
    if isinstance(outcome, Exception) and not input_is_guarded(run):
        fields["error_text"] = str(outcome)
    return fields


def _add_tokens(fields: Fields, usage: Usage) -> None:
    fields["input_tokens"], fields["output_tokens"] = usage.input_tokens, usage.output_tokens
    if usage.cache_read_tokens:
        fields["cache_read_tokens"] = usage.cache_read_tokens
    if usage.cache_write_tokens:
        fields["cache_write_tokens"] = usage.cache_write_tokens
    if usage.reasoning_tokens:
        fields["reasoning_tokens"] = usage.reasoning_tokens
