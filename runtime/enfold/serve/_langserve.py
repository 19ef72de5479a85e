"""LangServe's routes, for an agent or a function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from fastapi import Response
from msgspec import Struct, field
from starlette.requests import ClientDisconnect

from .._support.concurrency import task_group
from .._values.typed_json import json_schema
from ._admission import Admission
from ._errors import Refusal
from ._langchain_events import EventFilter, Tracer
from ._outbox import Write
from ._policy import Policy
from ._responses import SSEResponse, frame, json_response, while_connected
from ._routing import Caller, Routes, Schema, idempotency_key, with_fields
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

    async def _prepare(
        self, caller: Caller, input: Any, config: Config | None, place: str = ""
    ) -> Any:
        key = idempotency_key(caller)
        options = (config or NO_CONFIG).configurable
        return await self._target.prepare(caller, input, options, key and key + place)

    async def invoke(self, caller: Caller) -> Response:
        """Run one input."""
        body = await self._policy.read(caller.request, Invocation)
        prepared = await self._prepare(caller, body.input, body.config)
        with self._admission.of(1):
            output = await self._target.outcome(caller, self._target.invoke, prepared)
        return json_response(Invoked(output, RunInfo()))

    async def batch(self, caller: Caller) -> Response:
        """Run many inputs at once.

        Inputs on one thread run in order. If one input fails, the rest are cancelled, but for
        turns that a thread has accepted.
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
                batch.append(await self._prepare(caller, *pair, f"\0{number}"))
            except Refusal as refusal:
                raise Refusal(refusal.status, f"Input {number}: {refusal.message}") from None
        with self._admission.of(count):
            outputs = await self._invoke_all(caller, batch)
        runs = [RunInfo() for _ in batch]
        return json_response(Batched(outputs, BatchInfo(runs, [run.run_id for run in runs])))

    async def _invoke_all(self, caller: Caller, batch: list[Any]) -> list[Any]:
        outputs: list[Any] = [None] * len(batch)
        lines: dict[Hashable, list[int]] = {}
        for number, prepared in enumerate(batch):
            lines.setdefault(self._target.line(prepared), []).append(number)

        async def work_through(numbers: list[int]) -> None:
            for number in numbers:
                outputs[number] = await self._target.invoke(batch[number])

        async def work_through_all(some: list[list[int]]) -> None:
            async with task_group() as group:
                for numbers in some:
                    group.start_soon(work_through, numbers)

        def those(outlive: bool) -> list[list[int]]:
            outlives = self._target.outlives_client
            return [line for line in lines.values() if outlives(batch[line[0]]) == outlive]

        try:
            async with task_group() as group:
                group.start_soon(work_through_all, those(outlive=True))
                with suppress(ClientDisconnect):
                    receive = caller.request.receive
                    await while_connected(receive, work_through_all, those(outlive=False))
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        return outputs

    async def stream(self, caller: Caller) -> Response:
        """Run one input, and stream the output in chunks."""
        body = await self._policy.read(caller.request, Invocation)
        prepared = await self._prepare(caller, body.input, body.config)

        async def produce(write: Write) -> None:
            await write(frame("metadata", {"run_id": str(uuid4())}))
            await self._target.stream(prepared, lambda chunk: write(frame("data", chunk)))
            await write(b"event: end\n\n")

        return SSEResponse(produce, self._admission.of(1), then=self._target.afterwards(prepared))

    async def stream_events(self, caller: Caller) -> Response:
        """Run one input, and stream its model and tool calls as LangChain's events."""
        body = await self._policy.read(caller.request, Tracing)
        prepared = await self._prepare(caller, body.input, body.config)

        async def produce(write: Write) -> None:
            tracer = Tracer(self._name, body, write)
            await tracer.start(body.input)
            await tracer.end(await self._target.stream(prepared, tracer.chunk, tracer.event))
            await write(b"event: end\n\n")

        return SSEResponse(produce, self._admission.of(1), then=self._target.afterwards(prepared))


def _array(item: Schema) -> Schema:
    return {"type": "array", "items": item, "$defs": item.get("$defs", {})}


def _schema_handler(name: str, schema: Schema) -> Callable[[Caller], Awaitable[Response]]:
    async def handler(caller: Caller) -> Response:
        return json_response(schema)

    handler.__name__, handler.__doc__ = f"{name}_schema", f"The JSON Schema of the {name}."
    return handler
