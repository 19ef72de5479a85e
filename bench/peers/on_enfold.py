from contextlib import asynccontextmanager

from enfold import Agent, AssistantMessage, Middleware, TextDelta, ToolCall, UserMessage
from enfold.testing import FunctionModel

from .work import ANSWER, PROMPT, WORD

LACKS = {}


def production_stack():
    import enfold_middleware as built_in

    return [
        built_in.Logging(),
        built_in.ModelRetry(),
        built_in.ToolRetry(),
        built_in.ModelCallLimit(run_limit=10),
        built_in.ToolCallLimit(run_limit=10),
        built_in.PII("email"),
    ]


@asynccontextmanager
async def build(work):
    async def reply(request):
        messages = request.messages
        if calls := await work.think(messages[work.history].content, messages[-1].role == "tool"):
            return AssistantMessage("", [ToolCall(id, name, {**args}) for id, name, args in calls])
        return AssistantMessage(ANSWER)

    async def stream(request):
        await work.think(request.messages[0].text, True)
        for _ in range(work.deltas):
            yield WORD

    class Layer(Middleware):
        async def wrap_model_call(self, request):
            work.passes += 1
            yield request

        async def wrap_tool_call(self, request):
            work.passes += 1
            yield request

    class Node(Middleware):
        async def before_agent(self, state, run):
            work.passes += 1

        async def after_agent(self, state, run):
            work.passes += 1

    if work.url:
        from enfold.models import OpenAIChat

        model = OpenAIChat("model", base_url=work.url, api_key="key")
    else:
        model = FunctionModel(stream if work.deltas else reply)
    middleware = [Layer() for _ in range(work.layers)] + [Node() for _ in range(work.nodes)]
    middleware += production_stack() if work.stack else []
    agent = Agent(model, tools=[work.weather], middleware=middleware)
    kinds = {"user": UserMessage, "assistant": AssistantMessage}
    earlier = [kinds[role](text) for role, text in work.earlier()]

    async def run():
        return (await agent.run([*earlier, PROMPT] if earlier else PROMPT)).output

    async def run_streamed():
        async with agent.stream(PROMPT) as events:
            async for event in events:
                work.pieces += type(event) is TextDelta
        return events.result.output

    async with agent:
        yield run_streamed if work.deltas else run
