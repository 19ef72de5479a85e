"""`enfold demo`: a small agent, with each hook and tool call shown as it happens.

Other commands can use the agent too, as `enfold_cli.demo:agent`.
"""

from __future__ import annotations

import argparse
import inspect
import time
from typing import Any

import anyio

from enfold import (
    Agent,
    Hook,
    Middleware,
    ModelError,
    ModelFlow,
    ModelRequest,
    Run,
    State,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    Update,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.models import Model, resolve_model

from ._demo_tools import calculate, current_time
from ._errors import UsageError
from ._loops import add_loop_option, run_on
from .run import check_complete, print_run, read_prompt

PROMPT = "What is 1234 times 56?"


@before_model
def count_calls(state: State, run: Run) -> Update:
    """A node hook returns the state keys to set."""
    return {"model_calls": state.get("model_calls", 0) + 1}


@wrap_model_call
async def retry_once(request: ModelRequest) -> ModelFlow:
    """The model's exception is raised at the `yield`, and a second `yield` calls it again."""
    try:
        yield request
    except ModelError as error:
        if not error.retryable:
            raise
        await anyio.sleep(min(error.retry_after or 1, 30))
        yield request


@wrap_tool_call
async def explain_errors(request: ToolRequest) -> ToolFlow:
    """Yielding a response answers the call, here in place of the tool's exception."""
    try:
        yield request
    except (ValueError, ArithmeticError, TypeError) as error:
        yield ToolMessage(f"Error: {error}", is_error=True)


def build_agent(model: Model | str = "local") -> Agent[str]:
    """The demo agent, on any model."""
    return Agent(
        model,
        tools=[calculate, current_time],
        middleware=[count_calls, retry_once, explain_errors],
        system_prompt="Use your tools for arithmetic and for the time. Answer briefly.",
        max_steps=8,
    )


agent = build_agent()


class ShowHooks(Middleware):
    """Reports each hook of the other middleware in the run's stream."""

    def instrument(self, hook: Hook) -> Hook:
        label = f"{hook.name}: {hook.owner.name}"
        if hook.name.startswith("wrap_"):
            inner = hook.as_handler()

            async def around(request: Any, handler: Any) -> Any:
                await request.run.emit(f"{label} enters")
                start = time.perf_counter()
                response = await inner(request, handler)
                await request.run.emit(f"{label} leaves after {time.perf_counter() - start:.2f} s")
                return response

            return hook.replace(around)
        if hook.name.startswith(("before_", "after_")):

            async def node(state: State, run: Run) -> Any:
                await run.emit(label)
                update = hook.function(state, run)
                return await update if inspect.isawaitable(update) else update

            return hook.replace(node)
        return hook


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=PROMPT, help=f"(default: {PROMPT})")
    parser.add_argument(
        "--model",
        default="local",
        help="such as openai:gpt-5.5 or local:model.gguf (default: local, a small model that "
        "is downloaded once)",
    )
    add_loop_option(parser)


def main(args: argparse.Namespace) -> int:
    prompt = read_prompt(args.prompt)
    try:
        model = resolve_model(args.model)
    except ValueError as error:
        raise UsageError(str(error)) from None
    shown = build_agent(model).with_middleware(ShowHooks())
    check_complete(run_on(args.loop, print_run, shown, prompt))
    return 0
