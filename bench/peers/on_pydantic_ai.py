from contextlib import asynccontextmanager

from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from .work import ANSWER, EMAIL, PROMPT, WORD, openai_client, plain_stack

LACKS = {}


class Mounted(AbstractCapability):
    def __init__(self, layer):
        self.layer = layer

    async def wrap_model_request(self, ctx, *, request_context, handler):
        return await self.layer(lambda: handler(request_context), ctx.deps)

    async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
        return await self.layer(lambda: handler(args), ctx.deps)


class Redact(AbstractCapability):
    async def before_model_request(self, ctx, request_context):
        part = request_context.messages[0].parts[0]
        part.content = EMAIL.sub("x", part.content)
        return request_context


@asynccontextmanager
async def build(work):
    async def reply(messages, info):
        calls = await work.think(messages[0].parts[0].content, len(messages) > 1)
        parts = [ToolCallPart(name, {**args}, id) for id, name, args in calls]
        # With usage given, FunctionModel does not spend time on estimating it.
        return ModelResponse(parts or [TextPart(ANSWER)], usage=RequestUsage(input_tokens=1))

    async def pieces(messages, info):
        await work.think(messages[0].parts[0].content, True)
        for _ in range(work.deltas):
            yield WORD

    class Layer(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            work.passes += 1
            return await handler(request_context)

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            work.passes += 1
            return await handler(args)

    class Node(AbstractCapability):
        async def before_run(self, ctx):
            work.passes += 1

        async def after_run(self, ctx, *, result):
            work.passes += 1
            return result

    capabilities = [Layer() for _ in range(work.layers)] + [Node() for _ in range(work.nodes)]
    capabilities += [Redact(), *map(Mounted, plain_stack())] if work.stack else []
    if work.url:
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        http = openai_client(work.url)
        model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=http))
    else:
        model = FunctionModel(reply, stream_function=pieces)
    agent = Agent(model, tools=[work.weather], capabilities=capabilities)
    earlier = [
        ModelRequest.user_text_prompt(text) if role == "user" else ModelResponse([TextPart(text)])
        for role, text in work.earlier()
    ]

    async def run():
        return (await agent.run(PROMPT, message_history=earlier or None, deps={})).output

    async def run_streamed():
        async with agent.run_stream(PROMPT) as result:
            text = [piece async for piece in result.stream_text(delta=True, debounce_by=None)]
        work.pieces += len(text)
        return "".join(text)

    async with agent:
        yield run_streamed if work.deltas else run
    if work.url:
        await http.close()
