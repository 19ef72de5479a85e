"""Adding a route: its checks, its caller, its error handling and its OpenAPI entry.

Bodies are read by msgspec, past FastAPI, so their schemas are handed to OpenAPI here.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from http import HTTPStatus
from inspect import Parameter, Signature
from typing import Any

from fastapi import APIRouter, Depends, Request, Response, params
from fastapi.routing import APIRoute
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .._values.typed_json import json_schema
from ..actors import Actors
from ..errors import RejectedError
from ._errors import Problem, Refusal, as_refusal
from ._gate import Gate
from ._identity import called_by, checked_identity
from ._responses import PLAIN, ErrorStyle

Schema = dict[str, Any]
Dependency = Callable[..., Any] | params.Depends

_FAILURES = {
    "403": "The Host or the Origin is not allowed, or middleware turned the request down.",
    "409": "The thread is paused or busy, or the run was cancelled.",
    "413": "The body is too large.",
    "422": "The request is malformed, or has something that a client may not send.",
    "429": "Too many runs are under way, or a rate limit is reached. See `Retry-After`.",
    "default": "Any other failure.",
}


class Caller(Struct):
    """A request, and what the server's dependencies made of it."""

    request: Request
    identity: str | None
    context: Any
    exits: AsyncExitStack | None = None  # closed after the response, where there is no lifespan
    actors: Actors[Any] | None = None  # those that were opened on it


def idempotency_key(caller: Caller) -> str | None:
    key = caller.request.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= 255:
        raise Refusal(422, "An Idempotency-Key has 1 to 255 characters.")
    return key


class _Deferred(Response):
    """Runs a handler as its response is sent, so that what it opens can outlast the response."""

    def __init__(
        self, caller: Caller, answer: Callable[[], Awaitable[Response]], style: ErrorStyle
    ) -> None:
        super().__init__()
        self._caller, self._answer, self._style = caller, answer, style

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as self._caller.exits:
            try:
                response = await self._answer()
            except ClientDisconnect:
                response = Response(status_code=499)
            except (Refusal, HTTPException) as error:
                response = self._style.response(as_refusal(error))
            await response(scope, receive, send)
        if self.background is not None:
            await self.background()


class Routes:
    def __init__(
        self,
        router: APIRouter,
        path: str,
        gate: Gate,
        dependencies: Sequence[Dependency],
        identity: Dependency | None,
        context: Dependency | None,
        is_open: Callable[[], bool],
    ) -> None:
        self._is_open = is_open
        self._router, self.path, self._gate = router, path, gate
        self._dependencies = [_depends(one) for one in dependencies]
        given = {"identity": identity, "context": context}
        self._caller = [_parameter(key, Any, _depends(one)) for key, one in given.items() if one]

    def add(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[Response]],
        *,
        body: Schema | None = None,
        returns: Schema | None = None,
        streams: str | None = None,
        parameters: Sequence[tuple[str, Any, Any]] = (),
        style: ErrorStyle = PLAIN,
        failure: type = Problem,
        others: Mapping[str, Schema | None] = {},
        static: bool = False,
        documented: bool = True,
    ) -> None:
        """`handler(caller, **parameters)` is documented by its docstring.

        `streams` describes an event stream, and `others` the bodies of further statuses of success.
        A `static` route has the same for everyone, so it does not ask who calls.
        """

        async def endpoint(request: Request, **values: Any) -> Response:
            identity = checked_identity(values.pop("identity")) if "identity" in values else None
            caller = Caller(request, identity, values.pop("context", None))
            if self._is_open():
                return await answer(caller, values)
            return _Deferred(caller, partial(answer, caller, values), style)

        async def answer(caller: Caller, values: dict[str, Any]) -> Response:
            try:
                with called_by(caller.identity):
                    return await handler(caller, **values)
            except (HTTPException, ClientDisconnect):
                raise
            except Exception as error:
                raise as_refusal(error) from None

        endpoint.__signature__ = Signature(  # type: ignore[attr-defined]
            [
                _parameter("request", Request, Parameter.empty),
                *(() if static else self._caller),
                *(_parameter(*one) for one in parameters),
            ]
        )
        content = {} if returns is None else _json(returns)["content"]
        if streams:
            content["text/event-stream"] = {"itemSchema": {"description": streams}}
        problem = _json(json_schema(failure))
        codes = _FAILURES if body else ("403", "422", "default")
        responses: dict[int | str, Schema] = {"200": {"description": streams or "Success."}}
        responses |= {code: {"description": _FAILURES[code]} for code in codes}
        extra: Schema = {"responses": dict.fromkeys(codes, problem) | {"200": {"content": content}}}
        for code, schema in others.items():
            responses[code] = {"description": HTTPStatus(int(code)).phrase}
            extra["responses"][code] = _json(schema) if schema else {}
        if body:
            extra["requestBody"] = {"required": bool(body.get("required")), **_json(body)}
        summary, _, description = (handler.__doc__ or "").partition("\n")
        self._router.add_api_route(
            self.path + path,
            endpoint,
            methods=[method],
            name=handler.__name__,
            summary=summary.rstrip("."),
            description=" ".join(description.split()),
            tags=[self.path.strip("/")] if self.path else None,
            dependencies=None if static else self._dependencies,
            response_class=Response,
            responses=responses,
            openapi_extra=extra,
            include_in_schema=documented,
            route_class_override=self._route_class(style),
        )

    def _route_class(self, style: ErrorStyle) -> type[APIRoute]:
        gate = self._gate

        class GatedRoute(APIRoute):
            """Checks Host and Origin before any dependency runs."""

            def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
                inner = super().get_route_handler()

                async def handle(request: Request) -> Response:
                    try:
                        gate.check(request.scope)
                        return await inner(request)
                    except ClientDisconnect:
                        return Response(status_code=499)
                    except (Refusal, RejectedError) as error:  # a dependency may reject too
                        # Answer here, because the app's handlers would reword an `HTTPException`.
                        return style.response(as_refusal(error))

                return handle

        return GatedRoute


def _depends(dependency: Dependency) -> params.Depends:
    return dependency if isinstance(dependency, params.Depends) else Depends(dependency)


def _parameter(name: str, kind: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)


def with_fields(kind: type, **fields: Schema) -> Schema:
    """The schema of a struct, with those of some fields replaced."""
    schema = json_schema(kind)
    schema["properties"] |= {name: standalone(field) for name, field in fields.items()}
    return schema


def standalone(schema: Schema) -> Schema:
    """A schema to put inside another, where its references would dangle.

    Only recursive types have any. They are spelled out once, and left open below that.
    """
    definitions = schema.get("$defs", {})

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(reference := node.get("$ref"), str):
            name = reference.rpartition("/")[2]
            return {} if name in within else expand(definitions.get(name, {}), (*within, name))
        return {key: expand(value, within) for key, value in node.items() if key != "$defs"}

    expanded: Schema = expand(schema, ())
    return expanded


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": standalone(schema)}}}
