"""Invented tool results, for trying an agent without its side effects."""

from __future__ import annotations

import msgspec

from enfold import Model, ToolFlow, ToolMessage, ToolRequest
from enfold.models import resolve_model

from .._changed_calls import tool_of
from .._tool_names import ForTools, Tools

_PROMPT = """\
You stand in for a tool in a software test. You get the tool's description and the arguments of \
one call. Invent a realistic result, and reply with that result alone."""


class ToolEmulator(ForTools):
    """Have `model`, by default the agent's, invent the results of `tools`, by default all.

    It takes the place of the function alone: approvals, limits and guards still see the call,
    and wrong arguments are refused as usual.
    """

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        tools: Tools | None = None,
        check_names: bool = True,
    ) -> None:
        super().__init__(tools, check_names)
        self.model = None if model is None else resolve_model(model)
        self.models = [self.model] if self.model else []

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        run, call, tool = request.run, request.tool_call, tool_of(request)
        # A call that comes without its tool was not offered, and is refused further in.
        is_refused = request.tool is None and run.tool_call and run.tool_call.name == call.name
        if tool is None or is_refused or not self._covers(tool.name):
            yield request
            return
        try:
            if call.broken_args is not None and not call.args:
                raise ValueError("its arguments are not a JSON object")
            tool.validate(call.args)
        except ValueError as error:
            yield ToolMessage(f"{call.name} was not run: {error}. Correct the call.", is_error=True)
            return
        model = self.model or (run.agent.model if run.agent else None)
        if model is None:
            raise TypeError(f"Outside an agent, {self.name} needs a model of its own.")
        facts = {"tool": tool.name, "description": tool.description, "arguments": call.args}
        reply = await model.ask(
            msgspec.json.encode(facts).decode(), system_prompt=_PROMPT, purpose="emulation"
        )
        if reply.finish_reason == "length":
            yield ToolMessage(f"The invented result of {call.name} was cut off.", is_error=True)
        else:
            yield ToolMessage(reply.content)
