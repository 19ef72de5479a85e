"""The order of roles that chat templates demand. It is met on the wire, not in the history.

A server says nothing of its template, and one that refuses a history refuses every later turn of
that thread. So unless its profile says otherwise, a model gets the order that all templates take.
"""

from __future__ import annotations

from ...messages import AssistantMessage, Message, SystemMessage, UserMessage
from .._profiles import Traits
from .wire import GO_ON, NOTED


def in_order(
    system_prompt: str | None, messages: list[Message], traits: Traits
) -> tuple[str | None, list[Message]]:
    """The system prompt and the messages, within the model's rules."""
    if traits.system_role and traits.alternating_roles and _is_in_order(messages):
        return system_prompt, messages
    if not traits.system_role:
        opening = [UserMessage(system_prompt)] if system_prompt else []
        system_prompt, messages = None, _alternating([*opening, *messages])
    elif traits.alternating_roles:
        leading = next((n for n, m in enumerate(messages) if m.role != "system"), len(messages))
        texts = [system_prompt, *(message.text for message in messages[:leading])]
        system_prompt = "\n\n".join(filter(None, texts))
        messages = _alternating(messages[leading:])
    if traits.reply_after_results:
        messages = with_reply_after_results(messages)
    if traits.ends_with_user:
        last = next(filter(_says_something, reversed(messages)), None)
        if last is None or isinstance(last, AssistantMessage):
            messages = [*messages, UserMessage(GO_ON)]
    return system_prompt, messages


def _is_in_order(messages: list[Message]) -> bool:
    """Nearly every history is, and finding that out takes a fraction of the time of ordering it."""
    roles = "".join([m.role[0] if m.content or _says_something(m) else "-" for m in messages])
    breaches = ("s", "-", "uu", "aa", "tu")
    return roles[:1] == "u" and roles[-1] != "a" and not any(one in roles for one in breaches)


def _says_something(message: Message) -> bool:
    return not isinstance(message, AssistantMessage) or bool(message.content or message.tool_calls)


def _alternating(messages: list[Message]) -> list[Message]:
    """The user speaks first, and neither side twice in a row. A system message is the user's.

    A filler goes between two of the user's messages. If they are merged instead, a small model
    overlooks a summary that stands between two requests.
    """
    ordered: list[Message] = []
    for message in filter(_says_something, messages):
        if isinstance(message, SystemMessage):
            message = UserMessage(message.content)
        previous = ordered[-1].role if ordered else "assistant"
        if message.role == previous == "user":
            ordered.append(AssistantMessage(NOTED))
        elif message.role == previous == "assistant":
            ordered.append(UserMessage(GO_ON))
        ordered.append(message)
    return ordered


def with_reply_after_results(messages: list[Message]) -> list[Message]:
    """Mistral's templates, among others, let only the assistant speak after a tool."""
    ordered: list[Message] = []
    awaits_reply = False
    for message in messages:
        if isinstance(message, AssistantMessage):
            awaits_reply = awaits_reply and not (message.tool_calls or message.content.strip())
        elif message.role == "tool":
            awaits_reply = True
        elif awaits_reply:
            ordered.append(AssistantMessage(NOTED))
            awaits_reply = False
        ordered.append(message)
    return ordered
