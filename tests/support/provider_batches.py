"""Models on the simulated batch APIs, and an agent whose tool never says the same twice."""

import os
from pathlib import Path

import anyio
import pytest

from enfold import Agent, tool
from enfold.models import Anthropic, BatchModel, OpenAIChat, OpenAIResponses
from enfold.stores import SQLiteStore

MODELS = {
    "chat": lambda url, **options: OpenAIChat("gpt-4o", base_url=url, **options),
    "responses": lambda url, **options: OpenAIResponses("gpt-4o", base_url=url, **options),
    "anthropic": lambda url, **options: Anthropic("claude-sonnet-4-5", base_url=url, **options),
}

# Nothing that depends on the API differs between the loops, so each API gets one of them.
both_providers = pytest.mark.parametrize(
    ("api", "anyio_backend"),
    [("chat", "asyncio"), ("anthropic", "trio")],
    indirect=["anyio_backend"],
)
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"], indirect=True)


def batch_model(api, url, folder, gather=0.03, poll_interval=0.02, **options):
    model, record = MODELS[api](url, **options), Path(folder) / "job.batches"
    return BatchModel(model, record, gather=gather, poll_interval=poll_interval)


@tool(idempotent=True)
async def draw_ticket(subject: str) -> str:
    """Get a ticket with a random number."""
    return f"{subject}: ticket {os.urandom(6).hex()}"


def ticket_agent(model, folder, **settings):
    return Agent(model, tools=[draw_ticket], store=SQLiteStore(Path(folder) / "t.db"), **settings)


def rows(count):
    return [f"row {number}" for number in range(count)]


async def run_all(agent, inputs, **options):
    async with agent.batch(inputs, **options) as items:
        return sorted([item async for item in items], key=lambda item: item.index)


async def outputs(agent, inputs, **options):
    items = await run_all(agent, inputs, **options)
    assert [item.error for item in items if item.error] == []
    return [item.result.output for item in items]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


async def stop_when(condition, agent, inputs):
    """Begin a batch, and leave it once the condition holds."""
    async with agent.batch(inputs):
        await until(condition)
