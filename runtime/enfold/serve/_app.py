"""Putting the routes on an app, and making an app for them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from secrets import compare_digest
from typing import Any, TypedDict, Unpack

import anyio
from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ..actors import Actors, Mail
from ..agent import Agent
from ..stores._mailboxes import mailboxes_of
from ._admission import Admission
from ._ag_ui import AGUIRoutes
from ._agent import AgentTarget
from ._ai_sdk import AISDKRoutes
from ._approvers import ApproverRoutes
from ._function import FunctionTarget
from ._gate import Gate, gate_schema
from ._langserve import LangServeRoutes
from ._listing import ListingRoute
from ._mail import MailRoutes
from ._openai import OpenAIRoutes
from ._playground import PlaygroundRoutes
from ._policy import Limits, Permission, Policy
from ._routing import Dependency, Routes
from ._target import Target
from ._threads import ThreadRoutes

Served = Agent[Any] | Actors[Any] | Callable[..., Awaitable[Any]]

CLOSING_SECONDS = 30.0  # for runs that outlast the server's own draining


def add_routes(
    app: FastAPI | APIRouter,
    agent: Served,
    path: str = "",
    *,
    dependencies: Sequence[Dependency] = (),
    identity: Dependency | None = None,
    context: Dependency | None = None,
    context_factory: Callable[[Mail], Any] | None = None,
    approver: Dependency | None = None,
    allow: Collection[Permission] = (),
    limits: Limits | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    playground: bool = True,
) -> None:
    """Serve an agent, its `Actors`, or a typed async function under `path`.

    The agent opens after the app's own lifespan has begun, and closes before it ends.

    Args:
        identity: A FastAPI dependency that returns the caller's id. Each id has its own threads.
        context: A dependency that returns the run's context.
        context_factory: Makes that context for a turn whose request is not at hand.
        approver: A dependency that returns the id of one who may answer other callers' questions.
        allow: What else a client may send or do.
    """
    path = path.rstrip("/")
    if (path and not path.startswith("/")) or "{thread_id" in path:
        raise ValueError(f'path begins with "/" and has no {{thread_id}}; got {path!r}.')
    router = app.router if isinstance(app, FastAPI) else app
    if any(getattr(one, "path", "") == f"{router.prefix}{path}/invoke" for one in router.routes):
        raise ValueError(f"Something is served at {path or '/'} already. Choose another path.")
    policy = Policy(limits or Limits(), allow)
    if context is not None and "context" in policy.allow:
        raise ValueError("The context comes from the server or from the client. Choose one.")
    admission = Admission(policy.limits.max_runs)
    gate = Gate(allowed_hosts, allowed_origins)
    listing = identity is not None or "list_threads" in policy.allow
    target: Target[Any]
    if isinstance(agent, Agent | Actors):
        actors = _actors_of(agent, policy, context_factory)
        has_context = context is not None or "context" in policy.allow
        if approver is not None and has_context and actors.context_factory is None:
            raise ValueError(
                "An approver's request does not have the context of the thread's owner. Pass a "
                "context_factory, which makes it from `mail.caller`."
            )
        target = AgentTarget(actors, policy, admission, has_approver=approver is not None)
    elif approver is not None or context_factory is not None:
        raise ValueError("A function has no threads, so it takes no approver or context_factory.")
    else:
        target = FunctionTarget(agent, takes_context=context is not None)
    routes = Routes(router, path, gate, dependencies, identity, context, target.is_open)
    LangServeRoutes(target, policy, admission).add_to(routes)
    if isinstance(target, AgentTarget):
        if listing:
            ListingRoute(target.agent.threads).add_to(routes)
        ThreadRoutes(target).add_to(routes)
        MailRoutes(target).add_to(routes)
        OpenAIRoutes(target).add_to(routes)
        AISDKRoutes(target).add_to(routes)
        AGUIRoutes(target).add_to(routes)
        if approver is not None:
            theirs = Routes(router, path, gate, dependencies, approver, None, target.is_open)
            ApproverRoutes(target, has_owners=identity is not None).add_to(theirs)
    if playground:
        chat = isinstance(target, AgentTarget)
        PlaygroundRoutes(target.name, policy, chat=chat, listing=listing).add_to(routes)
    opened = target.opened if isinstance(target, AgentTarget) else nullcontext
    _extend_lifespan(router, opened, admission)


def _actors_of(
    served: Agent[Any] | Actors[Any], policy: Policy, context_factory: Callable[[Mail], Any] | None
) -> Actors[Any]:
    if isinstance(served, Agent):
        most = policy.limits.max_runs
        return Actors(
            served,
            on_full="reject",
            max_running=most,
            # Mail whose client has left holds no request, and in memory it must still be bounded.
            max_pending=max(most, 10_000) if mailboxes_of(served.store).durable else most,
            context_factory=context_factory,
        )
    if context_factory is not None:
        raise ValueError("Give context_factory to your own Actors(...), not to the routes.")
    return served


def _extend_lifespan(
    router: APIRouter,
    opened: Callable[[], AbstractAsyncContextManager[object]],
    admission: Admission,
) -> None:
    outer = router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with outer(app) as state, opened():
            yield state
            with anyio.move_on_after(CLOSING_SECONDS):
                await admission.wait_until_idle()

    router.lifespan_context = lifespan


class RouteOptions(TypedDict, total=False):
    dependencies: Sequence[Dependency]
    identity: Dependency | None
    context: Dependency | None
    context_factory: Callable[[Mail], Any] | None
    approver: Dependency | None
    allow: Collection[Permission]
    limits: Limits | None
    allowed_hosts: Collection[str]
    allowed_origins: Collection[str]
    playground: bool


def create_app(
    agent: Served, *, token: str | None = None, **options: Unpack[RouteOptions]
) -> FastAPI:
    """An app with the routes of `add_routes` at its root, and `/health`.

    With `token`, a caller must send it as `Authorization: Bearer ...`.
    """
    app = FastAPI(title="enfold", redoc_url=None)
    if token is not None:
        options["dependencies"] = [_requires(token), *options.get("dependencies", ())]
    add_routes(app, agent, **options)
    gate = Gate(options.get("allowed_hosts", ()), options.get("allowed_origins", ()))
    app.add_middleware(gate_schema, gate=gate)
    if gate.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[*gate.origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "location"],
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the agent is open. It needs no token."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("playground/" if options.get("playground", True) else "docs")

    return app


def _requires(token: str) -> Dependency:
    if not (token and token.isascii() and token.isprintable()) or " " in token:
        raise ValueError("A token is one or more printable ASCII characters, with no space.")
    bearer = Depends(HTTPBearer(auto_error=False))

    async def check(given: HTTPAuthorizationCredentials | None = bearer) -> None:
        if given is None or not compare_digest(given.credentials.encode(), token.encode()):
            raise HTTPException(
                401, "The token is missing or wrong.", {"www-authenticate": "Bearer"}
            )

    return check
