import json
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.base import Model
from agno.models.message import Message
from agno.models.response import ModelResponse

from .work import ANSWER, PROMPT, WORD, openai_client

LACKS = dict.fromkeys(("layers", "stack"), "no hook around a model call")


@asynccontextmanager
async def build(work):
    class InProcess(Model):
        async def ainvoke(self, *, messages, **given):
            calls = await work.think(messages[0].content, messages[-1].role == "tool")
            wire = [
                {"id": id, "type": "function", "function": {"name": f, "arguments": json.dumps(a)}}
                for id, f, a in calls
            ]
            return ModelResponse("assistant", None if calls else ANSWER, tool_calls=wire)

        async def ainvoke_stream(self, *, messages, **given):
            await work.think(messages[0].content, True)
            for _ in range(work.deltas):
                yield ModelResponse(content=WORD)

        invoke = invoke_stream = _parse_provider_response = _parse_provider_response_delta = None

    async def node():
        work.passes += 1

    if work.url:
        from agno.models.openai import OpenAIChat

        http = openai_client(work.url)
        model = OpenAIChat(id="model", async_client=http)
    else:
        model = InProcess(id="model")
    nodes = [node] * work.nodes or None
    agent = Agent(
        model=model, tools=[work.weather], pre_hooks=nodes, post_hooks=nodes, telemetry=False
    )
    earlier = [Message(role=role, content=text) for role, text in work.earlier()]

    async def run():
        given = [*earlier, Message(role="user", content=PROMPT)] if earlier else PROMPT
        return (await agent.arun(given)).content

    async def run_streamed():
        text = [event.content async for event in agent.arun(PROMPT, stream=True) if event.content]
        work.pieces += len(text)
        return "".join(text)

    yield run_streamed if work.deltas else run
    if work.url:
        await http.close()
