from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain.agents import middleware as built_in
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from .work import ANSWER, PROMPT, WORD, log, openai_client

LACKS = {}


class Logged(built_in.AgentMiddleware):
    async def awrap_model_call(self, request, handler):
        response = await handler(request)
        log.info("call done")
        return response

    awrap_tool_call = awrap_model_call


def production_stack():
    return [
        Logged(),
        built_in.ModelRetryMiddleware(),
        built_in.ToolRetryMiddleware(),
        built_in.ModelCallLimitMiddleware(run_limit=10),
        built_in.ToolCallLimitMiddleware(run_limit=10),
        built_in.PIIMiddleware("email"),
    ]


@asynccontextmanager
async def build(work):
    class InProcess(BaseChatModel):
        @property
        def _llm_type(self):
            return "in-process"

        def bind_tools(self, tools, **given):
            return self

        def _generate(self, *args, **given):
            raise NotImplementedError

        async def _agenerate(self, messages, *args, **given):
            calls = await work.think(messages[0].content, messages[-1].type == "tool")
            calls = [{"id": id, "name": name, "args": {**args}} for id, name, args in calls]
            message = AIMessage("" if calls else ANSWER, tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

        async def _astream(self, messages, *args, **given):
            await work.think(messages[0].content, True)
            for _ in range(work.deltas):
                yield ChatGenerationChunk(message=AIMessageChunk(WORD))

    async def pass_through(self, request, handler):
        work.passes += 1
        return await handler(request)

    async def node(self, state, runtime):
        work.passes += 1

    def many(count, function, *hooks):  # LangChain tells middleware apart by their class names
        body = dict.fromkeys(hooks, function)
        bases = (built_in.AgentMiddleware,)
        return [type(f"{function.__name__}{n}", bases, body)() for n in range(count)]

    middleware = many(work.layers, pass_through, "awrap_model_call", "awrap_tool_call")
    middleware += many(work.nodes, node, "abefore_agent", "aafter_agent")
    middleware += production_stack() if work.stack else []
    if work.url:
        from langchain_openai import ChatOpenAI

        http = openai_client(work.url)
        clients = {"root_async_client": http, "async_client": http.chat.completions}
        model = ChatOpenAI(model="model", base_url=work.url, api_key="key", **clients)
    else:
        model = InProcess()
    agent = create_agent(model, [work.weather], middleware=middleware)
    earlier = convert_to_messages(work.earlier())

    async def run():
        return (await agent.ainvoke({"messages": [*earlier, PROMPT]}))["messages"][-1].content

    async def run_streamed():
        stream = agent.astream({"messages": [PROMPT]}, stream_mode="messages")
        text = [chunk.content async for chunk, _ in stream if chunk.content]
        work.pieces += len(text)
        return "".join(text)

    yield run_streamed if work.deltas else run
    if work.url:
        await http.close()
