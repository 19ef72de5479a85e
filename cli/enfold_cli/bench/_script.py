"""The scripted run: a prompt, a round of tool calls, an answer, and a yes to every pause."""

from __future__ import annotations

from itertools import count
from typing import Any

import msgspec

from enfold import (
    Agent,
    AssistantMessage,
    EventStream,
    Interrupt,
    Message,
    Middleware,
    ModelFlow,
    ModelRequest,
    OutputSchema,
    RunResult,
    ToolCall,
    Usage,
    UserMessage,
)

from .._errors import CommandError, UsageError
from .._loading import load_object
from ._examples import example
from ._protocol import Config

REPLY = "It is sunny in Oslo today, with a light wind from the west and no rain in sight. " * 3
MAX_PAUSES = 20
_USAGE = Usage(input_tokens=200, output_tokens=50)


class Script(Middleware):
    """Acts as the user and the model. It must be the last middleware of the agent that it runs."""

    def __init__(self, config: Config, agent: Agent[Any], tools: list[str]) -> None:
        self._config, self._workload, self._tools = config, config.workload, tools
        self._context = _context(config.context, agent)
        self._numbers = count(1)
        self._mark = ""
        self._history: list[Message] = [
            AssistantMessage(REPLY) if n % 2 else UserMessage(f"{config.workload.prompt} ({n})")
            for n in range(config.workload.history)
        ]
        self.thread_id = ""
        self.answered = False
        self.pauses = 0

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        """Offer the scripted tools even if a hook has hidden them, so that the tool hooks run."""
        if self._calls_tools(request):
            offered = {tool.name for tool in request.tools}
            if hidden := [request.run.tools[name] for name in self._tools if name not in offered]:
                request = request.replace(tools=[*request.tools, *dict.fromkeys(hidden)])
        yield request

    def _is_own(self, request: ModelRequest) -> bool:
        """Whether the scripted run asks for a reply, as opposed to a hook or a subagent."""
        run = request.run
        return request.purpose == "reply" and run.thread_id == self.thread_id and not run.depth

    def _calls_tools(self, request: ModelRequest) -> bool:
        return bool(self._tools) and request.run.step == 1 and self._is_own(request)

    def reply(self, request: ModelRequest) -> AssistantMessage:
        """What every model says."""
        run, wanted = request.run, self._workload.reply
        own = self._is_own(request)
        if self._calls_tools(request):
            calls = [
                ToolCall(f"call_{n}", name, example(run.tools[name].parameters, self._mark))
                for n, name in enumerate(self._tools)
            ]
            return AssistantMessage("", calls, usage=_USAGE)
        if request.purpose == "tool_selection":  # a tool that is not selected would not run
            picked = msgspec.json.encode({"tools": self._tools}).decode()
            return AssistantMessage(picked, usage=_USAGE)
        self.answered |= own
        given = wanted if own else None
        if request.output is not None:
            made = given or msgspec.json.encode(example(request.output.schema)).decode()
            return AssistantMessage(made, usage=_USAGE)
        if request.tools and request.tools[-1].name == "final_answer":  # it stands in for `output`
            tool = request.tools[-1]
            args = example(tool.parameters) if given is None else msgspec.json.decode(given)
            call = ToolCall("answer", tool.name, args if type(args) is dict else {"value": args})
            return AssistantMessage("", [call], usage=_USAGE)
        return AssistantMessage(given or REPLY, usage=_USAGE)

    async def run(self, agent: Agent[Any]) -> None:
        """One run. Its thread and its text are new, so that no limit adds up and no cache hits."""
        number = next(self._numbers)
        self.thread_id, self._mark = f"bench-{number}", f"sample {number}"
        self.answered, self.pauses = False, 0
        thread, context, stream = self.thread_id, self._context, self._workload.stream
        input = [*self._history, UserMessage(f"{self._workload.prompt} (run {number})")]
        start = agent.stream if stream else agent.run
        result = await _ended(
            start(input, thread_id=thread, context=context, state=self._config.state)
        )
        while result.status == "paused":
            self.pauses += 1
            if self.pauses > MAX_PAUSES:
                asked = result.interrupts[0]
                raise CommandError(
                    f"The run is still paused after {MAX_PAUSES} answers, at {asked.payload!r}"
                    f"{f' ({asked.error})' if asked.error else ''}. Give one with --answer."
                )
            answers = {one.id: self._answer(one) for one in result.interrupts}
            resume = agent.stream_resume if stream else agent.resume
            result = await _ended(resume(thread, answers, context=context))

    def _answer(self, interrupt: Interrupt) -> Any:
        if isinstance(asked := interrupt.payload, dict) and asked.get("type") == "approval":
            allowed = asked.get("allowed_decisions", ())
            if "approve" in allowed:
                return {"type": "approve"}
        elif self._config.answer is not None:
            return self._config.answer
        return True if interrupt.schema is None else example(interrupt.schema)


async def _ended(run: Any) -> RunResult[Any]:
    if not isinstance(run, EventStream):
        result: RunResult[Any] = await run
        return result
    async with run as events:
        async for _ in events:
            pass
    return events.result


def _context(given: str | None, agent: Agent[Any]) -> Any:
    if given is not None:
        try:
            return msgspec.json.decode(given)
        except ValueError as error:
            if ":" not in given or given.lstrip()[:1] in '{["':
                raise UsageError(f"--context is neither JSON nor module:name: {error}") from None
        return load_object(given)
    holders: list[Any] = [agent, *agent.middleware]
    made = [_made_up(kind) for kind in dict.fromkeys(one.context_schema for one in holders) if kind]
    if len(made) < 2:
        return made[0] if made else None
    fields = {
        name: one[name] if isinstance(one, dict) else getattr(one, name)
        for one in made
        for name in (one if isinstance(one, dict) else OutputSchema(type(one)).schema["properties"])
    }
    return _Fields(fields)


class _Fields(dict[str, Any]):
    """One context for several schemas, whose hooks may read it by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _made_up(kind: type) -> Any:
    try:
        shape = OutputSchema(kind)
        return shape.parse(msgspec.json.encode(example(shape.schema)).decode())
    except (TypeError, ValueError):
        raise UsageError(
            f"A {kind.__name__} cannot be made up as the run's context. "
            "Give one with --context, as JSON or as module:name."
        ) from None
