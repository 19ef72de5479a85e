"""OpenTelemetry spans and metrics."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from enfold import (
    AgentFlow,
    AgentRequest,
    AssistantMessage,
    ModelFlow,
    ModelRequest,
    Run,
    ToolFlow,
    ToolRequest,
    needs_extra,
)

from .._lineage import root_run
from .._privacy import (
    input_is_guarded,
    may_record_reply,
    may_record_request,
    may_record_result,
    output_is_guarded,
)
from . import _conventions as conventions
from ._base import MAX_TEXT, Observer, as_text, status_of
from ._conventions import Attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span, TracerProvider


class Tracing(Observer):
    """A span for each run, model request and tool call, with those of child runs, and metrics.

    Spans go to the OTLP/HTTP `endpoint` or to `exporter`, in batches from a thread; or else to
    `tracer_provider`, which by default is the global one. Prompts, replies, arguments, results
    and the text of errors are left out unless `content` is set.
    """

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        exporter: SpanExporter | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        with needs_extra("otel"):
            from opentelemetry import metrics, trace
        where = {"endpoint": endpoint, "exporter": exporter, "tracer_provider": tracer_provider}
        self._where: dict[str, Any] = {k: v for k, v in where.items() if v is not None}
        if len(self._where) > 1:
            raise ValueError(f"Give only one of {' and '.join(self._where)}.")
        if endpoint is not None:
            exporter = _otlp_exporter(endpoint)
        self._own = None if exporter is None else _batching_provider(exporter)
        self._provider = self._own or tracer_provider
        self._content = content
        self._meter_provider = meter_provider
        self._trace = trace
        self._tracer = trace.get_tracer("enfold", tracer_provider=self._provider)
        meter = metrics.get_meter("enfold", meter_provider=meter_provider)
        self._seconds = meter.create_histogram(
            "gen_ai.client.operation.duration",
            unit="s",
            explicit_bucket_boundaries_advisory=conventions.SECONDS_BUCKETS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            explicit_bucket_boundaries_advisory=conventions.TOKENS_BUCKETS,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        more: dict[str, Any] = {"meter_provider": self._meter_provider, "content": self._content}
        return partial(type(self), **self._where, **more), ()

    async def flush(self) -> None:
        """Export the spans that are waiting for their batch."""
        provider = self._provider or self._trace.get_tracer_provider()
        if flush := getattr(provider, "force_flush", None):
            await anyio.to_thread.run_sync(flush)

    async def aclose(self) -> None:
        """Export what is left, and end the thread that `endpoint` or `exporter` started.

        This also happens when the interpreter exits.
        """
        if self._own is not None:
            await anyio.to_thread.run_sync(self._own.shutdown)

    def _destination(self) -> Hashable:
        return tuple(v if isinstance(v, str) else id(v) for v in self._where.values())

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        run, agent = request.run, request.run.agent
        if agent is None or self._is_duplicate(run):
            yield request
            return
        labels = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": conventions.provider_name(agent.model),
            "gen_ai.agent.name": agent.name,
        }
        with self._span(run, agent.name, labels) as span:
            result = yield request
            if result.status != "done":
                span.set_attribute("enfold.status", result.status)
            if self._content and may_record_result(run):
                if request.messages and not input_is_guarded(run):
                    _set(span, conventions.of_input(request.messages))
                if result.status != "paused":
                    _set(span, conventions.of_output(AssistantMessage(as_text(result.output))))

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        if self._is_duplicate(request.run):
            yield request
            return
        labels = conventions.of_model(request.model)
        with self._span(request.run, request.model.name, labels) as span:
            _set(span, conventions.of_request(request))
            content = self._content and span.is_recording()
            if content and may_record_request(request):
                _set(span, conventions.of_input(request.messages, request.system_prompt))
            reply = yield request
            span.set_attribute("gen_ai.response.finish_reasons", [conventions.finish_reason(reply)])
            if content and may_record_reply(request):
                _set(span, conventions.of_output(reply))
            if reply.cached:
                span.set_attribute("enfold.cache_hit", True)
            elif (usage := reply.usage).total_tokens:
                _set(span, conventions.of_usage(usage))
                self._tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
                self._tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        run, call, tool = request.run, request.tool_call, request.tool
        if self._is_duplicate(run):
            yield request
            return
        name = tool.name if tool else "(unknown)"  # a model can invent any number of names
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        with self._span(run, name, labels) as span:
            span.set_attributes({"gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"})
            _set(span, {"gen_ai.tool.description": (tool and tool.description) or None})
            if content := self._content and span.is_recording() and not output_is_guarded(run):
                arguments = as_text(call.args)[:MAX_TEXT]
                span.set_attribute("gen_ai.tool.call.arguments", arguments)
            result = yield request
            if result.is_error:
                self._fail(span, labels, "tool_error")
            if content:
                span.set_attribute("gen_ai.tool.call.result", result.text[:MAX_TEXT])

    @contextmanager
    def _span(self, run: Run, subject: str, labels: Attributes) -> Iterator[Span]:
        """The current span, which tasks and threads inherit. `labels` go on its metrics too."""
        operation, kinds = labels["gen_ai.operation.name"], self._trace.SpanKind
        start = perf_counter()
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes=labels,
            record_exception=False,  # its text may hold content
            set_status_on_exception=False,
        ) as span:
            _set(span, {"enfold.run.id": run.id, "gen_ai.conversation.id": root_run(run).thread_id})
            try:
                yield span
            except Exception as error:
                self._fail(span, labels, type(error).__name__)
                if self._content and not input_is_guarded(run):
                    span.record_exception(error)
                raise
            except BaseException as signal:
                span.set_attribute("enfold.status", status_of(signal))
                raise
            finally:
                self._seconds.record(perf_counter() - start, labels)

    def _fail(self, span: Span, labels: Attributes, kind: str) -> None:
        labels["error.type"] = kind
        span.set_attribute("error.type", kind)
        span.set_status(self._trace.StatusCode.ERROR, kind)


def _set(span: Span, attributes: Mapping[str, Any]) -> None:
    span.set_attributes({key: value for key, value in attributes.items() if value is not None})


def _otlp_exporter(endpoint: str) -> SpanExporter:
    if not endpoint.startswith(("http://", "https://")):
        raise ValueError(
            f"endpoint is {endpoint!r}. Give the whole URL, as in http://localhost:6006/v1/traces."
        )
    with needs_extra("otel"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    return OTLPSpanExporter(endpoint=endpoint)


def _batching_provider(exporter: SpanExporter) -> Any:
    with needs_extra("otel"):
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
