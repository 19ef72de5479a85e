"""What makes two calls the same, and who may share an answer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from hashlib import sha256
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from enfold import (
    Message,
    MiddlewareError,
    Model,
    ModelRequest,
    Run,
    Tool,
    ToolRequest,
    WrappedModel,
)

from ._fingerprints import Fingerprints, function_identity, joined, plain_function, token

# A context is read for each call, on the loop. One with more parts counts as not comparable.
_MOST_CONTEXT_PARTS = 5_000


class Key(NamedTuple):
    digest: bytes
    portable: bool = True  # whether it means anything to another process


def model_key(request: ModelRequest, scope: Any) -> Key:
    model = request.model.unwrapped
    parts = (
        scope,
        getattr(model, "base_url", None),
        dict(getattr(model, "settings", {})) | dict(request.settings),
        request.system_prompt,
        [*map(_as_sent, request.messages)],
        [(tool.name, tool.description, tool.parameters) for tool in request.tools],
        request.tool_choice,
        request.output and request.output.schema,
        dict(request.hints),
    )
    try:
        data = msgspec.json.encode([model.id, parts], enc_hook=_plain, order="sorted")
    except TypeError as error:
        raise MiddlewareError(
            f"Cache cannot make a key for this call to {model.id}: {error}. Its settings and the "
            "scope must have a JSON form."
        ) from None
    more = [key for key in (_inside(model), *_wrappers(request.model)) if key is not None]
    if not more:
        return Key(sha256(data).digest())
    return Key(joined(data, *(key.digest for key in more)), all(key.portable for key in more))


def _wrappers(model: Model) -> Iterator[Key]:
    """A wrapper that may change the replies is part of the key, with its class and attributes."""
    while isinstance(model, WrappedModel):
        if model.changes_replies:
            own = {name: value for name, value in vars(model).items() if name != "model"}
            yield _of_settings([type(model), own], model)
        model = model.model


def _as_sent(message: Message) -> dict[str, Any]:
    """What the model gets of a message, spelled as the keys in existing cache files have it."""
    fields: dict[str, Any] = msgspec.to_builtins(message, enc_hook=_plain, order="sorted")
    if message.role == "assistant":
        # A conversation has the same key whether its replies came from a model or from the cache.
        fields["usage"] = {}
        fields.pop("cached", None)
    for name in ("id", "created_at", "metadata"):
        fields.pop(name, None)
    if not isinstance(message.content, str):
        for part in fields["content"]:
            if isinstance(part, dict):
                del part["type"]
    return fields


def _inside(model: Model) -> Key | None:
    """What tells a model from another that has the same id, address and settings."""
    if (chat_model := getattr(model, "chat_model", None)) is not None:
        return _of_settings(_langchain_settings(chat_model), model)
    if isinstance(path := getattr(model, "path", None), PurePath):
        return _of_settings(path, model)
    return _of_settings(type(model), model) if model.name == Model.name else None


def _of_settings(settings: Any, model: Model) -> Key:
    fingerprints = Fingerprints(most=_MOST_CONTEXT_PARTS)
    digest = fingerprints.of(settings)
    if fingerprints.comparable:
        return Key(digest, fingerprints.portable)
    return Key(joined(digest, token(model)), portable=False)


def _langchain_settings(chat_model: Any) -> Any:
    """Its fields, less its secrets and those that it leaves out of a dump, such as its clients."""
    if (fields := getattr(type(chat_model), "model_fields", None)) is None:
        return chat_model
    values = {name: getattr(chat_model, name) for name, one in fields.items() if not one.exclude}
    public = {name: one for name, one in values.items() if not hasattr(one, "get_secret_value")}
    return type(chat_model), public


def tool_key(request: ToolRequest, tool: Tool, scope: Any, *, scoped: bool) -> Key:
    """The key of a tool call. Unless the cache is `scoped`, it covers the caller and context."""
    run, call = request.run, request.tool_call
    given = Fingerprints(records=True)
    asked = given.of([call.name, tool.description, tool.parameters, call.args, scope])
    if not given.comparable:
        raise MiddlewareError(
            f"Cache cannot make a key for this call to {call.name}: an argument, or the scope, "
            "holds an object that has no value to compare. Use plain data or dataclasses, and "
            "keep other objects outside the cached function."
        )
    parts = [Key(asked, given.portable), _function(tool)]
    if not scoped:
        contexts = [one.context for one in _with_ancestors(run) if one.context is not None]
        distinct = [*{id(context): context for context in contexts}.values()]
        parts.append(_read_from(run, [run.caller, distinct], _MOST_CONTEXT_PARTS))
    if run.agent is not None and _takes_the_run(tool):
        parts.append(_read_from(run, [*map(_own_state, _with_ancestors(run))], float("inf")))
    return Key(joined(*(part.digest for part in parts)), all(part.portable for part in parts))


def _function(tool: Tool) -> Key:
    function = tool.original
    if (digest := plain_function(function)) is not None:
        return Key(digest)
    return Key(function_identity(function, tool), portable=False)


def _read_from(run: Run, value: Any, most: float) -> Key:
    """The key of something that a tool can read from its run."""
    fingerprints = Fingerprints(most=most)
    digest = fingerprints.of(value)
    if fingerprints.comparable:
        return Key(digest, fingerprints.portable)
    return Key(joined(digest, _thread(run)), portable=False)


def _thread(run: Run) -> bytes:
    """The thread, or else the run, that the call is a part of. A subagent has none of its own."""
    runs = _with_ancestors(run)
    ids = [one.thread_id for one in runs if one.thread_id is not None]
    outermost = next((one for one in reversed(runs) if one.thread_id is not None), None)
    if outermost is None or outermost.agent is None:
        return runs[-1].id.encode()
    # Two stores may each have a thread of the same id.
    return token(outermost.agent.store) + Fingerprints().of([*dict.fromkeys(ids)])


def _with_ancestors(run: Run) -> list[Run]:
    runs = [run]
    while (parent := runs[-1].parent) is not None:
        runs.append(parent)
    return runs


def _takes_the_run(tool: Tool) -> bool:
    try:
        names = inspect.signature(tool.function).parameters
    except ValueError:  # some built-in functions have no signature
        return False
    shown = tool.parameters.get("properties", ())
    return any(name not in shown and p.kind is not p.VAR_KEYWORD for name, p in names.items())


def _own_state(run: Run) -> dict[str, Any]:
    """The state without the history and the controls' records, which change at every step."""
    left_out = {"messages"}
    for owner in {id(h.owner): h.owner for hooks in run.hooks.values() for h in hooks}.values():
        if owner.control and owner.state_schema is not None:
            left_out.update(inspect.get_annotations(owner.state_schema))
    return {key: value for key, value in run.state.items() if key not in left_out}


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"{type(value).__name__} is not JSON")
