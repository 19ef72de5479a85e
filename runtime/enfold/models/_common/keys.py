"""A model's key: given, read from the environment, or asked of a function for each request."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from ...errors import AuthError, ModelError, TransportError
from .._profiles import Traits
from .http import checked_headers, checked_key

KeyFunction = Callable[[], Awaitable[str] | str]
ApiKey = str | KeyFunction | None


class Key(NamedTuple):
    secret: str
    is_token: bool = False  # whether it is a bearer token, whatever header the API has for keys


class EnvironmentKey(Key):
    """It stays in its process. Whoever unpickles it looks in their own environment."""

    traits: Traits

    def __reduce__(self) -> tuple[Any, ...]:
        return key_from_environment, (self.traits,)

    def __deepcopy__(self, memo: object) -> EnvironmentKey:
        return self


def key_from_environment(traits: Traits) -> Key | None:
    for variable in traits.key_variables:
        if secret := checked_key(os.environ.get(variable)):
            key = EnvironmentKey(secret, variable in traits.token_variables)
            key.traits = traits
            return key
    return None


def headers_from_environment(traits: Traits) -> dict[str, str]:
    found = {
        name: os.environ.get(variable, "") for name, variable in traits.header_variables.items()
    }
    return checked_headers({name: value for name, value in found.items() if value.strip()})


async def key_from_function(function: KeyFunction, timeout: float) -> Key:
    try:
        with anyio.move_on_after(timeout):
            if secret := checked_key(await _result(function)):
                return Key(secret, is_token=True)
            raise AuthError("The api_key function returned no key.")
    except ModelError:
        raise
    except Exception as error:
        # Its text stays in the cause, because it may quote a secret that cannot be masked here.
        raise AuthError(f"The api_key function gave no key: {type(error).__name__}.") from error
    raise TransportError(f"The api_key function did not return within {timeout:g} s.")


async def _result(function: Callable[[], Any]) -> str:
    # A plain function may fetch the token with a client that blocks.
    in_thread = partial(anyio.to_thread.run_sync, function, abandon_on_cancel=True)
    result = function() if iscoroutinefunction(function) else await in_thread()
    secret: str = await result if isawaitable(result) else result
    return secret
