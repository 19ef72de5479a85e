"""What the Anthropic and Bedrock APIs share: alternating turns of blocks, and Claude's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from zlib import crc32

from ...messages import AssistantMessage, Message, SystemMessage, UserMessage
from .._profiles import Traits
from .schema import fits_claude
from .wire import GO_ON, Json, encode, with_attachments_moved, with_unique_ids

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest


def split_system(request: ModelRequest) -> tuple[list[str], list[Message]]:
    """The system texts that open a request, and the messages after them.

    A later system message stays in place, as the user's. Moving it up would change the prefix
    that caches and thinking blocks depend on.
    """
    texts = [request.system_prompt or ""]
    for message in request.messages:
        if not isinstance(message, SystemMessage):
            break
        texts.append(message.content)
    return [text for text in texts if text.strip()], request.messages[len(texts) - 1 :]


def alternate(
    messages: list[Message], render: Callable[[Message, int], list[Json]], head: Any, traits: Traits
) -> tuple[list[Json], int]:
    """Turns that start and end with the user, and the checksum of `head` and the turns.

    Newer Claude models refuse a thinking block if anything before it has changed since it was
    written. So `render` gets the checksum of all that precedes its message, to compare with the
    one that the reply was made under.
    """
    turns: list[Json] = []
    prefix = crc32(encode(head))
    awaits_user = True

    def add(role: str, blocks: list[Json]) -> None:
        nonlocal prefix
        prefix = crc32(encode((role, blocks)), prefix)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})

    # Claude takes only text in the result of a failed call.
    for message in with_attachments_moved(with_unique_ids(messages, traits), only_errors=True):
        if not isinstance(message, AssistantMessage):
            add("user", render(message, prefix))
            awaits_user = False
            continue
        if awaits_user:
            add("user", render(UserMessage(GO_ON), prefix))
            awaits_user = False
        if blocks := render(message, prefix):
            add("assistant", blocks)
            # A paused turn goes on where it stopped, if it has come back whole.
            is_whole = any(block.get("type", "").endswith("_tool_use") for block in blocks)
            awaits_user = not (message.finish_reason == "paused" and is_whole)
    if awaits_user:
        add("user", render(UserMessage(GO_ON), prefix))
    return turns, prefix


def turns_to_cache(turns: list[Json]) -> Iterator[Json]:
    """The last two user turns: one to write the cache, and one where the last request did.

    The provider looks back only about 20 blocks for an entry, and a batch of calls can be more.
    """
    return (turn for turn in turns[-4:] if turn["role"] == "user")


def lacks_thinking(turns: list[Json], is_call: str, thinks: Callable[[Json], bool]) -> bool:
    """Whether a round of tool calls is under way that did not start with a thinking block.

    A thinking budget cannot be switched on in the middle of such a round.
    """
    opening = None
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            if not any(is_call in (block.get("type"), *block) for block in turn["content"]):
                break
            opening = turn["content"][0]
            if thinks(opening):
                return False
    return opening is not None


def claude_enforces(request: ModelRequest) -> bool:
    """Whether the request's output schema is one that Claude can enforce."""
    return request.output is not None and fits_claude(request.output.schema)
