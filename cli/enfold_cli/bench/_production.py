"""The stack that is measured when no agent is named."""

import logging
import os

from enfold import Agent
from enfold.testing import ScriptedModel
from enfold_middleware.budgets import ModelCallLimit, ToolCallLimit
from enfold_middleware.guards import PII
from enfold_middleware.observe import Logging
from enfold_middleware.rate_limits import RateLimit
from enfold_middleware.resilience import ModelRetry, Timeout, ToolRetry

logging.basicConfig(level=logging.INFO, filename=os.devnull)  # a silent logger would cost nothing


async def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return "sunny"


agent = Agent(
    ScriptedModel([]),
    tools=[get_weather],
    middleware=[
        Logging(),
        PII("email", apply_to_output=True, apply_to_tool_results=True),
        ModelCallLimit(run_limit=10),
        ToolCallLimit(run_limit=10),
        ModelRetry(),
        ToolRetry(),
        Timeout(model=60, tool=30),
        RateLimit(requests_per_minute=500, tokens_per_minute=200_000),
    ],
)
