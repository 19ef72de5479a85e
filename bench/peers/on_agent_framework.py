from contextlib import asynccontextmanager

import agent_framework as af

from .work import ANSWER, EMAIL, PROMPT, WORD, openai_client, plain_stack

LACKS = {}


@asynccontextmanager
async def build(work):
    class Client(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
        def _inner_get_response(self, *, messages, stream, options, **kwargs):
            return self._build_response_stream(pieces(messages)) if stream else reply(messages)

    async def reply(messages):
        calls = await work.think(messages[0].text, messages[-1].role == "tool")
        contents = [
            af.Content.from_function_call(call_id=id, name=name, arguments={**args})
            for id, name, args in calls
        ]
        return af.ChatResponse(messages=[af.Message("assistant", contents or [ANSWER])])

    async def pieces(messages):
        await work.think(messages[0].text, True)
        for _ in range(work.deltas):
            yield af.ChatResponseUpdate(role="assistant", contents=[af.Content.from_text(WORD)])

    def around_both(process):
        return [
            type("Layer", (base,), {"process": process})()
            for base in (af.ChatMiddleware, af.FunctionMiddleware)
        ]

    async def pass_through(self, context, call_next):
        work.passes += 1
        await call_next()

    def mounted(layer):
        async def process(self, context, call_next):
            await layer(call_next, context.metadata)

        return around_both(process)

    class Redact(af.AgentMiddleware):
        async def process(self, context, call_next):
            context.messages[-1] = af.Message("user", [EMAIL.sub("x", context.messages[-1].text)])
            await call_next()

    class Node(af.ContextProvider):
        async def before_run(self, **given):
            work.passes += 1

        async def after_run(self, **given):
            work.passes += 1

    middleware = [one for _ in range(work.layers) for one in around_both(pass_through)]
    if work.stack:
        middleware += [Redact(), *(one for layer in plain_stack() for one in mounted(layer))]
    if work.url:
        from agent_framework.openai import OpenAIChatCompletionClient

        http = openai_client(work.url)
        client = OpenAIChatCompletionClient(model="model", async_client=http)
    else:
        client = Client()
    agent = af.Agent(
        client=client,
        tools=[af.tool(work.weather)],
        middleware=middleware or None,
        context_providers=[Node(f"node{n}") for n in range(work.nodes)] or None,
    )
    earlier = [af.Message(role, [text]) for role, text in work.earlier()]

    async def run():
        return (await agent.run([*earlier, PROMPT] if earlier else PROMPT)).text

    async def run_streamed():
        stream = agent.run(PROMPT, stream=True)
        async for update in stream:
            work.pieces += bool(update.text)
        return (await stream.get_final_response()).text

    yield run_streamed if work.deltas else run
    if work.url:
        await http.close()
