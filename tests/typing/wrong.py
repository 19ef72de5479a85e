"""Ordinary mistakes, which both checkers must report.

Each is silenced by a comment that names the error expected of each checker. Both fail on a comment
that silences nothing, so a mistake that goes unreported fails the check.
"""

# These would only repeat a mistake that another rule reports.
# pyright: reportUnknownMemberType=false, reportUnknownArgumentType=false

from collections.abc import AsyncIterator

from right import Customer, Shop, Ticket, add, chat, orders, triage

from enfold import (
    Agent,
    AgentRequest,
    Delta,
    Message,
    ModelFlow,
    ModelHandler,
    ModelRequest,
    Run,
    State,
    ToolFlow,
    ToolRequest,
    after_model,
    before_model,
    dynamic_prompt,
    transform_input,
    transform_stream,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.actors import Actors


async def the_wrong_context(ticket: Ticket) -> None:
    await triage.run("Hi", context=ticket)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    await triage.resume("t1", context="Ada")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    triage.stream("Hi", context=ticket)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    triage.stream_resume("t1", context=ticket)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    triage.run_sync("Hi", context=ticket)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    await triage.with_middleware().run("Hi", context=Customer)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


def a_misspelt_field_of_the_context(run: Run[Customer]) -> None:
    print(run.context.nmae)  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]


def an_agent_for_another_context() -> Agent[Ticket, Ticket]:
    return triage  # type: ignore[return-value]  # pyright: ignore[reportReturnType]


def a_misspelt_setting() -> None:
    Agent("local", prompt="Be brief.")  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue]
    chat.replace(max_step=3)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue]


async def a_field_that_the_output_lacks() -> None:
    print((await chat.run("Hi")).output.urgent)  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]
    async with triage.stream("Hi") as events:
        print(events.result.output.title)  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]
    async with triage.batch(["Hi"]) as items:
        async for item in items:
            if item.result:
                print(item.result.output.title)  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]
    async with Actors(triage) as actors:
        print((await actors.ask("t1", "Hi")).output.title)  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]


async def a_tool_called_wrongly(run: Run[Customer], other: Run[Ticket]) -> None:
    add("1")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    add(1, c=2)  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]
    add(1).upper()  # type: ignore[attr-defined]  # pyright: ignore[reportAttributeAccessIssue]
    Shop().price(3)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    await orders(3, other)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    len(orders(3, run))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


def a_wrong_change(model: ModelRequest, call: ToolRequest, whole: AgentRequest) -> None:
    model.replace(system="Be brief.")  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]
    model.replace(messages="Hi")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    model.replace(tools=["add"])  # type: ignore[list-item]  # pyright: ignore[reportArgumentType]
    call.replace(args={})  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]
    call.replace(tool_call="add")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    whole.replace(system_prompt="Be brief.")  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]


@before_model  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def lacks_the_run(state: State) -> None: ...


@before_model  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def swaps_its_arguments(run: Run, state: State) -> None: ...


@after_model(guard=True)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def returns_text(state: State, run: Run) -> str:
    return "end"


after_model(gaurd=True)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue]


@wrap_model_call  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
async def wraps_the_wrong_call(request: ToolRequest) -> ToolFlow:
    yield request


@wrap_model_call  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
async def returns_the_request(request: ModelRequest) -> ModelRequest:
    return request


@wrap_model_call  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
async def drops_the_reply(request: ModelRequest, handler: ModelHandler) -> None:
    await handler(request)


@wrap_tool_call  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def is_not_async(request: ToolRequest) -> ToolRequest:
    return request


@wrap_model_call
async def yields_text(request: ModelRequest) -> ModelFlow:
    yield "Hello"  # type: ignore[misc]  # pyright: ignore[reportReturnType]


@transform_input  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def returns_one_message(messages: list[Message], run: Run) -> Message:
    return messages[-1]


@transform_stream  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
async def streams_text(deltas: AsyncIterator[Delta], run: Run) -> AsyncIterator[str]:
    async for delta in deltas:
        yield delta.text


@dynamic_prompt  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
def forgets_to_return(request: ModelRequest) -> None: ...
