"""`enfold serve`: an agent behind HTTP routes and a playground."""

from __future__ import annotations

import argparse
import logging
import os
from contextlib import nullcontext
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from enfold import Agent
from enfold.actors import Actors
from enfold.stores import MemoryStore, open_store

from ._errors import UsageError
from ._loading import TARGET_HELP, load_object
from ._loops import add_loop_option, run_on
from ._servers import listen, serve

if TYPE_CHECKING:
    from fastapi import FastAPI

TOKEN_VARIABLE = "ENFOLD_SERVE_TOKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        help=f"{TARGET_HELP}, its Actors, or an async function (default: a demo)",
    )
    add("--model", help="the demo agent's model, such as openai:gpt-5.5 (default: local)")
    add("--store", help="a SQLite file or a postgresql:// DSN, for threads, mail and timers")
    add(
        "--context-factory",
        metavar="MODULE:NAME",
        help="a function that makes the context of a thread's turn from its Mail",
    )
    add("--host", default="127.0.0.1", help="an IP address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    add("--token", help=f"a bearer token that callers must send; safer in ${TOKEN_VARIABLE}")
    add("--no-auth", action="store_true", help="listen beyond loopback without a token")
    add(
        "--allow",
        action="append",
        default=[],
        choices=["system_messages", "tool_calls", "image_urls", "state", "context", "edits"],
        help="let clients send these too (repeatable)",
    )
    add("--client-tools", action="store_true", help="let front ends declare and run tools")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-host", metavar="NAME", help="a Host to answer to, behind a proxy", **repeated)
    add("--allow-origin", metavar="URL", help="a web page's origin that may call", **repeated)
    add("--max-runs", type=int, default=1024, help="runs at once, then 429 (default: 1024)")
    add(
        "--drain",
        type=int,
        default=30,
        metavar="SECONDS",
        help="how long runs get to finish after SIGTERM or Ctrl+C (default: 30)",
    )
    add("--no-playground", action="store_true", help="leave out the playground and the profiler")
    add_loop_option(parser)


def main(args: argparse.Namespace) -> int:
    token = os.environ.get(TOKEN_VARIABLE) if args.token is None else args.token
    host = _checked_host(args.host, guarded=token is not None or args.no_auth)
    if not 0 <= args.port <= 65535 or args.drain < 0 or args.max_runs < 1:
        raise UsageError("--port is from 0 to 65535, --drain starts at 0, and --max-runs at 1.")
    served = _load(args)
    app = _build_app(served, args, host, token)
    agent = served.agent if isinstance(served, Actors) else nullcontext()
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    with listen(host, args.port) as listener:
        shown = "localhost" if ip_address(host).is_unspecified else host
        url = f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}"

        def announce() -> None:
            print(f"Serving at {url}")
            if not args.no_playground:
                print(f"  playground   {url}/playground/")
            print(f"  routes       {url}/docs", flush=True)

        run_on(args.loop, serve, app, agent, listener, args.loop, args.drain, announce)
    return 0


def _checked_host(host: str, *, guarded: bool) -> str:
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise UsageError(f"--host is an IP address or localhost, not {host!r}.") from None
    if not (address.is_loopback or guarded):
        raise UsageError(
            f"On {host}, anyone who can reach this machine could run the agent and its tools. "
            f"Set {TOKEN_VARIABLE}, or pass --no-auth if something else keeps them out."
        )
    return str(address)


def _load(args: argparse.Namespace) -> Any:
    if args.target and args.model:
        raise UsageError("--model is for the demo agent. Your own agent names its model.")
    served = load_object(args.target) if args.target else _demo(args.model or "local")
    if not isinstance(served, Agent):
        if args.store or args.context_factory or args.client_tools:
            raise UsageError(
                "--store, --context-factory and --client-tools are for an Agent. Actors bring "
                "their own, and a function has no threads."
            )
        return served
    factory = load_object(args.context_factory) if args.context_factory else None
    if not (factory is None or callable(factory)):
        raise UsageError(f"{args.context_factory} is no function, so it cannot make a context.")
    if args.store:
        served = served.replace(store=open_store(args.store))
    if args.client_tools:
        from enfold.serve import ClientTools

        served = served.replace(middleware=[*served.middleware, ClientTools()])
    return Actors(
        served if args.no_playground else _profiled(served),
        on_full="reject",
        max_running=args.max_runs,
        max_pending=max(args.max_runs, 0 if isinstance(served.store, MemoryStore) else 10_000),
        shutdown_timeout=args.drain,
        context_factory=factory,
    )


def _demo(model: str) -> Agent[Any]:
    from .demo import build_agent

    try:
        return build_agent(model)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _build_app(served: Any, args: argparse.Namespace, host: str, token: str | None) -> FastAPI:
    from enfold.serve import Limits, create_app

    try:
        allow = [*args.allow]
        # With --no-auth the callers are strangers to each other, and only its id guards a thread.
        if token is not None or not args.no_auth:
            allow.append("list_threads")
        # With --allow-host, a proxy brings in callers from other machines.
        if ip_address(host).is_loopback and not args.allow_host:
            allow.append("edits")
        return create_app(
            served,
            token=token,
            allow=allow,
            limits=Limits(max_runs=args.max_runs),
            allowed_hosts=args.allow_host,
            allowed_origins=args.allow_origin,
            playground=not args.no_playground,
        )
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _profiled(agent: Agent[Any]) -> Agent[Any]:
    from enfold_middleware import Profiler

    if any(isinstance(one, Profiler) for one in agent.middleware):
        return agent
    return agent.replace(middleware=[Profiler(), *agent.middleware])
