"""Messages from clients, in LangChain's or OpenAI's form, and what they may not contain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from .._values.input import to_messages
from .._values.typed_json import json_schema
from ..messages import Image, Message, UserMessage
from ._errors import Refusal
from ._policy import Policy, fit

Role = Literal["user", "human", "assistant", "ai", "AIMessageChunk", "system", "developer", "tool"]


class TextPart(Struct, tag="text"):
    text: str


class ImageAddress(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: str | ImageAddress


class FileData(Struct, omit_defaults=True):
    """`file_data` is a `data:` URL, or base64 text whose type the `filename` tells."""

    file_data: str | None = None
    filename: str | None = None


class FilePart(Struct, tag="file", omit_defaults=True):
    """It has `file`, as in OpenAI's format, or `base64` and `mime_type`, as in LangChain's."""

    file: FileData | None = None
    base64: str | None = None
    mime_type: str | None = None
    filename: str | None = None
    extras: FileData | None = None


class IncomingMessage(Struct, omit_defaults=True):
    """It needs a `role`, as in OpenAI's format, or a `type`, as in LangChain's."""

    role: Role | None = None
    type: Role | None = None
    content: str | list[TextPart | ImagePart | FilePart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    id: str | None = None


Item = str | IncomingMessage | tuple[Role, str]
Items = Annotated[list[Item], Meta(min_length=1)]


class Conversation(Struct, forbid_unknown_fields=True):
    messages: Items


def input_schema() -> dict[str, Any]:
    forms = (str, Items, IncomingMessage, Conversation)
    return {"anyOf": [json_schema(form) for form in forms], "examples": ["Hello"]}


def read_input(input: Any, policy: Policy, where: str = "$.input") -> list[Message]:
    if type(input) is str:
        return [UserMessage(input)]
    if isinstance(input, list):
        return read_messages(fit(input, list[Item], where), policy)
    if not isinstance(input, dict):
        raise Refusal(422, f"Expected a string or messages - at `{where}`")
    if "messages" in input:
        return read_messages(fit(input, Conversation, where).messages, policy)
    return read_messages([fit(input, IncomingMessage, where)], policy)


def read_messages(items: Sequence[Item], policy: Policy) -> list[Message]:
    if not 0 < len(items) <= policy.limits.max_messages:
        raise Refusal(422, f"Send from 1 to {policy.limits.max_messages} messages.")
    return [_message(item, policy) for item in items]


def _message(item: Item, policy: Policy) -> Message:
    if isinstance(item, str):
        return UserMessage(item)
    if isinstance(item, tuple):
        item = IncomingMessage(item[0], content=item[1])
    role = item.role or item.type
    if role is None:
        raise Refusal(422, 'A message needs a "role" or a "type".')
    if role in ("system", "developer"):
        policy.require("system_messages", "system messages")
    if role == "tool" or item.tool_calls:
        policy.require("tool_calls", "tool calls or their results")
    try:
        (message,) = to_messages(
            to_builtins(item) | {"role": "ai" if role == "AIMessageChunk" else role}
        )
    except ValueError as error:
        raise Refusal(422, str(error)) from None
    if not isinstance(message.content, str) and any(
        isinstance(part, Image) and not part.url.startswith("data:") for part in message.content
    ):
        # Whatever runs the model would fetch the address, from inside its own network.
        policy.require("image_urls", "an image by address, only as a data: URL")
    return message
