"""The traits that a model can have, and the entries that say which models have them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, get_args

import msgspec

from ...errors import ModelError

Api = Literal["chat", "responses", "messages", "converse"]
SchemaStyle = Literal["standard", "claude", "openapi", "grammar"]

COMPATIBLE = "openai-compatible"
"""The provider of a server that the table does not know."""


class Traits(msgspec.Struct, frozen=True, kw_only=True):
    """What one model on one server needs. The defaults suit an open model on an unknown server.

    docs/profiles.md describes each trait.
    """

    # The address and the key
    base_url: str = ""
    key_variables: tuple[str, ...] = ()
    token_variables: tuple[str, ...] = ()
    header_variables: dict[str, str] = {}
    needs_responses: bool = False

    # Settings
    max_tokens: int | None = None
    most_max_tokens: int | None = None
    max_tokens_field: str = "max_tokens"
    stream_options: bool = True

    # Tools and structured output
    forced_tool_choice: Literal["always", "unless_thinking", "never"] = "always"
    named_tool_choice: bool = True
    thinks_by_default: bool = False
    tool_search: bool = False
    native_output: Literal["always", "without_tools", "never"] = "never"
    schema_style: SchemaStyle = "grammar"
    call_id_pattern: str = r"[A-Za-z0-9_-]{1,64}"
    call_id_length: int = 32

    # The history
    system_role: bool = True
    alternating_roles: bool = True
    reply_after_results: bool = True
    ends_with_user: bool = True
    null_content: bool = True
    text_beside_calls: bool = True
    result_status: bool = False
    images_in_results: bool = False
    files_in_results: bool = False
    file_types: tuple[str, ...] = ()
    file_part: Literal["file", "document_url"] = "file"

    # Reasoning
    think_tags: Literal["opened_in_prompt", "either", "paired"] = "either"
    encrypted_reasoning: bool = True
    binds_reasoning: bool = False
    stand_in_reasoning: str | None = None
    stand_in_signature: str | None = None

    # Caching and usage
    cache_key: bool = False
    cache_points: bool = False
    cache_points_after_results: bool = True
    long_cache: bool = False
    cache_reads_are_limited: bool = True
    reasoning_only_in_total: bool = False

    # Endings
    stop_reasons: dict[str, str] = {}
    errors: dict[str, Any] = {}


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Traits)}


class Profile:
    """An entry of `PROFILES`: some `traits`, for the models that match all that is given.

    `provider` and `api` are names, or several joined by "|". `model` and `host` are regular
    expressions that are searched for, whatever the case. With `since`, the first two groups of
    `model` are a version, which must be at least that. `source` says how the traits are known.
    """

    def __init__(
        self,
        *,
        provider: str = "",
        api: str = "",
        host: str = "",
        model: str = "",
        since: tuple[int, int] | None = None,
        source: str = "",
        **traits: Any,
    ) -> None:
        self.provider, self.api, self.since, self.source = provider, api, since, source
        self.host, self.model = _compiled(host), _compiled(model)
        self.traits = {name: _checked(name, value) for name, value in traits.items()}
        if api and not {*api.split("|")} <= {*get_args(Api)}:
            raise ValueError(f"api is {api!r}. Use any of {'|'.join(get_args(Api))}.")
        if since is not None and self.model.groups < 2:
            raise ValueError(r'since needs two groups in model, as in r"gpt-(\d+)(?:\.(\d+))?".')
        if "base_url" in traits and not re.fullmatch(r"[a-z][a-z0-9_]*", provider):
            raise ValueError('base_url needs the name of one provider, as in provider="moonshot".')

    def __repr__(self) -> str:
        given = {"provider": self.provider, "api": self.api, "host": self.host.pattern}
        about = given | {"model": self.model.pattern, "since": self.since, "source": self.source}
        fields = {name: value for name, value in about.items() if value} | self.traits
        return f"Profile({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def covers(self, provider: str, name: str, api: Api, host: str) -> bool:
        if self.provider and provider not in self.provider.split("|"):
            return False
        if (self.api and api not in self.api.split("|")) or not self.host.search(host):
            return False
        if (found := self.model.search(name)) is None:
            return False
        return self.since is None or (int(found[1] or 0), int(found[2] or 0)) >= self.since


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None


def _checked(name: str, value: Any) -> Any:
    if name not in _TYPES:
        near = "".join(f" Did you mean {one}?" for one in get_close_matches(name, _TYPES, 1))
        raise TypeError(f"{name!r} is not a trait; docs/profiles.md lists them.{near}")
    try:
        value = msgspec.convert(dict(value) if isinstance(value, Mapping) else value, _TYPES[name])
    except msgspec.ValidationError as error:
        raise TypeError(f"The trait {name} cannot be {value!r}: {error}.") from None
    if name == "call_id_length" and value < 8:
        raise ValueError("call_id_length is 8 or more, so that there are enough ids to go round.")
    if name == "call_id_pattern":
        _compiled(value)
    if name == "errors":
        for wording, kind in value.items():
            _compiled(wording)
            if not (isinstance(kind, type) and issubclass(kind, ModelError)):
                raise TypeError(f"errors maps a wording to a class such as QuotaError: {kind!r}.")
    return value
