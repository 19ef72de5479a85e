"""No runtime at all: the reference run as a hand-written loop, the floor for work over HTTP."""

import json
from contextlib import asynccontextmanager

import aiohttp

from .work import PROMPT

LACKS = {}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@asynccontextmanager
async def build(work):
    function = {"name": "weather", "description": work.weather.__doc__, "parameters": PARAMETERS}
    fixed = {"model": "model", "tools": [{"type": "function", "function": function}]}
    url = f"{work.url}/chat/completions"

    async def run():
        messages = [{"role": "user", "content": PROMPT}]
        while True:
            async with session.post(url, json={**fixed, "messages": messages}) as response:
                response.raise_for_status()
                reply = (await response.json())["choices"][0]["message"]
            if not reply.get("tool_calls"):
                return reply["content"]
            messages.append(reply)
            for call in reply["tool_calls"]:
                result = await work.weather(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": "Bearer key"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield run
