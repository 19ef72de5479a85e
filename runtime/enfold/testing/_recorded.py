"""Requests, replies, deltas and errors as a cassette keeps them: as JSON, with no secret."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from itertools import groupby
from typing import Any

import msgspec

from .. import errors
from .._api.requests import ModelRequest
from .._values.deltas import whole_calls
from .._values.schema import encode_other
from ..events import Delta, ReasoningDelta, TextDelta, ToolCallDelta
from ..messages import AssistantMessage, Image, Message, Part, ToolMessage
from ._tape import Json

Piece = Delta | ToolCallDelta

_IGNORED = "<ignored>"
_NUMBERED = re.compile(r"<ignored (\d+)>")
_NOT_IN_A_WORD = "(?!(?<=[A-Za-z0-9])[A-Za-z0-9])"
_SECRET_NAME = re.compile(r"(^|[_-])(key|apikey|token|secret|password|authorization)$", re.I)
_SHORTEST_SECRET = 16  # A shorter value, such as "test", may be an ordinary word of the prompt.


class Masks:
    """Hides the secrets and the ignored text of one call.

    A reply may repeat such a text, as when it passes an id on to a tool. It is recorded as
    `<ignored 2>`, for the second one in the request, and a replay puts in that of the new request.
    """

    def __init__(self, ignore: Sequence[re.Pattern[str]]) -> None:
        secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
        long = sorted((one for one in secrets if len(one) >= _SHORTEST_SECRET), key=len)[::-1]
        self._secrets = [re.compile(re.escape(one)) for one in long]
        self._ignore = ignore
        self._hidden: list[str] = []

    def hide_in_request(self, request: Json) -> Json:
        def hide(match: re.Match[str]) -> str:
            self._hidden.append(match[0])
            return _IGNORED if match[0] else ""

        def as_lines(text: str) -> str | list[str]:
            """A long prompt shows in a diff line by line. A request is only ever compared."""
            text = self._without_secrets(text)
            for pattern in self._ignore:
                text = pattern.sub(hide, text)
            return text.split("\n") if "\n" in text else text

        hidden: Json = _with_texts(request, as_lines)
        for n, message in enumerate(hidden["messages"]):
            if "assistant" in message:  # An earlier reply may have repeated one of those texts.
                hidden["messages"][n] = self._without_repeats(message, _IGNORED)
        return hidden

    def hide_in_answer(self, data: Any) -> Any:
        return self._without_repeats(_with_texts(data, self._without_secrets), "<ignored {}>")

    def _without_repeats(self, data: Any, mask: str) -> Any:
        """The texts are looked for as they are, since a pattern may rely on what is around them."""
        if not (numbers := {text: n for n, text in enumerate(self._hidden, 1) if text}):
            return data
        any_of = "|".join(map(re.escape, sorted(numbers, key=len)[::-1]))
        known = re.compile(f"{_NOT_IN_A_WORD}(?:{any_of}){_NOT_IN_A_WORD}")
        return _with_texts(data, partial(known.sub, lambda one: mask.format(numbers[one[0]])))

    def restore(self, data: Any) -> Any:
        texts = {str(number): text for number, text in enumerate(self._hidden, 1)}
        return _with_texts(data, lambda text: _NUMBERED.sub(lambda m: texts.get(m[1], m[0]), text))

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = secret.sub("<secret>", text)
        return text


def _with_texts(data: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, list | tuple):
        return [_with_texts(item, change) for item in data]
    if isinstance(data, dict):
        return {key: _with_texts(value, change) for key, value in data.items()}
    return data


def recorded_request(request: ModelRequest) -> Json:
    """What decides the answer. The model's address, key and headers are no part of that."""
    settings = {**getattr(request.model.unwrapped, "settings", {}), **request.settings}
    fields = {
        "model": request.model.id,
        "settings": _without_credentials(settings),
        "hints": {name: hint for name, hint in request.hints.items() if name != "cache"},
        "system_prompt": request.system_prompt,
        "tools": [
            {"name": one.name, "description": one.description, "parameters": one.parameters}
            for one in request.tools
        ],
        "tool_choice": request.tool_choice,
        "output": request.output and request.output.schema,
    }
    given = {name: value for name, value in fields.items() if value}
    return _plain(given | {"messages": [*map(_message, request.messages)]})


def _plain(value: Any) -> Json:
    plain: Json = msgspec.to_builtins(value, enc_hook=encode_other, str_keys=True)
    return plain


def _without_credentials(value: Any) -> Any:
    """Settings may have one, as for a tool that the provider calls."""
    if isinstance(value, Mapping):
        kept = (name for name in value if not _SECRET_NAME.search(str(name)))
        return {name: _without_credentials(value[name]) for name in kept}
    return [*map(_without_credentials, value)] if isinstance(value, list | tuple) else value


def _message(message: Message) -> Json:
    """Ids differ between runs. Results follow in the order of their calls, so none is needed."""
    content = message.content
    fields: Json = {message.role: content if isinstance(content, str) else [*map(_part, content)]}
    if isinstance(message, AssistantMessage) and message.tool_calls:
        fields["calls"] = [
            {call.name: call.broken_args or call.args} for call in message.tool_calls
        ]
    if isinstance(message, ToolMessage) and message.is_error:
        fields["is_error"] = True
    return fields


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, Image):
        return {"image": _digest(part.url.encode()) if part.inline() else part.url}
    content = _digest(part.data) if (text := part.text) is None else text
    return {"file": part.name, "media_type": part.media_type, "content": content}


def _digest(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()[:16]}"


def recorded_reply(reply: AssistantMessage) -> Json:
    return _plain(reply)


def reply_from(data: Json) -> AssistantMessage:
    return msgspec.convert(data, AssistantMessage)


def recorded_deltas(deltas: Sequence[Piece], masks: Masks) -> list[Json]:
    """One entry for each series of deltas that differ only in their text, with those as a list."""
    recorded = []
    for blank, series in groupby(deltas, lambda one: msgspec.structs.replace(one, text="")):
        pieces = [one.text for one in series]
        # A text that must be hidden may be spread over pieces, so then they are joined.
        if (hidden := masks.hide_in_answer(whole := "".join(pieces))) != whole:
            pieces = [hidden]
        recorded.append(_plain(blank) | {"text": pieces})
    return recorded


def deltas_from(recorded: Sequence[Json], reply: AssistantMessage | None) -> Iterator[Piece]:
    """The recorded deltas. A reply that was not streamed comes in one piece."""
    for series in recorded:
        for text in series["text"]:
            yield msgspec.convert(series | {"text": text}, Piece)
    if reply is not None and not recorded:
        yield ReasoningDelta(reply.reasoning)
        yield TextDelta(reply.content)
        yield from whole_calls(reply)


def recorded_error(error: errors.ModelError) -> Json:
    kind = next(one for one in type(error).__mro__ if one.__module__ == errors.__name__)
    # Providers quote a part of a key that they refuse.
    message = "The key was refused." if isinstance(error, errors.AuthError) else str(error)
    fields = ("model", "status", "retry_after", "retryable")
    return {"type": kind.__name__, "message": message} | {
        one: getattr(error, one) for one in fields
    }


def error_from(data: Json) -> errors.ModelError:
    fields = dict(data)
    kind: type[errors.ModelError] = getattr(errors, fields.pop("type"))
    return kind(fields.pop("message"), **fields)
