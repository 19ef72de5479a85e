"""Programs that both checkers must accept, with the types that they must infer."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, assert_type

from enfold import (
    Agent,
    AgentFlow,
    AgentRequest,
    AssistantMessage,
    Delta,
    Message,
    Middleware,
    ModelFlow,
    ModelHandler,
    ModelRequest,
    Run,
    RunResult,
    State,
    TextDelta,
    Tool,
    ToolFlow,
    ToolRequest,
    Update,
    after_agent,
    after_model,
    before_agent,
    before_model,
    dynamic_prompt,
    tool,
    transform_input,
    transform_stream,
    wrap_agent,
    wrap_model_attempt,
    wrap_model_call,
    wrap_tool_attempt,
    wrap_tool_call,
)
from enfold.actors import Actors


@dataclass
class Customer:
    name: str


@dataclass
class Ticket:
    urgent: bool


@tool
def add(a: int, b: int = 1) -> int:
    return a + b


@tool(idempotent=True)
async def orders(limit: int, run: Run[Customer]) -> list[str]:
    assert_type(run.context, Customer)
    return [run.context.name] * limit


@tool("whoami")
def name_of(run: Run) -> str:
    assert_type(run.context, Any)
    return run.id


class Shop(Middleware):
    plain = add

    def __init__(self) -> None:
        self.tools = [self.price, self.plain]

    @tool
    def price(self, item: str) -> float:
        return len(item)

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        yield request


async def tools_keep_their_signatures(run: Run[Customer]) -> None:
    assert_type(add(1, b=2), int)
    assert_type(add.replace(name="plus")(1), int)
    assert_type(await orders(3, run), list[str])
    assert_type(name_of(run), str)
    assert_type(Shop().price("tea"), float)
    assert_type(Shop().plain(1), int)


def a_tool_is_a_callable(any_tool: Tool, request: ToolRequest) -> Callable[[int], int]:
    assert_type(any_tool("anything", at="all"), Any)
    assert_type(Tool(len)("text"), int)
    if request.tool is not None:
        request.tool(**request.tool_call.args)
    return add


def tools_of_different_signatures_go_in_one_list() -> None:
    inferred = [add, orders, name_of]
    declared: list[Tool] = [add, orders, name_of]
    Agent("local", tools=inferred)
    Agent("local", tools=declared)
    assert_type([one.name for one in inferred], list[str])


@before_agent
def greet(state: State, run: Run[Customer]) -> Update:
    return {"greeted": run.context.name}


@before_model(name="idle")
async def idle(state: State, run: Run) -> None: ...


@after_model(guard=True, tools=[add])
async def stop(state: State, run: Run) -> dict[str, str]:
    return {"jump_to": "end"}


@after_agent
def done(state: dict[str, Any], run: Run) -> None: ...


@wrap_agent
async def last_message_only(request: AgentRequest) -> AgentFlow:
    result = yield request.replace(messages=request.messages[-1:])
    yield result.replace(output="Done.")


@wrap_model_call
async def go_large(request: ModelRequest) -> ModelFlow:
    reply = yield request.replace(model="openai:gpt-5.5", tools=[*request.tools, add, len])
    assert_type(reply, AssistantMessage)


@wrap_model_attempt(control=True)
async def cold(request: ModelRequest, handler: ModelHandler) -> AssistantMessage:
    return await handler(request.replace(settings={"temperature": 0}, system_prompt=None))


@wrap_tool_call
async def no_arguments(request: ToolRequest) -> ToolFlow:
    yield request.replace(tool_call=request.tool_call.replace(args={}))


@wrap_tool_attempt
async def pass_on(request: ToolRequest) -> AsyncIterator[ToolRequest]:
    yield request


@transform_input
def newest(messages: list[Message], run: Run) -> list[Message]:
    return messages[-1:]


@transform_stream
async def shout(deltas: AsyncIterator[Delta], run: Run) -> AsyncIterator[Delta]:
    async for delta in deltas:
        yield TextDelta(delta.text.upper())


@dynamic_prompt
def prompt(request: ModelRequest) -> str:
    run: Run[Customer] = request.run
    return f"You serve {run.context.name}."


chat = Agent("local", middleware=[greet, idle, stop, done, go_large, cold, prompt, Shop()])
triage = Agent("local", tools=[orders], output_type=Ticket, context_schema=Customer)


def settings_give_the_types() -> None:
    assert_type(chat, Agent[str, Any])
    assert_type(triage, Agent[Ticket, Customer])
    assert_type(Agent("local", output_type=list[Ticket]), Agent[list[Ticket]])
    assert_type(Agent("local", context_schema=Customer), Agent[str, Customer])
    assert_type(triage.with_middleware(shout), Agent[Ticket, Customer])
    assert_type(triage.replace(model="local", max_steps=3), Agent[Ticket, Customer])
    assert_type(triage.replace(output_type=int), Agent[Any, Any])
    Agent("local", output_type=Ticket | None)
    Agent("local", output_type={"type": "object"})


def the_types_may_be_left_out() -> tuple[Agent[Ticket], Agent, Agent[str]]:
    return triage, triage, Agent("local", context_schema=Customer)


async def results_carry_the_output_type() -> None:
    ada = Customer("Ada")
    assert_type((await chat.run("Hi", context=object())).output, str)
    assert_type((await triage.run("Hi", context=ada)).output, Ticket)
    assert_type(await triage.run("Hi", context={"name": "Ada"}), RunResult[Ticket])
    assert_type(await triage.resume("t1", context=ada), RunResult[Ticket])
    assert_type(triage.run_sync("Hi", context=ada), RunResult[Ticket])
    async with triage.stream("Hi", context=ada) as events:
        assert_type(events.result.output, Ticket)
    async with triage.batch(["Hi"]) as items:
        async for item in items:
            assert_type(item.result, RunResult[Ticket] | None)
    async with Actors(triage) as actors:
        assert_type(await actors.ask("t1", "Hi", context=ada), RunResult[Ticket])
        async with actors.stream("t1", "Hi", context=ada) as events:
            assert_type(events.result.output, Ticket)
