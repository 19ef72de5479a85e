"""One structured record for each run, model request and tool call."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import msgspec

from enfold import (
    AgentFlow,
    AgentRequest,
    ModelError,
    ModelFlow,
    ModelRequest,
    Run,
    ToolFlow,
    ToolRequest,
    Usage,
)

from .._cache_hits import from_cache
from .._privacy import (
    input_is_guarded,
    may_record_reply,
    may_record_request,
    may_record_result,
    output_is_guarded,
)
from ._base import Observer, as_text, checked_rate, is_sampled, status_of

MAX_CONTENT = 10_000
Fields = dict[str, Any]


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
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._level = level
        self._content = content
        self._sample_rate = checked_rate(sample_rate)

    def _destination(self) -> Hashable:
        return self._logger

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        run = request.run
        with self._in_children(run), self._record("run", run) as fields:
            try:
                result = yield request
            finally:
                fields |= {"steps": run.step, **_tokens(run.usage)}
            fields["status"] = "ok" if result.status == "done" else result.status
            if self._content and result.status == "done" and may_record_result(run):
                fields["output"] = as_text(result.output)

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        with self._record("model", request.run) as fields:
            fields |= {"model": request.model.id, "purpose": request.purpose}
            if self._content and request.messages and may_record_request(request):
                fields["input"] = request.messages[-1].text
            reply = yield request
            fields |= _tokens(reply.usage)
            fields["finish_reason"] = reply.finish_reason
            fields["cache_hit"] = from_cache(reply) or None
            if self._content and may_record_reply(request):
                fields["output"] = reply.text

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        call = request.tool_call
        with self._record("tool", request.run) as fields:
            fields |= {"tool": call.name, "tool_call_id": call.id}
            if content := self._content and not output_is_guarded(request.run):
                fields["input"] = as_text(call.args)
            result = yield request
            fields["status"] = "error" if result.is_error else "ok"
            if content:
                fields["output"] = result.text

    @contextmanager
    def _record(self, event: str, run: Run) -> Iterator[Fields]:
        fields: Fields = {"status": "ok"}
        start = perf_counter()
        try:
            yield fields
        except BaseException as error:
            fields["status"] = status_of(error)
            if isinstance(error, Exception):
                fields["error"] = type(error).__name__
                fields["http_status"] = error.status if isinstance(error, ModelError) else None
                if self._content and not input_is_guarded(run):
                    fields["error_text"] = str(error)
            raise
        finally:
            self._log(event, run, fields, perf_counter() - start)

    def _log(self, event: str, run: Run, fields: Fields, duration: float) -> None:
        level = self._level
        if fields["status"] == "error":
            level = max(level, logging.ERROR if event == "run" else logging.WARNING)
        if not self._logger.isEnabledFor(level) or not is_sampled(run, self._sample_rate):
            return
        if self._gives_way(run):
            return
        fields = {
            "event": event,
            **fields,
            "duration": round(duration, 6),
            "agent": run.agent and run.agent.name,
            "run_id": run.id,
            "thread_id": run.thread_id,
            "parent_run_id": run.parent and run.parent.id,
        }
        fields = {k: v[:MAX_CONTENT] if isinstance(v, str) else v for k, v in fields.items()}
        # `repr` escapes line breaks, so that no text can pass for another record.
        line = " ".join(f"{key}={value!r}" for key, value in fields.items() if value is not None)
        self._logger.log(level, "%s", line, extra=fields)


def _tokens(usage: Usage) -> Fields:
    counts = msgspec.structs.asdict(usage)
    return {k: n for k, n in counts.items() if n or k in ("input_tokens", "output_tokens")}
