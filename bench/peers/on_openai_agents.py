import json
from contextlib import asynccontextmanager

import agents
from openai.types import responses as api

from .work import ANSWER, PROMPT, WORD, openai_client

LACKS = dict.fromkeys(("layers", "stack"), "no wrapping hooks")


def message(text):
    content = [api.ResponseOutputText(type="output_text", text=text, annotations=[])]
    return api.ResponseOutputMessage(
        id="m", type="message", role="assistant", status="completed", content=content
    )


@asynccontextmanager
async def build(work):
    class InProcess(agents.Model):
        async def get_response(self, system_instructions, input, *args, **given):
            output = [
                api.ResponseFunctionToolCall(
                    type="function_call", call_id=id, name=name, arguments=json.dumps(args)
                )
                for id, name, args in await work.think(input[0]["content"], len(input) > 1)
            ]
            return agents.ModelResponse(output or [message(ANSWER)], agents.Usage(), None)

        async def stream_response(self, system_instructions, input, *args, **given):
            await work.think(input[0]["content"], True)
            place = {"item_id": "m", "output_index": 0, "content_index": 0, "logprobs": []}
            for n in range(work.deltas):
                yield api.ResponseTextDeltaEvent(
                    type="response.output_text.delta", delta=WORD, sequence_number=n, **place
                )
            whole = api.Response.construct(id="r", output=[message(WORD * work.deltas)])
            yield api.ResponseCompletedEvent.construct(type="response.completed", response=whole)

    async def node():
        work.passes += 1

    class Nodes(agents.AgentHooks):  # an agent takes one such object, so this one calls them all
        async def on_start(self, *given):
            for _ in range(work.nodes):
                await node()

        on_end = on_start

    agents.set_tracing_disabled(True)
    if work.url:
        http = openai_client(work.url)
        model = agents.OpenAIChatCompletionsModel("model", http)
    else:
        model = InProcess()
    tools, hooks = [agents.function_tool(work.weather)], Nodes() if work.nodes else None
    agent = agents.Agent(name="agent", model=model, tools=tools, hooks=hooks)
    earlier = [{"role": role, "content": text} for role, text in work.earlier()]

    async def run():
        given = [*earlier, {"role": "user", "content": PROMPT}] if earlier else PROMPT
        return (await agents.Runner.run(agent, given)).final_output

    async def run_streamed():
        result = agents.Runner.run_streamed(agent, PROMPT)
        async for event in result.stream_events():
            if event.type == "raw_response_event":
                work.pieces += event.data.type == "response.output_text.delta"
        return result.final_output

    yield run_streamed if work.deltas else run
    if work.url:
        await http.close()
