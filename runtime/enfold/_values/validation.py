"""Checking JSON data against a JSON Schema. It is slow to import, so `schema` does that late."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Hashable, Iterator
from datetime import date, datetime, time
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any
from uuid import UUID

import msgspec
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

_MOST_PROBLEMS = 3
_LONGEST_PROBLEM = 300
_NO_DOCUMENTS: Registry[Any] = Registry()  # the library's default would fetch an unknown address
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$", re.DOTALL)
_PYTHON_PIECES = {"$": r"\Z", r"\d": "[0-9]", r"\D": "[^0-9]"}
_PYTHON_RANGES = {r"\d": "0-9", r"\D": r"\x00-/:-\U0010ffff"}


@lru_cache(maxsize=512)
def compile_schema(text: bytes) -> Callable[[Any, str], str | None]:
    """A function that says how a value departs from a schema. A bad schema is a `ValueError`."""
    schema = msgspec.json.decode(text)
    if not isinstance(schema, dict):
        raise ValueError("it is not a JSON object")
    # Left in, this would make a reference to the root switch back to the library's own keywords.
    dialect = str(schema.pop("$schema", ""))
    draft = validators.validator_for({"$schema": dialect}, default=Draft202012Validator)
    for part in _checked_parts(schema, draft):
        if isinstance(part, dict) and (by_pattern := part.get("patternProperties")):
            part["patternProperties"] = {_for_python(key): one for key, one in by_pattern.items()}
    validator = _with_exact_keywords(draft)(schema, registry=_NO_DOCUMENTS, format_checker=_FORMATS)
    return partial(_problems, validator)


def _checked_parts(schema: dict[str, Any], draft: Any) -> list[Any]:
    """Follow every reference now, so that a bad one does not wait for a value that reaches it."""
    resource_of = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource
    seen: dict[int, Any] = {}
    targets: list[tuple[Any, Any]] = [(schema, None)]
    while targets:
        contents, resolver = targets.pop()
        if id(contents) in seen:
            continue
        try:
            draft.check_schema(contents)
        except SchemaError as error:
            raise ValueError(_describe(error, "$")) from None
        resource = resource_of(contents)
        parts = [(resource, resolver or _NO_DOCUMENTS.resolver_with_root(resource))]
        while parts:
            resource, resolver = parts.pop()
            seen[id(resource.contents)] = contents = resource.contents
            inner = (part for part in resource.subresources() if isinstance(part.contents, dict))
            parts += [(part, resolver.in_subresource(part)) for part in inner]
            for key in ("$ref", "$dynamicRef"):
                if isinstance(contents, dict) and key in contents:
                    targets.append(_follow(str(contents[key]), resolver))
    return [*seen.values()]


def _follow(reference: str, resolver: Any) -> tuple[Any, Any]:
    try:
        target = resolver.lookup(reference)
    except (Unresolvable, AttributeError, TypeError, ValueError):
        raise ValueError(
            f"the reference {reference!r} leads to nothing inside it, and no other document is "
            'fetched. Put that part under "$defs"'
        ) from None
    return target.contents, target.resolver


def _problems(validator: Any, value: Any, root: str) -> str | None:
    try:
        errors = islice(validator.iter_errors(value), _MOST_PROBLEMS)
        return "; ".join(_describe(error, root) for error in errors) or None
    except RecursionError:
        return f"{root} is nested too deeply"


def _describe(error: ValidationError | SchemaError, root: str) -> str:
    """Where and what, briefly: the library's messages quote whole values."""
    if error.context:  # no branch of an anyOf or a oneOf fits, so give the first fault of each
        first: dict[Any, ValidationError] = {}
        for inner in error.context:
            first.setdefault(next(iter(inner.relative_schema_path), None), inner)
        text = ", or ".join(dict.fromkeys(_describe(inner, root) for inner in first.values()))
    else:
        place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error.absolute_path)
        message = error.message.replace(repr(error.instance), reprlib.repr(error.instance), 1)
        text = f"{root}{place}: {message}"
    return text if len(text) <= _LONGEST_PROBLEM else f"{text[:_LONGEST_PROBLEM]}..."


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compiled_pattern(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


@lru_cache(maxsize=512)
def _compiled_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(_for_python(pattern))


def _for_python(pattern: str) -> str:
    """In Python, `$` would let a last line break through, and `\\d` the digits of any script."""

    def piece(found: re.Match[str]) -> str:
        if found[0].startswith("["):
            return re.sub(r"\\.", lambda escape: _PYTHON_RANGES.get(escape[0], escape[0]), found[0])
        return _PYTHON_PIECES.get(found[0], found[0])

    return _PATTERN_PIECE.sub(piece, pattern)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """The library divides floats, and so finds that 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    is_finite = isinstance(value, int) or math.isfinite(value)
    if not is_finite or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(
    validator: Any, asked: bool, value: Any, schema: Any
) -> Iterator[ValidationError]:
    """The library compares every pair of objects, which is quadratic."""
    if asked and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has an item twice")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return isinstance(value, bool), value  # in JSON, true is not 1


@cache
def _with_exact_keywords(draft: Any) -> Any:
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of, "uniqueItems": _unique_items}
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _reads_as(kind: type, value: object) -> bool:
    return not isinstance(value, str) or msgspec.convert(value, kind) is not None


# These are listed, since the library's own set depends on which other packages are installed.
_FORMATS = FormatChecker(["email", "ipv4", "ipv6"])
for _name, _kind in {"date": date, "date-time": datetime, "time": time, "uuid": UUID}.items():
    _FORMATS.checks(_name, raises=ValueError)(partial(_reads_as, _kind))
