"""A shop's support service. Start any number of replicas on one database, and kill any of them.

A helpdesk posts each customer's message to it, perhaps twice. The agent answers by email. A refund
waits for a manager, and is declined if none decides in time. A day after a refund, the agent asks
whether the money has arrived. There is no queue or scheduler to run: all of that is in the store.

    export ENFOLD_SECRET_KEY=$(openssl rand -hex 32)  # seals the addresses in the threads
    export HELPDESK_TOKEN=$(openssl rand -hex 16) MANAGER_TOKEN=$(openssl rand -hex 16)
    python examples/support_agent.py --model openai:gpt-5.5 --port 8001 &
    python examples/support_agent.py --model openai:gpt-5.5 --port 8002 &

The helpdesk's webhook. Deliver it again, to either replica, and it gets the same receipt:

    curl localhost:8001/threads/ticket-1/messages -H "Authorization: Bearer $HELPDESK_TOKEN" \\
      -H "Idempotency-Key: delivery-1" \\
      --json '{"input": "I am ada@example.com. Please refund my kettle.", "wait": false}'

The manager lists the open questions, and answers one by its id:

    curl localhost:8002/approvals -H "Authorization: Bearer $MANAGER_TOKEN"
    curl localhost:8002/approvals -H "Authorization: Bearer $MANAGER_TOKEN" --json \\
      '{"owner": "helpdesk", "thread_id": "ticket-1", "answers": {"ID": {"type": "approve"}}}'

Refunds and emails end up in shop.db. For replicas on several machines, give --store a
postgresql:// address.
"""

import argparse
import os
import secrets
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import uvicorn
from anyio.to_thread import run_sync
from fastapi import FastAPI, Header, HTTPException

from enfold import Agent, Model, Run, tool
from enfold.actors import Actors
from enfold.serve import add_routes
from enfold.stores import open_store
from enfold_middleware import (
    PII,
    Budget,
    HumanInTheLoop,
    ModelCallLimit,
    ModelRetry,
    Summarization,
    ToolCallLimit,
)

ORDERS = {
    "A-1001": {"email": "ada@example.com", "item": "kettle", "price": 39},
    "A-1002": {"email": "ada@example.com", "item": "teapot", "price": 24},
    "A-1003": {"email": "lin@example.com", "item": "toaster", "price": 55},
}


@dataclass
class Shop:
    """Stands in for a payment and an email service. Like real ones, they act once for each key."""

    database: str

    async def do_once(self, key: str, action: str) -> None:
        def insert() -> None:
            with closing(sqlite3.connect(self.database, timeout=30)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS actions (key PRIMARY KEY, action)")
                db.execute("INSERT OR IGNORE INTO actions VALUES (?, ?)", (key, action))

        await run_sync(insert)


@dataclass
class Services:
    """The context of each turn. It is not stored, so every replica must be able to make it."""

    shop: Shop
    actors: Actors[str]
    follow_up_after: timedelta


# Every tool is idempotent, so a call that a crash has cut off simply runs again.


@tool(idempotent=True)
async def find_orders(email: str) -> dict[str, object]:
    """List a customer's orders, by their ids."""
    return {id: order for id, order in ORDERS.items() if order["email"] == email.lower()}


@tool(idempotent=True)
async def refund(order_id: str, run: Run) -> str:
    """Refund an order in full."""
    services: Services = run.context
    if order_id not in ORDERS:
        return f"There is no order {order_id}."
    await services.shop.do_once(f"refund/{order_id}", f"refund {order_id}")
    assert run.thread_id is not None
    await services.actors.tell(
        run.thread_id,
        f"Reminder: ask the customer whether the refund of {order_id} has arrived.",
        delay=services.follow_up_after,
        key=f"follow-up/{order_id}",
    )
    return f"Order {order_id} is refunded: ${ORDERS[order_id]['price']}."


@tool(idempotent=True)
async def send_email(to: str, text: str, run: Run) -> str:
    """Write to the customer."""
    services: Services = run.context
    if not any(order["email"] == to.lower() for order in ORDERS.values()):
        return "That is no customer's address, so nothing was sent."
    await services.shop.do_once(run.idempotency_key, f"email {to}: {text}")
    return "Sent."


def build_agent(model: Model | str, store: str, approve_within: timedelta) -> Agent[str, Services]:
    return Agent(
        model,
        name="support",  # Replicas share the mail of the agent that has this name.
        system_prompt=(
            "You help the customers of a kitchen shop, who read only what you send by email. "
            "Look an order up before you refund it. Email addresses appear as placeholders: pass "
            "them to tools as they are. Be brief."
        ),
        tools=[find_orders, refund, send_email],
        middleware=[
            PII("email", strategy="reversible"),  # Tools get the address; the model never does.
            PII("credit_card", strategy="mask"),  # Nothing needs a card's number, so none is kept.
            Summarization(trigger=("messages", 30), keep=("messages", 10)),
            HumanInTheLoop([refund], expires_in=approve_within),
            ToolCallLimit(tool_name="refund", thread_limit=3),
            ModelCallLimit(run_limit=8),
            Budget(tokens=200_000, per="thread"),
            ModelRetry(),
        ],
        store=open_store(store),
        context_schema=Services,
    )


def signed_in_as(name: str, token: str) -> Callable[[str], Awaitable[str]]:
    """Stands in for your login: a FastAPI dependency that gives the caller's id."""

    async def caller(authorization: str = Header("")) -> str:
        if not token or not secrets.compare_digest(
            authorization.encode(), f"Bearer {token}".encode()
        ):
            raise HTTPException(401)
        return name

    return caller


def build_app(
    model: Model | str,
    store: str,
    shop: Shop,
    approve_within: timedelta = timedelta(hours=4),
    follow_up_after: timedelta = timedelta(days=1),
) -> FastAPI:
    actors: Actors[str] = Actors(
        build_agent(model, store, approve_within),
        context_factory=lambda mail: Services(shop, actors, follow_up_after),
        on_full="reject",  # The helpdesk delivers a refused webhook again later.
        max_restarts=3,
    )
    app = FastAPI(title="Support")
    add_routes(
        app,
        actors,
        identity=signed_in_as("helpdesk", os.environ["HELPDESK_TOKEN"]),
        approver=signed_in_as("manager", os.environ["MANAGER_TOKEN"]),
    )
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run one replica of a shop's support service.")
    parser.add_argument("--model", default="local", help='"local", or such as openai:gpt-5.5')
    parser.add_argument("--store", default="support.db", help="a SQLite file or a PostgreSQL DSN")
    parser.add_argument("--shop", default="shop.db", help="the file for refunds and emails")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    for name in "ENFOLD_SECRET_KEY", "HELPDESK_TOKEN", "MANAGER_TOKEN":
        if not os.environ.get(name):
            parser.error(f"Set {name}, to the same value in all replicas: openssl rand -hex 32")
    app = build_app(options.model, options.store, Shop(options.shop))
    uvicorn.run(app, port=options.port, timeout_graceful_shutdown=5)
