"""LangServe's routes, for an agent or a function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from typing import Any
from uuid import uuid4

from fastapi import Response
from msgspec import Struct, field

from .._support.concurrency import task_group
from .._values.typed_json import json_schema
from ._admission import Admission
from ._errors import Refusal
from ._langchain_events import EventFilter, Tracer
from ._policy import Policy
from ._responses import SSEResponse, Write, frame, json_response, while_connected
from ._routing import Caller, Routes, Schema, with_fields
from ._target import Configurable, Target


class Config(Struct):
    configurable: Configurable = field(default_factory=Configurable)


NO_CONFIG = Config()


class Invocation(Struct):
    input: Any
    config: Config | None = None


class Tracing(EventFilter, kw_only=True):
    input: Any
    config: Config | None = None


class Batch(Struct):
    """One config serves every input; a list has one for each."""

    inputs: list[Any]
    config: Config | list[Config] | None = None


class RunInfo(Struct):
    run_id: str = field(default_factory=lambda: str(uuid4()))
    feedback_tokens: tuple[Any, ...] = ()


class Invoked(Struct):
    output: Any
    metadata: RunInfo


class BatchInfo(Struct):
    responses: list[RunInfo]
    run_ids: list[str]


class Batched(Struct):
    output: list[Any]
    metadata: BatchInfo


_FRAMING = "`data` events, then `end`; or else `error`, with `status_code` and `message`."


class LangServeRoutes:
    def __init__(self, target: Target[Any], policy: Policy, admission: Admission) -> None:
        self._target, self._policy, self._admission = target, policy, admission
        self._config = json_schema(Config)
        options = self._config["properties"]["configurable"]
        options["properties"] = {key: options["properties"][key] for key in target.configurable}

    def add_to(self, routes: Routes) -> None:
        self._name = routes.path or self._target.name
        input, output = self._target.input_schema, self._target.output_schema
        config = {"anyOf": [self._config, {"type": "null"}]}
        configs = {"anyOf": [*config["anyOf"], {"type": "array", "items": self._config}]}
        one = with_fields(Invocation, input=input, config=config)
        inputs = _array(input) | {"maxItems": self._policy.limits.max_batch}
        many = with_fields(Batch, inputs=inputs, config=configs)
        traced = with_fields(Tracing, input=input, config=config)
        invoked = with_fields(Invoked, output=output)
        batched = with_fields(Batched, output=_array(output))
        routes.add("POST", "/invoke", self.invoke, body=one, returns=invoked)
        routes.add("POST", "/batch", self.batch, body=many, returns=batched)
        routes.add("POST", "/stream", self.stream, body=one, streams=f"`metadata`, {_FRAMING}")
        routes.add("POST", "/stream_events", self.stream_events, body=traced, streams=_FRAMING)
        for name, schema in ("input", input), ("output", output), ("config", self._config):
            handler = _schema_handler(name, {"title": f"{self._target.name}_{name}"} | schema)
            routes.add("GET", f"/{name}_schema", handler, returns={"type": "object"})

    def _prepare(self, caller: Caller, input: Any, config: Config | None) -> Any:
        return self._target.prepare(caller, input, (config or NO_CONFIG).configurable)

    async def invoke(self, caller: Caller) -> Response:
        """Run one input."""
        body = await self._policy.read(caller.request, Invocation)
        prepared = self._prepare(caller, body.input, body.config)
        with self._admission.of(1):
            output = await while_connected(caller.request.receive, self._target.invoke, prepared)
        return json_response(Invoked(output, RunInfo()))

    async def batch(self, caller: Caller) -> Response:
        """Run many inputs at once.

        Inputs on one thread run in order. If one input fails, the rest are cancelled.
        """
        body = await self._policy.read(caller.request, Batch)
        limits, count = self._policy.limits, len(body.inputs)
        if count > (most := min(limits.max_batch, limits.max_runs)):
            raise Refusal(422, f"A batch has at most {most} inputs. Split it.")
        configs = body.config if isinstance(body.config, list) else [body.config] * count
        if len(configs) != count:
            raise Refusal(422, f"There are {count} inputs and {len(configs)} configs.")
        batch = []
        for number, pair in enumerate(zip(body.inputs, configs, strict=True)):
            try:
                batch.append(self._prepare(caller, *pair))
            except Refusal as refusal:
                raise Refusal(refusal.status, f"Input {number}: {refusal.message}") from None
        with self._admission.of(count):
            outputs = await while_connected(caller.request.receive, self._invoke_all, batch)
        runs = [RunInfo() for _ in batch]
        return json_response(Batched(outputs, BatchInfo(runs, [run.run_id for run in runs])))

    async def _invoke_all(self, batch: list[Any]) -> list[Any]:
        outputs: list[Any] = [None] * len(batch)
        lines: dict[Hashable, list[int]] = {}
        for number, prepared in enumerate(batch):
            lines.setdefault(self._target.line(prepared), []).append(number)

        async def work_through(numbers: list[int]) -> None:
            for number in numbers:
                outputs[number] = await self._target.invoke(batch[number])

        try:
            async with task_group() as group:
                for numbers in lines.values():
                    group.start_soon(work_through, numbers)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return outputs

    async def stream(self, caller: Caller) -> Response:
        """Run one input, and stream the output in chunks."""
        body = await self._policy.read(caller.request, Invocation)
        prepared = self._prepare(caller, body.input, body.config)

        async def produce(write: Write) -> None:
            await write(frame("metadata", {"run_id": str(uuid4())}))
            await self._target.stream(prepared, lambda chunk: write(frame("data", chunk)))
            await write(b"event: end\n\n")

        return SSEResponse(produce, self._admission.of(1))

    async def stream_events(self, caller: Caller) -> Response:
        """Run one input, and stream its model and tool calls as LangChain's events."""
        body = await self._policy.read(caller.request, Tracing)
        prepared = self._prepare(caller, body.input, body.config)

        async def produce(write: Write) -> None:
            tracer = Tracer(self._name, body, write)
            await tracer.start(body.input)
            await tracer.end(await self._target.stream(prepared, tracer.chunk, tracer.event))
            await write(b"event: end\n\n")

        return SSEResponse(produce, self._admission.of(1))


def _array(item: Schema) -> Schema:
    return {"type": "array", "items": item, "$defs": item.get("$defs", {})}


def _schema_handler(name: str, schema: Schema) -> Callable[[Caller], Awaitable[Response]]:
    async def handler(caller: Caller) -> Response:
        return json_response(schema)

    handler.__name__, handler.__doc__ = f"{name}_schema", f"The JSON Schema of the {name}."
    return handler
