"""Checking a run's context against the schemas that its middleware declare."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ..errors import ContextError
from .schema import decode_other


def checked_context(context: Any, schemas: Sequence[Any]) -> Any:
    """The context to use. Under a single schema, a dict or None becomes an instance of it."""
    for schema in schemas:
        if schema in type(context).__mro__:
            continue
        given = {} if context is None else context
        try:
            made = msgspec.convert(given, schema, from_attributes=True, dec_hook=decode_other)
        except (TypeError, ValueError) as error:
            raise ContextError(
                f"The run's context ({type(context).__name__}) does not fit {schema.__name__}: "
                f"{error}. Pass context={schema.__name__}(...)."
            ) from None
        if len(schemas) == 1 and isinstance(given, Mapping):
            return {**given, **made} if isinstance(made, dict) else made
    return context
