"""What the wire formats have in common. Nothing here knows about HTTP."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary
from zlib import crc32

import msgspec

from ...errors import BadRequestError
from ...events import Delta, TextDelta, ToolCallDelta
from ...messages import (
    AssistantMessage,
    File,
    Image,
    Message,
    Part,
    ProviderData,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from .._profiles import Traits
from .stops import finish_reason, usual_reason
from .surrogates import without_halves

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest
    from ..._api.tool import Tool

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode
decode_object = msgspec.json.Decoder(Json).decode

Deltas = Sequence[Delta | ToolCallDelta]

# The model is writing something that is not shown, such as a signature.
SIGN_OF_LIFE: Deltas = (TextDelta(""),)
# The event was only a ping. It is compared by identity, so that pings do not reset the timeout.
KEEP_ALIVE: Deltas = []

# Fillers for the turns that a provider insists on. They never enter the history.
GO_ON = "Continue."
NOTED = "OK."
EMPTY = "(empty)"

DEFAULT_TRAITS = Traits()


class StreamedCalls:
    """Numbers the calls of a stream as they begin, and makes the deltas of their arguments.

    A `key` is whatever the provider tells its calls apart by, such as the index of a block.
    """

    def __init__(self) -> None:
        self.with_arguments: set[int] = set()  # the indexes of the calls that have had any
        self._calls: dict[object, ToolCallDelta] = {}

    def begin(self, key: object, call_id: str | None, name: str | None) -> ToolCallDelta:
        """Start a call, or give it the id or name that it lacked when it started."""
        index = self._calls[key].index if key in self._calls else len(self._calls)
        self._calls[key] = ToolCallDelta(index, call_id or "", name or "", "")
        return self._calls[key]

    def add(self, key: object, text: str) -> Deltas:
        """A call that was never begun is to one of the provider's own tools, and is not shown."""
        call = self._calls.get(key)
        if call is None:
            return SIGN_OF_LIFE
        if text.strip():
            self.with_arguments.add(call.index)
        return (ToolCallDelta(call.index, call.id, call.name, text),)


class Decoder(ABC):
    """Builds one reply, from the events of a stream or from a whole body.

    `issuer` names the API and server that may see the reply's private data again. `prefix` is
    the checksum of the request, for data that is valid only after that very request.
    """

    def __init__(
        self, model: str, issuer: str, prefix: int = 0, traits: Traits = DEFAULT_TRAITS
    ) -> None:
        self.traits = traits
        self.model = model
        self.issuer = issuer
        self.prefix = prefix
        self.done = False  # the stream's last event has come
        self.streamed = StreamedCalls()

    @abstractmethod
    def feed(self, data: bytes) -> Deltas:
        """Take one event of a stream. For a ping, or an empty event, return `KEEP_ALIVE`."""

    @abstractmethod
    def feed_whole(self, data: bytes) -> None:
        """Take a reply that was not streamed."""

    @abstractmethod
    def message(self) -> AssistantMessage: ...

    def read_whole(self, data: bytes) -> None:
        """As `feed_whole`, but half of a character does not make the reply unreadable."""
        try:
            self.feed_whole(data)
        except msgspec.DecodeError:
            self.feed_whole(without_halves(data))

    def flush(self) -> Deltas:
        """What was held back until the end of the stream."""
        return ()

    def is_complete(self) -> bool:
        """Whether a stream that ends here has lost nothing."""
        return self.done

    def _build(
        self,
        text: str,
        reasoning: str,
        calls: list[ToolCall],
        usage: Usage,
        reason: str | None,
        private: Json | None,
    ) -> AssistantMessage:
        data = {**private, "prefix": self.prefix} if private else None
        reason = usual_reason(reason, self.traits)
        return build_reply(self.model, self.issuer, text, reasoning, calls, usage, reason, data)


def build_reply(
    model: str,
    issuer: str,
    text: str,
    reasoning: str,
    calls: list[ToolCall],
    usage: Usage,
    reason: str,
    private: Json | None,
) -> AssistantMessage:
    """The reply, or the error that its stop reason stands for. See `private_data`."""
    finish = finish_reason(reason, bool(text), bool(calls))
    message = AssistantMessage(text, tuple(calls), usage, reasoning, finish, model)
    if private is None:
        return message
    data = {**private, "checksum": _checksum(message)}
    return message.replace(private=ProviderData(issuer, data))


def _checksum(message: AssistantMessage) -> int:
    calls = [(call.name, call.args) for call in message.tool_calls]  # the loop may change ids
    return crc32(msgspec.json.encode((message.content, message.reasoning, calls), order="sorted"))


def private_data(message: AssistantMessage, issuer: str) -> Json | None:
    """A reply's private data, if `issuer` made it and no hook has changed the reply since.

    The data holds only the lengths of the reply's text and reasoning, and `Cutter` fills them in
    from the message. So text that a hook removes has no copy here to be stored or sent back.
    """
    private = message.private
    if private is None or private.provider != issuer:
        return None
    data: Json = private.data
    return data if data["checksum"] == _checksum(message) else None


class Cutter:
    """Hands out a text in consecutive pieces."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def take(self, length: int) -> str:
        self._at += length
        return self._text[self._at - length : self._at]


@contextmanager
def writing_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeEncodeError) as error:
        raise BadRequestError(f"The request cannot be written as JSON: {error}") from None


def tool_call(call_id: str | None, name: str | None, arguments: Any) -> ToolCall:
    """A call from what a server sent: arguments as an object or as text, and perhaps no id."""
    call_id = call_id or f"call_{os.urandom(12).hex()}"
    args = arguments
    if isinstance(arguments, str):
        try:
            args = msgspec.json.decode(arguments) if arguments.strip() else None
            if isinstance(args, str):  # some servers encode them twice
                args = decode_object(args)
        except (ValueError, RecursionError):
            args = arguments
    if args is None or isinstance(args, dict):
        return ToolCall(call_id, name or "", args or {})
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return ToolCall(call_id, name or "", {}, text)


@lru_cache(maxsize=1024)
def wire_name(name: str) -> str:
    """A name that providers accept. One that a model invented would fail every later request."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "_"


def with_unique_ids(messages: list[Message], traits: Traits) -> list[Message]:
    """A valid history, with a new id for each call whose own is repeated or not accepted.

    A new id depends only on what precedes it, so a growing history keeps its prefix.
    """
    accepts, length = re.compile(traits.call_id_pattern).fullmatch, traits.call_id_length
    ids = [call.id for m in messages if isinstance(m, AssistantMessage) for call in m.tool_calls]
    if len(set(ids)) == len(ids) and all(map(accepts, ids)):
        return messages
    renamed = list(messages)
    seen: set[str] = set()
    for at, message in enumerate(messages):
        if not isinstance(message, AssistantMessage):
            continue
        calls = list(message.tool_calls)
        for n, call in enumerate(message.tool_calls):
            call_id = call.id
            is_usable = accepts(call_id) is not None
            while call_id in seen or not is_usable:
                call_id = sha256(f"{len(seen)} {call_id}".encode()).hexdigest()[:length]
                is_usable = True
            seen.add(call_id)
            if call_id != call.id:
                calls[n] = call.replace(id=call_id)
                renamed[at] = message.replace(tool_calls=calls)
                renamed[at + 1 + n] = messages[at + 1 + n].replace(tool_call_id=call_id)
    return renamed


def with_attachments_moved(
    messages: list[Message], *, images: bool = True, only_errors: bool = False
) -> list[Message]:
    """Move files, and `images`, out of tool results and into a user's message after the results.

    This is for the APIs whose results cannot hold them.
    """
    if all(isinstance(message.content, str) for message in messages):
        return messages
    kinds = (File, Image) if images else File
    ordered: list[Message] = []
    moved: list[Part] = []
    for message in messages:
        if isinstance(message, ToolMessage):
            parts = () if isinstance(message.content, str) else message.content
            found = [part for part in parts if isinstance(part, kinds)]
            if found and (message.is_error or not only_errors):
                what = "Files" if File in map(type, found) else "Images"
                moved += [f"{what} from the call {message.tool_call_id}:", *found]
                kept = [part for part in parts if not isinstance(part, kinds)]
                message = message.replace(
                    content=kept if Image in map(type, kept) else message.text
                )
        elif moved:
            ordered.append(UserMessage(moved))
            moved = []
        ordered.append(message)
    return [*ordered, UserMessage(moved)] if moved else ordered


def cached_encoding(describe: Callable[[Tool, Any], Json]) -> Callable[[Tool, str], msgspec.Raw]:
    """Encode each tool once for each style of schema, for as long as it lives."""
    known: defaultdict[str, WeakKeyDictionary[Tool, msgspec.Raw]] = defaultdict(WeakKeyDictionary)

    def encoded(tool: Tool, style: str) -> msgspec.Raw:
        raw = known[style].get(tool)
        if raw is None:
            raw = known[style][tool] = msgspec.Raw(encode(describe(tool, style)))
        return raw

    return encoded


def merged_settings(own: Mapping[str, Any], request: ModelRequest) -> Json:
    """The model's settings under the request's. None takes a setting away."""
    return {key: value for key, value in {**own, **request.settings}.items() if value is not None}


def deferred_tools(request: ModelRequest) -> set[str]:
    """The tools to leave to a hosted search. One that the model must call cannot wait for it."""
    wanted = request.hints.get("deferred_tools")
    if not wanted:
        return set()
    return {tool.name for tool in request.tools if tool.name in wanted} - {request.tool_choice}
