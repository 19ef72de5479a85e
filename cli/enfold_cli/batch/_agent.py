"""The agent that the options describe. A Dask worker makes its own from the same options."""

from __future__ import annotations

import argparse
from contextlib import suppress
from functools import partial
from typing import Any

import enfold_middleware
from enfold import Agent, Middleware, MissingExtraError, Model, ModelFlow, ModelRequest, Usage
from enfold.batch.jobs import EngineOptions
from enfold.stores import open_store

from .._errors import UsageError
from .._loading import load_agent

MODEL_RETRIES = 3


def build_agent(args: argparse.Namespace) -> Agent[Any]:
    agent = None if args.agent is None else load_agent(args.agent)
    try:
        agent = agent or Agent(args.model)
        agent = agent.with_middleware(*_middleware(args, agent.model))
        if args.schema is not None:
            agent = agent.replace(output_type=args.schema)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    if args.system is not None:
        agent = agent.replace(system_prompt=args.system)
    if args.store is not None:
        agent = agent.replace(store=open_store(args.store))
    return agent


class _Settings(Middleware):
    """Gives each model call the command's settings, whichever model the agent has."""

    inherit = False

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        yield request.replace(settings={**request.settings, **self.settings})


def _middleware(args: argparse.Namespace, model: Model) -> list[Middleware]:
    middleware: list[Middleware] = [_Settings(args.settings)] if args.settings else []
    retries = MODEL_RETRIES if args.retries is None and args.model else args.retries
    if retries:
        middleware.append(enfold_middleware.ModelRetry(max_retries=retries))
    if args.requests_per_minute or args.tokens_per_minute:
        shared = args.redis and enfold_middleware.RedisBackend(args.redis, name=f"batch:{model.id}")
        pace = enfold_middleware.RateLimit(
            requests_per_minute=args.requests_per_minute,
            tokens_per_minute=args.tokens_per_minute,
            backend=shared or None,
        )
        # It paces this command alone. `enfold chat`, or a later run without it, may resume a row.
        pace.control, pace.inherit = False, True
        middleware.append(pace)
    elif args.redis:
        raise UsageError("--redis shares --requests-per-minute or --tokens-per-minute. Give one.")
    return middleware


def batch_options(args: argparse.Namespace, agent: Agent[Any]) -> EngineOptions:
    options = EngineOptions(
        concurrency=args.concurrency or (10_000 if agent.model.batched else 16),
        timeout=args.timeout,
        max_failure_rate=None if args.keep_going else 0.5,
        max_cost=args.max_cost,
        token_budget=args.token_budget,
    )
    if args.workers or args.scheduler:
        options["workers"], options["scheduler"] = args.workers, args.scheduler
        options["build"] = partial(build_agent, args)
    prices = args.price and {agent.model.id: args.price}
    price = partial(_price, prices)
    with suppress(*() if args.max_cost else (MissingExtraError,)):
        # This call also loads the price list, before the event loop starts.
        if price(agent.model, Usage()) is not None:
            options["price"] = price
    if args.max_cost and "price" not in options:
        raise UsageError(
            f"--max-cost needs the price of {agent.model.id}, which is unknown. Give it with "
            "--price, or use --token-budget."
        )
    return options


def _price(prices: dict[str, dict[str, float]] | None, model: Model, usage: Usage) -> float | None:
    cost: float | None = enfold_middleware.cost_of(usage, model, prices=prices)
    return cost
