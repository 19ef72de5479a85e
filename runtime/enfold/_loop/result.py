"""What a run returns, read from its history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from .._api.output import ANSWER_TOOL
from .._api.requests import RunResult
from .._run.turn import Turn
from .._values.history import stop_reason
from .._values.json_forms import encode
from ..errors import OutputError
from ..events import Interrupt
from ..messages import AssistantMessage, Message, ToolMessage, UserMessage

Result = RunResult[Any]


def result_of(turn: Turn, interrupts: Sequence[Interrupt] = ()) -> Result:
    state, messages = turn.conversation.state, [*turn.conversation.messages]
    thread_id = turn.spec.thread_id
    if interrupts:
        return RunResult(None, messages, state, turn.usage, "paused", [*interrupts], thread_id)
    reply = turn.conversation.last_reply
    is_text = turn.plan.output is None
    if is_text and reply and reply is messages[-1] and reply.finish_reason in (None, "stop"):
        return RunResult(reply.content, messages, state, turn.usage, "done", [], thread_id)
    reason = stop_reason(messages)
    if reason == "length" and (schema := turn.plan.output):
        raise OutputError(
            f"The reply was cut off at the model's length limit, so it is no whole {schema.name}. "
            "Raise the model's max_tokens, or ask for less.",
            reply=attempted_answer(messages),
            cut_off=True,
        )
    output = _output(turn, messages)
    status: Literal["done", "incomplete"] = "done" if reason is None else "incomplete"
    return RunResult(output, messages, state, turn.usage, status, [], thread_id, reason)


def attempted_answer(messages: Sequence[Message]) -> str | None:
    """The text of the model's last structured answer, whether it came as a call or as content."""
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                if call.name == ANSWER_TOOL:
                    return call.broken_args or encode(call.args)
            return message.content
    return None


def _output(turn: Turn, messages: list[Message]) -> Any:
    """Read from the history, so that what `after_agent` hooks wrote counts."""
    schema = turn.plan.output
    answer: AssistantMessage | str = ""
    accepted = False
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            answer = message
            break
        if isinstance(message, UserMessage) and not turn.cursor.replied:
            break
        if isinstance(message, ToolMessage) and not message.is_error:
            accepted |= schema is not None and message.name == ANSWER_TOOL
            if not accepted and (tool := turn.calls.find_tool(message.name)) and tool.return_direct:
                answer = message.text
                break
    if schema is None:
        return answer if isinstance(answer, str) else answer.content
    try:
        return schema.parse(answer)
    except ValueError as error:
        raise OutputError(
            f"A hook or a return_direct tool ended the run without a {schema.name}: {error}. "
            "Have it give one as JSON, or raise an error of its own."
        ) from None
