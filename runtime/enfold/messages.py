"""The messages of a conversation, the same for every provider.

Those that hold only text, numbers and JSON can be in no cycle, so `gc=False` spares the collector
them. A subclass that holds more, or has a `__dict__`, says `gc=True`.
"""

from __future__ import annotations

import base64
import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

from msgspec import Struct, field, json, structs

StopReason = Literal["length", "limit", "moderation", "error"]
"""Why a reply is no whole answer: it was cut off, or is a notice in the model's place."""

FinishReason = Literal["stop", "tool_calls", "paused", StopReason]

_YEAR_10000 = 253_402_300_800
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", re.ASCII)
_TEXT_TYPE = re.compile(
    r"(text/[^;]+|[^;]+\+(json|xml|yaml)|message/rfc822|application/(x-)?"
    r"(json|jsonl|ndjson|xml|yaml|toml|csv|sql|javascript|typescript|sh|tex|latex)) *(;|$)"
)
_CHARSET = re.compile(r';\s*charset="?([^";\s]+)')
# These codecs can take quadratic time, or give lone surrogates, which cannot be sent.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7"}


class _Value(Struct, frozen=True, omit_defaults=True):
    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return structs.replace(self, **changes)


class Usage(_Value, frozen=True, gc=False):
    """Tokens used. Input includes the cached tokens, and output includes the reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_1h_tokens: int = 0
    """The part of `cache_write_tokens` that is kept for an hour, at a higher price."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
        )


NO_USAGE = Usage()


class Image(_Value, frozen=True, tag="image", gc=False):
    """An image in a message, as a web address or a `data:` URL."""

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Image:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    def inline(self) -> tuple[str, str] | None:
        """The media type and base64 text of a `data:` URL; None for a web address."""
        if not self.url.startswith("data:"):
            return None
        header, _, data = self.url.partition(",")
        return header.removeprefix("data:").partition(";")[0], data


class File(_Value, frozen=True, tag="file", gc=False):
    """A document in a message, such as a PDF. In JSON, `data` is base64 text."""

    data: bytes
    media_type: str
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(
                f"The data of a File is bytes, not {type(self.data).__name__}. Use "
                "path.read_bytes() for a file, and text.encode() for text."
            )
        if not isinstance(self.media_type, str) or not _MEDIA_TYPE.fullmatch(self.media_type):
            raise ValueError(
                f"{self.media_type!r:.80} is not a media type. Give one such as 'application/pdf'."
            )
        if not isinstance(self.name, str):
            raise TypeError(f"The name of a File is a string, not {type(self.name).__name__}.")
        structs.force_setattr(self, "media_type", self.media_type.lower())
        # A file name that is not UTF-8 has lone surrogates, which cannot be sent or stored.
        structs.force_setattr(self, "name", self.name.encode(errors="replace").decode())

    @classmethod
    def from_bytes(
        cls, data: bytes | bytearray | memoryview, media_type: str, name: str | None = None
    ) -> File:
        if isinstance(data, bytearray | memoryview):
            data = bytes(data)
        return cls(data, media_type, name or "")

    @property
    def base64(self) -> str:
        """The data as base64 text, which is made at each use."""
        return base64.b64encode(self.data).decode()

    @property
    def text(self) -> str | None:
        """The content of a text file, read as UTF-8 or in the `charset` of its media type.

        It is None for any other type, and for data that is not valid in that charset.
        """
        if not _TEXT_TYPE.match(self.media_type):
            return None
        charset = _CHARSET.search(self.media_type)
        try:
            codec = codecs.lookup(charset[1] if charset else "utf-8").name
            if codec in _NOT_CHARSETS:
                return None
            return self.data.decode(codec).removeprefix("\ufeff")
        except (LookupError, ValueError):
            return None

    def __repr__(self) -> str:
        return f"File(<{len(self.data)} bytes>, {self.media_type!r}, name={self.name!r})"


Part = str | Image | File
Content = str | Sequence[Part]


class ToolCall(_Value, frozen=True):
    """A model's request to run a tool.

    When the model's arguments were not a JSON object, `args` is empty and `broken_args` has
    the text that it sent.
    """

    id: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    broken_args: str | None = None


class ProviderData(_Value, frozen=True):
    """Signatures and other opaque JSON, which go back only to the provider that issued them."""

    provider: str
    data: Any


class _Metadata(dict[str, Any]):
    """Checked JSON. It is read-only, because copies of a message share it."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A message is read-only. Use message.replace(metadata={...}).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (_Metadata, (dict(self),)) if self else "_NO_METADATA"


_NO_METADATA = _Metadata()


def _checked_metadata(metadata: Any) -> _Metadata:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"The metadata of a message is a dict, not {type(metadata).__name__}.")
    checked: dict[str, Any] = {}
    for key, value in metadata.items():
        try:
            copy = json.decode(json.encode({key: value}))
            if copy != {key: value}:
                raise ValueError("it would not come back from JSON as it is")
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"The metadata key {key!r} cannot be stored: {error}. Use strings as keys, and "
                "strings, finite numbers, booleans, None, lists and dicts as values."
            ) from None
        checked |= copy
    return _Metadata(checked) if checked else _NO_METADATA


class _Message(_Value, frozen=True, tag_field="role", kw_only=True, eq=False):
    """A thread gives each message that it records an `id` and a `created_at`, unless it has one.

    These and `metadata` are the application's. No model gets them, and `==` ignores them.
    """

    id: str | None = None
    created_at: float | None = None
    metadata: Mapping[str, Any] = _NO_METADATA

    def __post_init__(self) -> None:
        id, created_at = self.id, self.created_at
        if id is not None and not (isinstance(id, str) and 0 < len(id) <= 512 and id.isprintable()):
            raise ValueError("The id of a message is a string of 1 to 512 printable characters.")
        if created_at is not None and not (
            isinstance(created_at, float | int) and 0 <= created_at < _YEAR_10000
        ):
            raise ValueError("The created_at of a message is in seconds, as time.time() gives it.")
        if type(self.metadata) is not _Metadata:
            structs.force_setattr(self, "metadata", _checked_metadata(self.metadata))

    def _compared(self) -> tuple[Any, ...]:
        fields = structs.asdict(self)
        del fields["id"], fields["created_at"], fields["metadata"]
        return tuple(fields.values())

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    @property
    def text(self) -> str:
        """The content without its images and files."""
        content: Content = self.content  # type: ignore[attr-defined]
        if isinstance(content, str):
            return content
        return "\n".join(part for part in content if isinstance(part, str))


class _MixedMessage(_Message, frozen=True):
    content: Content

    def __post_init__(self) -> None:
        if self.id is not None or self.created_at is not None or self.metadata is not _NO_METADATA:
            _Message.__post_init__(self)
        content = self.content
        if isinstance(content, str):
            return
        if not isinstance(content, list | tuple) or not all(
            isinstance(part, Part) for part in content
        ):
            raise TypeError(
                f"The content of a {type(self).__name__} is a string, or a list of strings, "
                f"Images and Files; this {type(content).__name__} is neither. Turn it into text "
                "first."
            )
        structs.force_setattr(self, "content", tuple(content))


class SystemMessage(_Message, frozen=True, tag="system", gc=False):
    """Instructions at a place in the history. Unlike an agent's `system_prompt`, it is stored."""

    role: ClassVar[str] = "system"
    content: str


class UserMessage(_MixedMessage, frozen=True, tag="user", gc=False):
    """What the user says: a string, or a list of strings, `Image`s and `File`s."""

    role: ClassVar[str] = "user"


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """A model's reply. `model` is the id of the model that wrote it.

    `cached` marks a reply that a cache gave in the model's place. It is free, so its usage is zero.
    """

    role: ClassVar[str] = "assistant"
    content: str = ""
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage = NO_USAGE
    reasoning: str = ""
    finish_reason: FinishReason | None = None
    model: str = ""
    private: ProviderData | None = None
    cached: bool = False

    def __post_init__(self) -> None:
        if self.id is not None or self.created_at is not None or self.metadata is not _NO_METADATA:
            _Message.__post_init__(self)
        if type(self.tool_calls) is not tuple:
            structs.force_setattr(self, "tool_calls", tuple(self.tool_calls))
        if self.cached:
            structs.force_setattr(self, "usage", NO_USAGE)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. New text drops `private`, which may echo the old."""
        copy = structs.replace(self, **changes)
        if "private" in changes or (copy.content, copy.reasoning) == (self.content, self.reasoning):
            return copy
        return structs.replace(copy, private=None)


class ToolMessage(_MixedMessage, frozen=True, tag="tool", gc=False):
    """The result of a tool call. The loop fills in `tool_call_id` and `name`."""

    role: ClassVar[str] = "tool"
    tool_call_id: str = ""
    is_error: bool = False
    name: str = ""


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage
"""Any message of a conversation. All are frozen, and have `role`, `text` and `replace(...)`.

A thread gives each message that it records an `id` and a `created_at`, in seconds since 1970,
unless you gave them. `metadata` is any plain JSON of yours. None of the three goes to a provider,
enters a model call's cache key, or counts in `==` or `hash`.

- Input with an id of yours that the history already has raises `ThreadError`, and adds nothing.
- A recorded message that is sent to its thread again, or a cached reply, gets a new id and time.
- A message that was stored in format 1 has an id that never changes, and no `created_at`.
- `PII` treats metadata as it does text, and `Moderation` does not read it. No guard rewrites an id.
"""
