"""A shop's support agent: it looks up orders, and refunds them once a person has approved.

    export ENFOLD_SECRET_KEY=$(openssl rand -hex 32)  # seals the addresses in the database
    python examples/support_agent.py --model openai:gpt-5.5

Try "I am ada@example.com. Please refund my kettle." The conversation is kept in SQLite, so you
can quit while a refund waits for approval, and be asked again at the next start.
"""

import argparse
from dataclasses import dataclass, field

import anyio
from anyio.to_thread import run_sync

from enfold import Agent, Model, Run, RunResult
from enfold.stores import SQLiteStore
from enfold_middleware import (
    PII,
    Approve,
    Budget,
    HumanInTheLoop,
    ModelCallLimit,
    ModelRetry,
    Reject,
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
    """Stands in for the shop's database. Tools get it as the run's context."""

    refunded: set[str] = field(default_factory=set)


async def find_orders(email: str) -> dict[str, object]:
    """List a customer's orders, by their ids."""
    return {id: order for id, order in ORDERS.items() if order["email"] == email.lower()}


async def refund(order_id: str, run: Run) -> str:
    """Refund an order in full."""
    shop: Shop = run.context
    if order_id not in ORDERS:
        return f"There is no order {order_id}."
    if order_id in shop.refunded:
        return f"Order {order_id} has been refunded already."
    shop.refunded.add(order_id)
    return f"Refunded ${ORDERS[order_id]['price']} for order {order_id}."


def build_agent(model: Model | str, database: str) -> Agent[str]:
    return Agent(
        model,
        name="support",
        system_prompt=(
            "You help the customers of a kitchen shop. Look an order up before you refund it. "
            "Email addresses appear as placeholders: pass them to tools as they are. Be brief."
        ),
        tools=[find_orders, refund],
        middleware=[
            PII("email", strategy="reversible"),  # tools get the address; the model never does
            PII("credit_card", strategy="mask"),  # nothing needs a card's number, so none is kept
            Summarization(trigger=("messages", 30), keep=("messages", 10)),
            HumanInTheLoop({"refund": True}),
            ToolCallLimit(tool_name="refund", thread_limit=3),
            ModelCallLimit(run_limit=8),
            Budget(tokens=200_000, per="thread"),
            ModelRetry(),
        ],
        store=SQLiteStore(database),
        context_schema=Shop,
    )


async def ask(prompt: str) -> str:
    return await run_sync(input, prompt, abandon_on_cancel=True)


async def settle(agent: Agent[str], result: RunResult[str], thread_id: str, shop: Shop) -> str:
    """Put each waiting call to the person at the terminal, until the run has an answer."""
    while result.status == "paused":
        answers = {}
        for question in result.interrupts:
            said = await ask(f"Allow {question.payload['tool']} {question.payload['args']}? [y/N] ")
            answers[question.id] = Approve() if said.strip().lower() == "y" else Reject()
        result = await agent.resume(thread_id, answers, context=shop)
    if result.status == "incomplete":
        return f"{result.output}\n[This is not a whole answer: {result.stop_reason}.]"
    return result.output


async def chat(agent: Agent[str], thread_id: str, shop: Shop) -> None:
    async with agent:
        try:
            thread = await agent.threads.get(thread_id)
            if thread is not None and thread.status != "done":
                result = await agent.resume(thread_id, context=shop)
                print(await settle(agent, result, thread_id, shop))
            while message := await ask("> "):
                result = await agent.run(message, thread_id=thread_id, context=shop)
                print(await settle(agent, result, thread_id, shop))
        except EOFError:
            print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Chat with a shop's support agent.")
    parser.add_argument("--model", default="local", help='"local", or such as openai:gpt-5.5')
    parser.add_argument("--database", default="support.db", help="the SQLite file")
    parser.add_argument("--thread", default="customer-1", help="the conversation to continue")
    options = parser.parse_args()
    anyio.run(chat, build_agent(options.model, options.database), options.thread, Shop())
