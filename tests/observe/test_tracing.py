import json
import threading

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from enfold import (
    Agent,
    AssistantMessage,
    ServerError,
    ToolMessage,
    Usage,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import PII, BlockedError, Cache, HumanInTheLoop, Tracing
from support.agents import call, echo, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def provider():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(provider.exporter))
    return provider


def spans(provider, prefix=""):
    return [s for s in provider.exporter.get_finished_spans() if s.name.startswith(prefix)]


def tree(provider, parent=None):
    below = [s for s in spans(provider) if (s.parent and s.parent.span_id) == parent]
    return sorted((span.name, tree(provider, span.context.span_id)) for span in below)


def everything(provider):
    return " ".join(span.to_json() for span in spans(provider))


@pytest.mark.parametrize("child_has_its_own", [False, True])
async def test_parallel_tools_and_children_nest(family, provider, child_has_its_own):
    own = [Tracing(tracer_provider=provider)] * child_has_its_own
    agent = family(Tracing(tracer_provider=provider), of_child=own)
    with provider.get_tracer("app").start_as_current_span("request"):
        await agent.run("secret question", thread_id="t")
    chat = ("chat scripted", [])
    delegate = ("execute_tool delegate", [("invoke_agent child", [chat])])
    run = ("invoke_agent parent", [chat, chat, delegate, delegate])
    assert tree(provider) == [("request", [run])]
    assert sum(s.attributes.get("gen_ai.usage.input_tokens", 0) for s in spans(provider)) == 40
    assert {s.attributes["gen_ai.conversation.id"] for s in spans(provider)[:-1]} == {"t"}
    assert "secret" not in everything(provider)


async def test_each_retry_is_a_span_and_an_error_has_only_its_kind(provider):
    @wrap_model_call
    async def retry(request):
        try:
            yield request
        except ServerError:
            yield request

    middleware = [Tracing(tracer_provider=provider), retry]
    await scripted(ServerError("secret"), "ok", middleware=middleware).run("go")
    assert tree(provider) == [("invoke_agent agent", [("chat scripted", [])] * 2)]
    assert [(s.status.is_ok, s.attributes.get("error.type")) for s in spans(provider)] == [
        (False, "ServerError"),
        (True, None),
        (True, None),
    ]
    assert "secret" not in everything(provider)


async def test_a_sync_tool_has_its_span_as_the_current_one(provider):
    @tool
    def query() -> str:
        return trace.get_current_span().name

    agent = scripted(call("query"), "ok", tools=[query])
    result = await agent.run("go", middleware=[Tracing(tracer_provider=provider)])
    assert result.messages[2].text == "execute_tool query"


async def test_content_on_request_has_the_conventions_names(family, provider):
    agent = family(Tracing(tracer_provider=provider, content=True))
    await agent.replace(system_prompt="Be brief.").run("hello")
    last = spans(provider, "chat")[-1].attributes
    sent = json.loads(last["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in sent] == [
        "text",
        "tool_call",
        "tool_call_response",
        "tool_call_response",
    ]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "secret answer"
    assert "Be brief." in last["gen_ai.system_instructions"]
    used = {key for span in spans(provider) for key in span.attributes if key.startswith("gen_ai")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


async def test_what_a_guard_removes_is_in_no_span(family, provider):
    @wrap_tool_call(guard=True)
    async def results(request):
        yield request
        yield ToolMessage("[removed]")

    await family(Tracing(tracer_provider=provider, content=True), results).run("go")
    assert "[removed]" in everything(provider)
    assert "secret a\\" not in everything(provider)
    assert "secret b" not in everything(provider)


async def test_pauses_and_cancellations_end_their_spans_without_error(provider):
    tracing = Tracing(tracer_provider=provider)
    middleware = [tracing, HumanInTheLoop([echo])]
    await scripted(call("echo", text="x"), tools=[echo], middleware=middleware).run(
        "go", thread_id="t"
    )

    async def stall(request):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await Agent(FunctionModel(stall), middleware=[tracing]).run("go")
    ends = [span.attributes.get("enfold.status") for span in spans(provider)]
    assert ends == [None, "paused", "paused", "cancelled", "cancelled"]
    assert all(span.status.is_ok for span in spans(provider))


async def test_metrics_count_tokens_once_and_not_for_a_cache_hit(provider):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    middleware = [Tracing(tracer_provider=provider, meter_provider=meters), Cache()]
    agent = scripted(AssistantMessage("ok", usage=Usage(7, 2)), middleware=middleware)
    for _ in range(2):
        await agent.run("go")
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {metric.name: metric.data.data_points for metric in found}
    tokens = {p.attributes["gen_ai.token.type"]: p.sum for p in points["gen_ai.client.token.usage"]}
    assert tokens == {"input": 7, "output": 2}
    timed = points["gen_ai.client.operation.duration"]
    counts = {p.attributes["gen_ai.operation.name"]: p.count for p in timed}
    assert counts == {"chat": 2, "invoke_agent": 2}
    assert spans(provider, "chat")[1].attributes["enfold.cache_hit"]


async def test_export_is_in_batches_and_off_the_loop(family):
    batches = []

    class Exporter(InMemorySpanExporter):
        def export(self, spans):
            batches.append((threading.get_ident(), len(spans)))
            return super().export(spans)

    tracing = Tracing(exporter=Exporter())
    await family(tracing).run("go")
    await tracing.flush()
    assert sum(size for _, size in batches) == 9 > len(batches)
    assert threading.get_ident() not in dict(batches)
    await tracing.aclose()


def test_bad_options_are_refused(provider):
    with pytest.raises(ValueError, match="whole URL"):
        Tracing(endpoint="localhost:6006")
    with pytest.raises(ValueError, match="only one"):
        Tracing(exporter=InMemorySpanExporter(), tracer_provider=provider)


async def test_a_run_that_is_blocked_at_its_input_has_a_span(provider):
    tracing = Tracing(tracer_provider=provider, content=True)
    with pytest.raises(BlockedError):
        await scripted(middleware=[tracing, PII("email", strategy="block")]).run("bob@example.com")
    (span,) = spans(provider)
    assert (span.name, span.attributes["error.type"]) == ("invoke_agent agent", "BlockedError")
    assert "bob@" not in everything(provider)
